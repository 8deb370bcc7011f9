"""What the loop, the engines and generation need of a model, whatever its family."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llmtrain.config.model import ModelConfig
from llmtrain.config.schema import Config
from llmtrain.hardware import DTYPES
from llmtrain.models.head import Head, chunk_rows
from llmtrain.models.linear import Linear, quicker_product
from llmtrain.optim.parameters import ParameterSpec

Block = TypeVar("Block")

_PEFT_WRAPPING = re.compile(r"\.base_layer(?=\.)|(?<=\.lora_[AB])\.default")


class LanguageModel(nn.Module, ABC):
    """`model(input_ids)` gives logits of shape [batch, time, vocabulary]."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    @classmethod
    def on_meta_device(cls, config: ModelConfig) -> Self:
        with torch.device("meta"):
            return cls(config)

    @abstractmethod
    def loss(self, tokens: Tensor, weights: Tensor, segments: Tensor | None = None) -> Tensor:
        """The weighted sum of the cross-entropies of `tokens[:, 1:]`, each given those before it.

        `segments` numbers each input's document, rising along a row; an input then sees only its own.
        """

    @abstractmethod
    def head_module(self) -> nn.Module: ...

    @abstractmethod
    def new_cache(self, capacity: int) -> Any:
        """Empty state for generating up to `capacity` tokens, prompt included."""

    @abstractmethod
    def next_logits(self, input_ids: Tensor, cache: Any) -> Tensor:
        """The logits after `input_ids`, which follow the ids that the cache has seen."""

    @abstractmethod
    def initial_value(self, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """One parameter's initial weights, in fp32 on the CPU."""

    @abstractmethod
    def flops_per_token(self, seq_len: int) -> float:
        """Of a forward and a backward pass."""

    @abstractmethod
    def block_activation_bytes(self, itemsize: int) -> int:
        """What one block keeps for the backward pass, for each token, when it computes in numbers of that size."""

    @abstractmethod
    def logit_bytes(self, tokens: int, itemsize: int, device: torch.device) -> int:
        """The most that the loss holds at once."""

    @abstractmethod
    def set_up_training(self, config: Config, device: torch.device) -> str | None:
        """Apply gradient checkpointing and compilation, and choose kernels. Returns what the user should know."""

    def check_run(self, config: Config) -> None:
        """Refuse, before step 1, a run that this model cannot do."""

    def parameters_by_name(self) -> dict[str, nn.Parameter]:
        """As checkpoints know them: a tied parameter once, and with no trace of peft's wrappers."""
        return {_PEFT_WRAPPING.sub("", name): parameter for name, parameter in self.named_parameters()}

    def parameter_specs(self) -> dict[str, ParameterSpec]:
        """Matrices decay; biases and norm weights, being vectors, do not."""
        tables = [module for module in self.modules() if isinstance(module, nn.Embedding)]
        outer = {parameter for module in (*tables, self.head_module()) for parameter in module.parameters()}
        return {
            name: ParameterSpec(
                tuple(parameter.shape),
                decays=parameter.ndim >= 2,
                trains=parameter.requires_grad,
                is_hidden_matrix=parameter.ndim == 2 and parameter not in outer,
            )
            for name, parameter in self.parameters_by_name().items()
        }

    @cached_property
    def specs(self) -> dict[str, ParameterSpec]:
        """First asked for once any adapters are in place, and before ZeRO-3 makes the parameters look empty."""
        return self.parameter_specs()

    def allocate(self, device: torch.device, dtype_of: Callable[[str], torch.dtype]) -> None:
        """Give a model on the meta device real, unset parameters, each of the type that goes with its name."""
        for _ in self.allocate_by_module(device, dtype_of):
            pass

    def allocate_by_module(self, device: torch.device, dtype_of: Callable[[str], torch.dtype]) -> Iterator[nn.Module]:
        """The same, yielding each module once it and its children are real, so that it can be partitioned at once."""
        dtypes = {meta: dtype_of(name) for name, meta in self.parameters_by_name().items()}
        real: dict[nn.Parameter, nn.Parameter] = {}
        for module in reversed(list(self.modules())):
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))
            own = list(module.named_parameters(recurse=False))
            for name, meta in own:
                if meta not in real:  # Else it is tied to one that was met before.
                    real[meta] = nn.Parameter(
                        torch.empty_like(meta, device=device, dtype=dtypes[meta]), meta.requires_grad
                    )
                setattr(module, name, real[meta])
            if own:
                yield module


class BlockModel(LanguageModel):
    """Our own families: a stack of like blocks under a `Head`."""

    _recomputed: Container[nn.Module] = ()

    @abstractmethod
    def hidden_states(self, input_ids: Tensor, segments: Tensor | None = None, cache: Any = None) -> Tensor:
        """What the head sees."""

    @abstractmethod
    def head_module(self) -> Head: ...

    @abstractmethod
    def repeated_blocks(self) -> Sequence[nn.Module]:
        """The units of compilation and of gradient checkpointing."""

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.head_module()(self.hidden_states(input_ids))

    def loss(self, tokens: Tensor, weights: Tensor, segments: Tensor | None = None) -> Tensor:
        return self.head_module()(self.hidden_states(tokens[:, :-1], segments), tokens[:, 1:], weights)

    def next_logits(self, input_ids: Tensor, cache: Any) -> Tensor:
        return self.head_module()(self.hidden_states(input_ids, cache=cache)[:, -1])

    def logit_bytes(self, tokens: int, itemsize: int, device: torch.device) -> int:
        vocab_size = self.config.vocab_size
        chunk = min(tokens, chunk_rows(vocab_size, device)) * (4 if itemsize == 4 else 8)
        return vocab_size * (chunk + 4 * self.config.hidden_size)

    def set_up_training(self, config: Config, device: torch.device) -> str | None:
        self._recomputed = set(recomputed(self.repeated_blocks(), config))
        for module in self.modules():
            if isinstance(module, Linear):
                module.product = quicker_product(DTYPES[config.train.precision], device)
        if config.train.compile:  # The blocks share one compiled graph, so the wait does not grow with depth.
            for block in self.repeated_blocks():
                block.compile(dynamic=False)
            self.head_module().compile_softmax()
        return None

    def run_block(self, block: nn.Module, *inputs: Any) -> Any:
        if block in self._recomputed and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)


def recomputed(blocks: Sequence[Block], config: Config) -> Sequence[Block]:
    """The blocks that gradient checkpointing applies to."""
    every = int(config.train.gradient_checkpointing)
    return blocks[::every] if every else []


def unset_embedding(rows: int, width: int) -> nn.Embedding:
    """`nn.Embedding` would draw random weights, which takes seconds to import even on the meta device."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)


def visibility(segments: Tensor) -> Tensor:
    """[batch, time, time]: whether a token may see another, which it may if that is earlier in its own segment."""
    return (segments[:, :, None] == segments[:, None, :]).tril()
