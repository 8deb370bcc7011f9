"""What the loop, the engines and generation need of a model, whatever its family."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llmtrain.config.families.base import ModelConfig
from llmtrain.errors import InputError
from llmtrain.models.layers.head import Head, chunk_tokens, whole_loss
from llmtrain.models.layers.linear import Linear
from llmtrain.models.options import RunOptions
from llmtrain.optim.parameters import ParameterSpec
from llmtrain.system import cpu

_PEFT_WRAPPING = re.compile(r"\.base_layer(?=\.)|(?<=\.lora_[AB])\.default")


class LanguageModel(nn.Module, ABC):
    """`model(input_ids)` gives logits of shape [batch, time, vocabulary]. A family need write no more than that."""

    INIT_MEMORY_FACTOR = 1
    """The memory that `initial_value` takes, in tensors of the size that it returns."""
    heap_gaps = cpu.HEAP_GAPS

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self._recomputed: Container[nn.Module] = ()

    @classmethod
    def on_meta_device(cls, config: ModelConfig) -> Self:
        with torch.device("meta"):
            return cls(config)

    @abstractmethod
    def forward(self, input_ids: Tensor) -> Tensor: ...

    def loss(self, tokens: Tensor, weights: Tensor, segments: Tensor | None = None) -> Tensor:
        """The weighted sum of the cross-entropies of `tokens[:, 1:]`, each given those before it.

        `segments` numbers each input's document, rising along a row; an input then sees only its own.
        """
        return whole_loss(self.forward(tokens[:, :-1].contiguous()), tokens[:, 1:], weights)

    def head_module(self) -> nn.Module:
        return [module for module in self.modules() if isinstance(module, nn.Linear | nn.Embedding)][-1]

    def repeated_blocks(self) -> Sequence[nn.Module]:
        """The units of compilation and of gradient checkpointing."""
        return []

    def position_limit(self) -> int | None:
        """The longest sequence that the model can take, if there is one."""
        return None

    def new_cache(self, capacity: int) -> Any:
        """Empty state for generating up to `capacity` tokens, prompt included."""
        return []

    def next_logits(self, input_ids: Tensor, cache: Any) -> Tensor:
        """The logits after `input_ids`, which follow the ids that the cache has seen."""
        cache.append(input_ids)
        return self.forward(torch.cat(cache, 1))[:, -1]

    def initial_value(self, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """One parameter's initial weights, in fp32 on the CPU."""
        if len(shape) < 2:
            return torch.full(shape, float(name.endswith("weight")))
        return torch.empty(shape).normal_(std=0.02, generator=generator)

    def flops_per_token(self, seq_len: int) -> float:
        """Of a forward and a backward pass."""
        parameters = sum(parameter.numel() for parameter in self.parameters())
        return 6 * (parameters + self.config.num_layers * self.config.hidden_size * seq_len)

    def block_activation_bytes(self, itemsize: int) -> int:
        """What one block keeps for the backward pass, for each token, when it computes in numbers of that size."""
        width = self.config.hidden_size
        return itemsize * (12 * width + 4 * (self.config.intermediate_size or 4 * width))

    def attention_bytes(self, options: RunOptions) -> int:
        """What it keeps beside that where its attention is not fused."""
        return 0

    def logit_bytes(self, tokens: int, itemsize: int, device: torch.device) -> int:
        """The most that the loss holds at once."""
        return 12 * tokens * self.config.vocab_size

    def set_up_training(self, options: RunOptions) -> str | None:
        """Apply gradient checkpointing and compilation, and choose kernels. Returns what the user should know."""
        for module in self.modules():
            if isinstance(module, Linear) and options.device.type == "cpu":
                module.matmul = cpu.faster_matmul(options.dtype)
        for block in self.repeated_blocks() if options.compile else []:
            block.compile(dynamic=False)  # The blocks share one graph, so the wait does not grow with depth.
        blocks = self.repeated_blocks()
        self._recomputed = {blocks[number] for number in options.checkpointed_blocks(len(blocks))}
        return None

    def run_block(self, block: nn.Module, *inputs: Any) -> Any:
        """Call one of `repeated_blocks`."""
        if block in self._recomputed and torch.is_grad_enabled():
            return run_checkpointed(block, *inputs)
        return block(*inputs)

    def check_run(self, options: RunOptions) -> None:
        """Refuse, before step 1, a run that this model cannot do."""
        if options.is_packed and type(self).loss is LanguageModel.loss:
            raise InputError(
                f"model.family={self.config.family} cannot mask packed texts. "
                "Set data.pack=false for data=sft, else data.mask_documents=false."
            )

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

    @abstractmethod
    def hidden_states(self, input_ids: Tensor, segments: Tensor | None = None, cache: Any = None) -> Tensor:
        """What the head sees."""

    @abstractmethod
    def head_module(self) -> Head: ...

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.head_module()(self.hidden_states(input_ids))

    def loss(self, tokens: Tensor, weights: Tensor, segments: Tensor | None = None) -> Tensor:
        return self.head_module()(self.hidden_states(tokens[:, :-1], segments), tokens[:, 1:], weights)

    def next_logits(self, input_ids: Tensor, cache: Any) -> Tensor:
        return self.head_module()(self.hidden_states(input_ids, cache=cache)[:, -1])

    def logit_bytes(self, tokens: int, itemsize: int, device: torch.device) -> int:
        vocab_size = self.config.vocab_size
        chunk = min(tokens, chunk_tokens(vocab_size, device)) * (4 if itemsize == 4 else 8)
        return vocab_size * (chunk + 4 * self.config.hidden_size * self.head_module().weight.requires_grad)

    def set_up_training(self, options: RunOptions) -> str | None:
        self.head_module().set_up_training(options.device, options.compile)
        return super().set_up_training(options)


def run_checkpointed(block: Callable[..., Any], *inputs: Any) -> Any:
    """Keep only the inputs, and run the block again in the backward pass."""
    outputs = checkpoint(block, *inputs, use_reentrant=False)
    # The graph's small nodes stay between the freed activations, and glibc does not fit the next block's into the gaps.
    if inputs and isinstance(inputs[0], Tensor) and inputs[0].is_cpu:
        cpu.release_freed_memory()
    return outputs


def unset_embedding(rows: int, width: int) -> nn.Embedding:
    """`nn.Embedding` would draw random weights, which takes seconds to import even on the meta device."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)
