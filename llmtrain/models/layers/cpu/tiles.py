"""Calls the kernels of `tiles.cpp`, which compute `attend_in_tiles` in fp32 without dropout."""

import ctypes
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llmtrain.models.layers.cpu import avx2, build

_SOURCE = Path(__file__).with_suffix(".cpp")
_TILE = 48  # It is a multiple of both sides of the product's own tile.


@torch.compiler.assume_constant_result
def is_preferred() -> bool:
    return avx2.is_preferred() and build.why_unavailable(_SOURCE) is None


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _forward(q, k, v)[0]


def _run(kernel: str, probabilities: Tensor, *tensors: Tensor) -> None:
    """The tensors are those of the kernel's `Job`. Any that it writes must be contiguous."""
    q, k, v, *_ = dense = [x.contiguous() for x in tensors]
    (batch, length, heads, size), kv_heads = q.shape, k.shape[2]
    assert k.shape == v.shape == (batch, length, kv_heads, size) and heads % kv_heads == 0
    assert all(x.dtype == torch.float32 for x in dense)
    sizes = batch, length, heads, kv_heads, size, _TILE, probabilities.shape[-1], torch.get_num_threads()
    job = (ctypes.c_int64 * 16)(*sizes, *(x.data_ptr() for x in (probabilities, *dense)))
    getattr(build.load(_SOURCE), kernel)(job)


def _empty_results(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output, and room for the probabilities of every tile."""
    batch, length, heads, _ = q.shape
    return q.new_empty(q.shape), q.new_empty(batch, heads, length * (length + _TILE) // 2)


@torch.library.custom_op("llmtrain::attend_in_tiles", mutates_args=(), device_types="cpu")
def _forward(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    y, probabilities = _empty_results(q, k, v)
    _run("forward", probabilities, q, k, v, y)
    return y, probabilities


@torch.library.custom_op("llmtrain::attend_in_tiles_gradients", mutates_args=(), device_types="cpu")
def _backward(probabilities: Tensor, q: Tensor, k: Tensor, v: Tensor, grad_y: Tensor) -> list[Tensor]:
    gradients = [q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)]
    _run("backward", probabilities, q, k, v, grad_y, *gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs)
    ctx.set_materialize_grads(False)  # The probabilities get no gradient, so do not fill one with zeros.


_forward.register_fake(_empty_results)
_backward.register_fake(lambda _, q, k, v, grad_y: [x.new_empty(x.shape) for x in (q, k, v)])
_forward.register_autograd(lambda ctx, grad_y, _: tuple(_backward(*ctx.saved_tensors, grad_y)), setup_context=_save)
