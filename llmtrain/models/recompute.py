"""Gradient checkpointing of a block, in full or selectively."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from llmtrain.system import cpu

# Parts of the names of the operators that are too expensive to run twice: matrix products and attention.
_KEPT_OPERATORS = ("aten::mm", "aten::addmm", "_scaled_mm", "_product", "attention", "varlen_attn")


def run_checkpointed(block: Callable[..., Any], *inputs: Any) -> Any:
    """Keep only the inputs, and run the block again in the backward pass."""
    outputs = checkpoint(block, *inputs, use_reentrant=False)
    # The graph's small nodes stay between the freed activations, and glibc does not fit the next block's into the gaps.
    if inputs and isinstance(inputs[0], Tensor) and inputs[0].is_cpu:
        cpu.release_freed_memory()
    return outputs


def checkpoint_selectively(block: nn.Module) -> None:
    """Keep the results of the expensive operators, and recompute the rest. The compiler has to see this happen."""
    block.forward = MethodType(_selective_forward, block)


def _selective_forward(block: nn.Module, *inputs: Any, **named: Any) -> Any:
    contexts = partial(create_selective_checkpoint_contexts, _policy)
    return checkpoint(type(block).forward, block, *inputs, use_reentrant=False, context_fn=contexts, **named)


def _policy(_context: Any, operator: Any, *_: Any, **__: Any) -> CheckpointPolicy:
    is_kept = any(part in operator.name() for part in _KEPT_OPERATORS)
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE
