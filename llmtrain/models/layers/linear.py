"""A linear layer whose matrix multiplication can be replaced by a faster one."""

from typing import Any

import torch
from torch import Tensor, nn

from llmtrain.system.cpu import Matmul


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a matrix multiplication with `x`, given autocast."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype


class Linear(nn.Linear):
    matmul: Matmul | None = None
    adds_bias = True
    """If the outputs of several ranks are summed, only one adds the bias."""

    def forward(self, x: Tensor) -> Tensor:
        # Times zero rather than left out, so that the bias has a gradient on every rank.
        bias = self.bias if self.adds_bias or self.bias is None else 0 * self.bias
        if self.matmul is None:
            return nn.functional.linear(x, self.weight, bias)
        dtype = compute_dtype(x)
        with torch.autocast("cpu", enabled=False):
            y = _Multiply.apply(x.flatten(0, -2).to(dtype), self.weight, self.matmul).unflatten(0, x.shape[:-1])
        return y if bias is None else y + bias.to(dtype)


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
