"""Linear layers, which multiply by a quicker route than torch's own where this CPU has one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from llmtrain.system.hardware import is_fast, onednn_product, prefers_onednn

Product = Callable[[Tensor, Tensor], Tensor]
"""`left @ right.T`, of two matrices."""


# An operator of our own: the compiler takes oneDNN's only with weights that never change.
torch.library.define("llmtrain::onednn_product", "(Tensor left, Tensor right) -> Tensor")
torch.library.impl("llmtrain::onednn_product", "cpu", onednn_product)
torch.library.register_fake("llmtrain::onednn_product", lambda left, right: left.new_empty(len(left), len(right)))


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    """Only its left side must lie row by row. Where neither does, as for a weight's gradient, copy the smaller."""
    if not left.is_contiguous() and len(right) <= len(left):
        return torch.ops.llmtrain.onednn_product(_row_by_row(right), left).T
    return torch.ops.llmtrain.onednn_product(_row_by_row(left), right)


def _row_by_row(matrix: Tensor) -> Tensor:
    return matrix[None].contiguous()[0]  # With two axes, torch would transpose on one thread.


def _in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """What hardware with half precision computes too: exact products, summed in fp32 and rounded once."""
    return (left.float() @ right.float().T).to(left.dtype)


def quicker_product(dtype: torch.dtype, device: torch.device) -> Product | None:
    if device.type != "cpu" or dtype == torch.float64:
        return None
    if dtype == torch.float32:
        return _by_onednn if prefers_onednn() else None
    return None if is_fast(dtype, device) else _in_fp32


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which a product with `x` is made."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype


class Linear(nn.Linear):
    product: Product | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.product is None:
            return super().forward(x)
        dtype = compute_dtype(x)
        with torch.autocast("cpu", enabled=False):
            y = _Multiply.apply(x.flatten(0, -2).to(dtype), self.weight, self.product).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias.to(dtype)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, product: Product) -> Tensor:
        ctx.product = product
        ctx.save_for_backward(x, weight)  # The parameter itself, which ZeRO-3 empties now and fills again in time.
        return product(x, weight.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight), (wants_x, wants_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        for_x = ctx.product(gradient, weight.to(x.dtype).T) if wants_x else None
        for_weight = ctx.product(gradient.T, x.T).to(weight.dtype) if wants_weight else None
        return for_x, for_weight, None
