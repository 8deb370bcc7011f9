"""What llmtrain's own model families share."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from llmtrain.models.base import LanguageModel
from llmtrain.models.layers.head import Head, chunk_tokens
from llmtrain.models.layers.scores import at_queries, token_scores
from llmtrain.models.options import RunOptions

State = tuple[Tensor, ...]


class BlockModel(LanguageModel):
    """The base of the decoder and RWKV: an embedding, a stack of similar blocks and a `Head`.

    A pipeline runs these parts on different ranks. They pass on a state, whose first tensor is the residual stream.
    """

    PARALLEL_AXES: tuple[str, ...] = ("shard", "pipeline")
    state_size = 1
    """The number of tensors of the residual stream's shape in the state between two blocks."""

    def state_like(self, residual: Tensor) -> State:
        return (residual,) * self.state_size

    @abstractmethod
    def embed(self, input_ids: Tensor) -> State: ...

    @abstractmethod
    def run_blocks(
        self, blocks: range, state: State, input_ids: Tensor, segments: Tensor | None, cache: Any = None
    ) -> State: ...

    def run_stage(self, blocks: range, state: State, tokens: Tensor, weights: Tensor, segments: Tensor | None) -> Any:
        """Run some blocks for the loss. Return the state or, after the model's last block, the loss."""
        state = self.run_blocks(blocks, state, tokens[:, :-1], segments)
        return self.head_loss(state[0], tokens, weights, segments) if blocks.stop == self.config.num_layers else state

    @abstractmethod
    def head_loss(self, x: Tensor, tokens: Tensor, weights: Tensor, segments: Tensor | None) -> Tensor:
        """The loss, given the last block's output."""

    @abstractmethod
    def head_logits(self, x: Tensor, input_ids: Tensor, cache: Any = None) -> Tensor:
        """The logits, given the last block's output. With a cache, only those of the last position."""

    def head_scores(self, x: Tensor, input_ids: Tensor, queries: Tensor) -> Tensor:
        """The scores, given the last block's output."""
        return token_scores(at_queries(self.head_logits(x, input_ids), queries), queries[..., 1])

    @abstractmethod
    def modules_before_blocks(self) -> list[nn.Module]: ...

    @abstractmethod
    def modules_after_blocks(self) -> list[nn.Module]: ...

    @abstractmethod
    def head_module(self) -> Head: ...

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.head_logits(self._residual(input_ids), input_ids)

    def loss(self, tokens: Tensor, weights: Tensor, segments: Tensor | None = None) -> Tensor:
        return self.run_stage(range(self.config.num_layers), self.embed(tokens[:, :-1]), tokens, weights, segments)

    def score(self, input_ids: Tensor, queries: Tensor) -> Tensor:
        return self.head_scores(self._residual(input_ids), input_ids, queries)

    def next_logits(self, input_ids: Tensor, cache: Any) -> Tensor:
        return self.head_logits(self._residual(input_ids, cache=cache), input_ids, cache)

    def _residual(self, input_ids: Tensor, cache: Any = None) -> Tensor:
        return self.run_blocks(range(self.config.num_layers), self.embed(input_ids), input_ids, None, cache)[0]

    def logit_bytes(self, tokens: int, itemsize: int, device: torch.device) -> int:
        vocab_size = self.config.vocab_size
        chunk = min(tokens, chunk_tokens(vocab_size, device)) * (4 if itemsize == 4 else 8)
        gradient = 4 * self.config.hidden_size if self.head_module().weight.requires_grad else 0
        return vocab_size * (chunk + gradient)

    def set_up_training(self, options: RunOptions) -> str | None:
        self.head_module().set_up_training(options.device, options.compile, options.z_loss)
        return super().set_up_training(options)


def empty_embedding(rows: int, width: int) -> nn.Embedding:
    """Skip `nn.Embedding`'s random initialisation, which triggers seconds of imports even on the meta device."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)
