"""A linear layer whose matrix multiplication can be replaced by a faster one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from llmtrain.models.layers.cpu.matmul import Matmul
from llmtrain.models.layers.fp8 import ALIGNMENT


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a matrix multiplication with `x`, given autocast."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype


def multiply(x: Tensor, weight: Tensor, matmul: Matmul) -> Tensor:
    """`F.linear` without a bias, with `matmul` for all three of its products."""
    dtype = compute_dtype(x)
    with torch.autocast("cpu", enabled=False):
        return _Multiply.apply(x.flatten(0, -2).to(dtype), weight, matmul).unflatten(0, x.shape[:-1])


class Linear(nn.Linear):
    matmul: Matmul | None = None
    fp8: Callable[[Tensor, Tensor], Tensor] | None = None
    """It replaces `F.linear` in training. Validation measures the model as it will be exported."""
    adds_bias = True
    """If the outputs of several ranks are summed, only one adds the bias."""

    def forward(self, x: Tensor) -> Tensor:
        # Times zero rather than left out, so that the bias has a gradient on every rank.
        bias = self.bias if self.adds_bias or self.bias is None else 0 * self.bias
        # Tensor parallelism may have left this rank a slice that the fp8 kernels cannot take.
        if self.fp8 and self.training and not any(size % ALIGNMENT for size in self.weight.shape):
            x = x.to(compute_dtype(x))
            with torch.autocast(x.device.type, enabled=False):
                y = self.fp8(x, self.weight)
        elif self.matmul:
            y = multiply(x, self.weight, self.matmul)
        else:
            return nn.functional.linear(x, self.weight, bias)
        return y if bias is None else y + bias.to(y.dtype)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, matmul: Matmul) -> Tensor:
        ctx.matmul = matmul
        ctx.save_for_backward(x, weight)  # Not a cast copy: a sharding engine frees the weight and gathers it again.
        return matmul(x, weight.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        grad_x = ctx.matmul(gradient, weight.to(x.dtype).T) if ctx.needs_input_grad[0] else None
        grad_weight = ctx.matmul(gradient.T, x.T).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight, None
