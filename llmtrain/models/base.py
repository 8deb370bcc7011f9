"""The interface that the training loop, the engines and generation use for every model family."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from llmtrain.config.families.base import ModelConfig
from llmtrain.errors import InputError
from llmtrain.models.layers import fp8
from llmtrain.models.layers.cpu.matmul import faster_matmul
from llmtrain.models.layers.head import unchunked_loss
from llmtrain.models.layers.linear import Linear
from llmtrain.models.layers.scores import at_queries, token_scores
from llmtrain.models.options import RunOptions
from llmtrain.models.parallel import ModelParallel
from llmtrain.models.recompute import checkpoint_selectively, run_checkpointed
from llmtrain.optim.parameters import ParameterSpec
from llmtrain.system import cpu

_PEFT_WRAPPING = re.compile(r"\.base_layer(?=\.)|(?<=\.lora_[AB])\.default")


class LanguageModel(nn.Module, ABC):
    """`model(input_ids)` gives logits of shape [batch, time, vocabulary]. Only `forward` is required."""

    INIT_MEMORY_FACTOR = 1
    """The peak memory of `initial_value`, as a multiple of the size of its result."""
    PARALLEL_AXES: tuple[str, ...] = ("shard",)
    """The `parallel.*` keys that the family supports."""
    parallel = ModelParallel()
    z_loss = 0.0
    """`train.z_loss`. A model that overrides `loss` must apply it."""
    heap_gaps = cpu.HEAP_GAPS  # Heap fragmentation on a CPU, as a fraction of the activation memory.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.partly_frozen: set[str] = set()  # Weight decay would change these parameters' frozen rows.
        self._recomputed: Container[nn.Module] = ()

    @classmethod
    def on_meta_device(cls, config: ModelConfig) -> Self:
        with torch.device("meta"):
            return cls(config)

    @abstractmethod
    def forward(self, input_ids: Tensor) -> Tensor: ...

    def loss(self, tokens: Tensor, weights: Tensor, segments: Tensor | None = None) -> Tensor:
        """The weighted sum of the cross-entropies of `tokens[:, 1:]`, each given those before it.

        `segments` holds each token's document id, ascending within a row. A token then attends only to its document.
        """
        logits = self.forward(tokens[:, :-1].contiguous())
        return unchunked_loss(logits, tokens[:, 1:], weights, z_loss=self.z_loss)

    def score(self, input_ids: Tensor, queries: Tensor) -> Tensor:
        """The `token_scores` of the queries, as [batch, queries, 2]."""
        return token_scores(at_queries(self.forward(input_ids), queries), queries[..., 1])

    def head_module(self) -> nn.Module:
        return [module for module in self.modules() if isinstance(module, nn.Linear | nn.Embedding)][-1]

    def repeated_blocks(self) -> Sequence[nn.Module]:
        """The units of compilation, gradient checkpointing and sharding."""
        return []

    def sharding_units(self) -> Sequence[nn.Module]:
        """The modules whose parameters are gathered together, inner ones first. No two share a parameter."""
        uses = Counter(parameter for _, parameter in self.named_parameters(remove_duplicate=False))
        units = []
        for block in reversed(self.repeated_blocks()):
            own = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
            if all(count == uses[parameter] for parameter, count in own.items()):
                units.append(block)
        return units

    def selective_units(self) -> Sequence[nn.Module]:
        """The units of selective checkpointing. FSDP must not gather parameters inside one."""
        return self.repeated_blocks()

    def tensor_parallel_dim(self, name: str) -> int | None:
        """The dimension along which tensor parallelism splits a parameter, or None if every rank has all of it."""
        return None

    def parallelize(self, parallel: ModelParallel) -> None:
        """Called once the parameters have been split, with the groups for tensor and context parallelism."""

    def position_limit(self) -> int | None:
        """The longest sequence that the model can take, if there is one."""
        return None

    def padding_limit(self) -> float:
        """Padding a sequence beyond this length changes its results, since RoPE then follows the length."""
        return math.inf

    def new_cache(self, capacity: int) -> Any:
        """Empty state for generating up to `capacity` tokens, prompt included."""
        return []

    def padded_cache(self, capacity: int, padding: Tensor) -> Any:
        """The same for a batch whose rows begin with that many tokens to ignore, or None if the model cannot."""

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
        """The FLOPs of a forward and a backward pass, per token."""
        parameters = sum(parameter.numel() for parameter in self.parameters()) - self.idle_parameters()
        return 6 * (parameters + self.config.num_layers * self.config.hidden_size * seq_len)

    def idle_parameters(self) -> int:
        """The number of parameters in the experts that a token is not routed to."""
        return 0

    def pop_expert_load(self, device: torch.device) -> Tensor | None:
        """The tokens that each expert has trained on here since the last call, as [layers with experts, experts]."""
        return None

    def block_activation_bytes(self, itemsize: int) -> int:
        """The bytes per token that one block keeps for the backward pass, at `itemsize` bytes per element."""
        width = self.config.hidden_size
        return itemsize * (12 * width + 4 * (self.config.intermediate_size or 4 * width))

    def block_product_bytes(self, itemsize: int) -> int:
        """Of those, what selective checkpointing keeps: the input, and the results of matrix products and attention."""
        width = self.config.hidden_size
        return itemsize * (8 * width + 2 * (self.config.intermediate_size or 4 * width))

    def attention_score_bytes(self, options: RunOptions) -> int:
        """The extra bytes per token that one block keeps if its attention is not fused."""
        return 0

    def logit_bytes(self, tokens: int, itemsize: int, device: torch.device) -> int:
        """The peak memory of the loss, in bytes."""
        return 12 * tokens * self.config.vocab_size

    def set_up_training(self, options: RunOptions) -> str | None:
        """Apply gradient checkpointing and compilation, and choose kernels. Return any note for the user."""
        for module in self.modules():
            if isinstance(module, Linear) and options.device.type == "cpu":
                module.matmul = faster_matmul(options.dtype, self.config.hidden_size)
        blocks, self.z_loss = self.repeated_blocks(), options.z_loss
        if options.fp8:
            function = fp8.linear_function(emulate=options.device.type != "cuda")
            for layer in self._fp8_layers():
                layer.fp8 = function
        for module in self.selective_units() if options.checkpoints_selectively else []:
            checkpoint_selectively(module)
        for block in blocks if options.compile else []:
            block.compile(dynamic=False)  # The blocks share one graph, so compile time does not grow with depth.
        self._recomputed = {blocks[number] for number in options.checkpointed_blocks(len(blocks))}
        return None

    def _fp8_layers(self) -> list[Linear]:
        layers = (one for block in self.repeated_blocks() for one in block.modules() if isinstance(one, Linear))
        return [
            layer for layer in layers if layer.in_features % fp8.ALIGNMENT == layer.out_features % fp8.ALIGNMENT == 0
        ]

    def run_block(self, block: nn.Module, *inputs: Any) -> Any:
        """Call one of `repeated_blocks`, with gradient checkpointing if that is on for it."""
        if block in self._recomputed and torch.is_grad_enabled():
            return run_checkpointed(block, *inputs)
        return block(*inputs)

    @property
    def masks_documents(self) -> bool:
        """Whether `loss` uses its `segments`."""
        return type(self).loss is not LanguageModel.loss

    def check_run(self, options: RunOptions) -> None:
        """Raise an InputError, before step 1, if this model does not support the options."""
        if options.is_packed and not self.masks_documents:
            raise InputError(
                f"model.family={self.config.family} cannot mask packed documents. "
                "Set data.pack=false for data=sft, else data.mask_documents=false."
            )
        if options.fp8:
            fp8.check_available(options.device)
            if not self._fp8_layers():
                raise InputError(
                    f"train.precision=fp8 needs one of llmtrain's own models, with widths that {fp8.ALIGNMENT} "
                    "divides. Set train.precision=bf16."
                )

    def parameters_by_name(self) -> dict[str, nn.Parameter]:
        """The parameters under their checkpoint names, which omit peft's wrappers. A tied parameter appears once."""
        return {_PEFT_WRAPPING.sub("", name): parameter for name, parameter in self.named_parameters()}

    def parameter_specs(self) -> dict[str, ParameterSpec]:
        """Describe each parameter to the optimizer. Matrices get weight decay; biases and norm weights do not."""
        tables = [module for module in self.modules() if isinstance(module, nn.Embedding)]
        outer = {parameter for module in (*tables, self.head_module()) for parameter in module.parameters()}
        return {
            name: ParameterSpec(
                tuple(parameter.shape),
                decays=parameter.ndim >= 2,
                trains=parameter.requires_grad,
                is_hidden_matrix=parameter.ndim == 2 and parameter not in outer,
                is_embedding=any(parameter is table.weight for table in tables),
            )
            for name, parameter in self.parameters_by_name().items()
        }

    @cached_property
    def specs(self) -> dict[str, ParameterSpec]:
        """The cached specs. Read them after adding adapters, and before a sharding engine empties the parameters."""
        specs = self.parameter_specs()
        return specs | {name: replace(specs[name], decays=False) for name in self.partly_frozen}

    def allocate(self, device: torch.device, dtype_of: Callable[[str], torch.dtype]) -> None:
        """Replace the meta parameters with uninitialised real ones. `dtype_of` maps a name to its dtype."""
        for _ in self.allocate_by_module(device, dtype_of):
            pass

    def allocate_by_module(self, device: torch.device, dtype_of: Callable[[str], torch.dtype]) -> Iterator[nn.Module]:
        """Like `allocate`, but yield each module once it is allocated, so that a sharding engine can partition it."""
        dtypes = {meta: dtype_of(name) for name, meta in self.parameters_by_name().items()}
        real: dict[nn.Parameter, nn.Parameter] = {}
        for module in reversed(list(self.modules())):
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))
            own = list(module.named_parameters(recurse=False))
            for name, meta in own:
                if meta not in real:  # Otherwise it is tied to an earlier parameter.
                    empty = torch.empty_like(meta, device=device, dtype=dtypes[meta])
                    real[meta] = nn.Parameter(empty, meta.requires_grad)
                setattr(module, name, real[meta])
            if own:
                yield module


def gradient_only(penalty: Tensor) -> Tensor:
    """Zero, with the gradient of `penalty`. Added to the loss, it leaves the logged loss a plain cross-entropy."""
    return penalty - penalty.detach()
