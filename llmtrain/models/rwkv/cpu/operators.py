"""The kernels as operators that autograd, `torch.compile` and fake tensors understand.

The arguments of `wkv4` and `wkv7` are those of `recurrent.py`, in fp32. No state is kept for the backward pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llmtrain.models.rwkv.cpu.library import run

_CHANNELS_PER_TASK = 64


def _like(*tensors: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors]


@torch.library.custom_op("llmtrain::wkv4", mutates_args=(), device_types="cpu")
def wkv4(k: Tensor, v: Tensor, g: Tensor, u: Tensor, starts: Tensor | None) -> Tensor:
    y = v.new_empty(v.shape)
    run(4, "forward", [k, v, g, u, y], starts, _CHANNELS_PER_TASK)
    return y


@torch.library.custom_op("llmtrain::wkv4_gradients", mutates_args=(), device_types="cpu")
def _wkv4_gradients(k: Tensor, v: Tensor, g: Tensor, u: Tensor, starts: Tensor | None, grad_y: Tensor) -> list[Tensor]:
    gradients, by_sequence = _like(k, v), k.new_zeros(2, len(k), len(g))
    run(4, "backward", [k, v, g, u, *gradients, *by_sequence, grad_y], starts, _CHANNELS_PER_TASK)
    return [*gradients, *(x.sum(0) for x in by_sequence)]


wkv4.register_fake(lambda k, v, *_: v.new_empty(v.shape))
_wkv4_gradients.register_fake(lambda *inputs: _like(*inputs[:4]))
wkv4.register_autograd(
    lambda ctx, grad_y: (*_wkv4_gradients(*ctx.saved_tensors, grad_y), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def head_padding(size: int) -> int:
    """Version 7's kernels take 32 channels at a time. Channels of zeros change no result."""
    return -size % 32


def wkv7(r: Tensor, k: Tensor, v: Tensor, g: Tensor, a: Tensor, b: Tensor, starts: Tensor | None) -> Tensor:
    size, inputs = r.shape[-1], [r, k, v, g, a, b]
    if padding := head_padding(size):
        return _Wkv7.apply(starts, *(F.pad(x, (0, padding)) for x in inputs))[..., :size]
    return _Wkv7.apply(starts, *inputs)


class _Wkv7(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, starts: Tensor | None, *inputs: Tensor) -> Tensor:
        r, k, v, g, a, b = inputs
        terms = [r, k, v, g.expm1(), a, b]  # Outside the operator, so that it is fused with what computes `g`.
        read, y = _wkv7(terms, starts)
        ctx.save_for_backward(starts, *terms, read)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        starts, *saved = ctx.saved_tensors
        return None, *_wkv7_gradients([*saved, grad_y], starts)


@torch.library.custom_op("llmtrain::wkv7", mutates_args=(), device_types="cpu")
def _wkv7(inputs: list[Tensor], starts: Tensor | None) -> list[Tensor]:
    run(7, "forward", inputs + (results := _like(*inputs[:2])), starts, inputs[0].shape[-1])
    return results


@torch.library.custom_op("llmtrain::wkv7_gradients", mutates_args=(), device_types="cpu")
def _wkv7_gradients(inputs: list[Tensor], starts: Tensor | None) -> list[Tensor]:
    run(7, "backward", inputs + (results := _like(*inputs[:6])), starts, inputs[0].shape[-1])
    return results


_wkv7.register_fake(lambda inputs, starts: _like(*inputs[:2]))
_wkv7_gradients.register_fake(lambda inputs, starts: _like(*inputs[:6]))
