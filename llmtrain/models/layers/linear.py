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

    def forward(self, x: Tensor) -> Tensor:
        if self.matmul is None:
            return super().forward(x)
        dtype = compute_dtype(x)
        with torch.autocast("cpu", enabled=False):
            y = _Multiply.apply(x.flatten(0, -2).to(dtype), self.weight, self.matmul).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias.to(dtype)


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
