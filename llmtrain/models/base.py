"""What the loop, the engines and generation need of a model, whatever its family."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llmtrain.config.model import ModelConfig
from llmtrain.models.head import Head


@dataclass(frozen=True)
class ParameterSpec:
    """A parameter as it is when whole. Under ZeRO-3 the parameter itself looks empty."""

    shape: tuple[int, ...]
    decays: bool
    rate_multiplier: float = 1.0
    trains: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class LanguageModel(nn.Module, ABC):
    """`model(input_ids)` gives logits of shape [batch, time, vocabulary]."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.gradient_checkpointing = False

    @abstractmethod
    def hidden_states(self, input_ids: Tensor, cache: Any = None) -> Tensor:
        """What the head sees. With a cache from `new_cache`, the ids follow those that it has seen."""

    @abstractmethod
    def output_head(self) -> Head: ...

    @abstractmethod
    def repeated_blocks(self) -> Sequence[nn.Module]:
        """The units of compilation and of gradient checkpointing."""

    @abstractmethod
    def new_cache(self, capacity: int) -> Any:
        """Empty state for generating up to `capacity` tokens, prompt included."""

    @abstractmethod
    def initial_value(self, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """One parameter's initial weights, in fp32 on the CPU."""

    @abstractmethod
    def flops_per_token(self, seq_len: int) -> float:
        """Of a forward and a backward pass."""

    @abstractmethod
    def block_activations(self) -> int:
        """How many numbers one block keeps for the backward pass, for each token."""

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.output_head()(self.hidden_states(input_ids))

    def loss(self, tokens: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of the cross-entropies of `tokens[:, 1:]`, each given those before it."""
        return self.output_head()(self.hidden_states(tokens[:, :-1]), tokens[:, 1:], weights)

    def next_logits(self, input_ids: Tensor, cache: Any) -> Tensor:
        return self.output_head()(self.hidden_states(input_ids, cache)[:, -1])

    def parameter_specs(self) -> dict[str, ParameterSpec]:
        """By name, a tied parameter once. Matrices decay; biases and norm weights, being vectors, do not."""
        return {
            name: ParameterSpec(tuple(parameter.shape), decays=parameter.ndim >= 2, trains=parameter.requires_grad)
            for name, parameter in self.named_parameters()
        }

    def run_block(self, block: Callable[..., Any], *inputs: Any) -> Any:
        if self.gradient_checkpointing and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)

    def compile_hot_parts(self) -> None:
        """The blocks share one compiled graph, so the wait does not grow with depth."""
        for block in self.repeated_blocks():
            block.compile(dynamic=False)
        self.output_head().compile_softmax()

    def allocate(self, device: torch.device, dtype: torch.dtype) -> None:
        """Give a model on the meta device real, unset parameters."""
        for _ in self.allocate_by_module(device, dtype):
            pass

    def allocate_by_module(self, device: torch.device, dtype: torch.dtype) -> Iterator[nn.Module]:
        """The same, yielding each module once it and its children are real, so that it can be partitioned at once."""
        real: dict[nn.Parameter, nn.Parameter] = {}
        for module in reversed(list(self.modules())):
            own = list(module.named_parameters(recurse=False))
            for name, meta in own:
                if meta not in real:  # Else it is tied to one that was met before.
                    real[meta] = nn.Parameter(torch.empty(meta.shape, device=device, dtype=dtype), meta.requires_grad)
                setattr(module, name, real[meta])
            if own:
                yield module


def unset_embedding(rows: int, width: int) -> nn.Embedding:
    """`nn.Embedding` would draw random weights, which takes seconds to import even on the meta device."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)
