"""Grouped matrix products: consecutive groups of rows, each multiplied by a matrix of its own.

They are custom operators, so that the compiler sees fixed shapes although the groups' sizes change with every batch.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llmtrain.errors import first_line
from llmtrain.models.layers.cpu import avx2
from llmtrain.models.layers.cpu.matmul import Matmul, faster_matmul
from llmtrain.system.console import logger

_ALIGNMENT_BYTES = 16  # Of the rows that `grouped_mm` accepts.


def grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """`weights` is [groups, out, in] or [groups * out, in], and `counts` has the number of rows in each group."""
    return _GroupedLinear.apply(rows, weights, counts.cumsum(0, dtype=torch.int32))


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, ends)  # Not a copy or a view: a sharding engine frees the weights.
        return torch.ops.llmtrain.grouped_product(rows, _as_stack(weights, rows, ends).mT, ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (rows, weights, ends), product = ctx.saved_tensors, torch.ops.llmtrain.grouped_product
        gradient = gradient.contiguous()
        grad_rows = product(gradient, _as_stack(weights, rows, ends), ends) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return grad_rows, None, None
        return grad_rows, product(gradient.T, rows, ends).to(weights.dtype).view_as(weights), None


def _as_stack(weights: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    return weights.to(rows.dtype).view(len(ends), -1, rows.shape[1])


def _product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """As `grouped_mm`: the groups are the rows of `left` if `right` is a stack, and otherwise the inner dimension."""
    widths = right.shape[1:] if right.ndim == 3 else (len(left), right.shape[1])
    is_aligned = left.numel() and all(width * left.itemsize % _ALIGNMENT_BYTES == 0 for width in widths)
    with torch.autocast(left.device.type, enabled=False):
        # Even narrow experts gain from one parallel loop. Generation has too few rows to repay packing the weights.
        is_few = right.ndim == 3 and len(left) < len(right)
        if left.is_cpu and left.dtype == torch.float32 and not is_few and avx2.is_preferred():
            return _by_group(avx2.multiply_all, left, right, ends)
        if left.is_cpu and (matmul := faster_matmul(left.dtype, width=0)):
            return _by_group(partial(_one_by_one, matmul=matmul), left, right, ends)
        if is_aligned and (left.is_cpu or _has_gpu_kernel(left.dtype, left.device)):
            return F.grouped_mm(left, right, offs=ends)
        return _by_group(_one_by_one, left, right, ends)


def _by_group(multiply_all: Callable[[avx2.Products], None], left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    result, stops = _empty_result(left, right, ends), ends.tolist()
    products = [
        (left[span], right[group], result[span]) if right.ndim == 3 else (left[:, span], right[span], result[group])
        for group, span in enumerate(map(slice, [0, *stops], stops))
    ]
    multiply_all(products)
    return result


def _one_by_one(products: avx2.Products, matmul: Matmul | None = None) -> None:
    for left, right, out in products:
        if matmul and left.numel():
            out.copy_(matmul(left, right.T))
        else:
            torch.mm(left, right, out=out)


def _empty_result(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    shape = len(left), right.shape[-1]
    return left.new_empty(shape if right.ndim == 3 else (len(ends), *shape))


@cache
def _has_gpu_kernel(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `grouped_mm` runs on this GPU, and agrees with separate products."""
    generator = torch.Generator().manual_seed(0)
    rows, stack = (torch.randn(shape, generator=generator).to(device, dtype) / 8 for shape in ((50, 64), (3, 64, 64)))
    ends = torch.tensor([21, 21, 50], dtype=torch.int32, device=device)  # One group is empty.
    try:
        for left, right in ((rows, stack.mT), (rows, stack), (rows.T, rows)):
            expected = _by_group(_one_by_one, left, right, ends)
            torch.testing.assert_close(F.grouped_mm(left, right, offs=ends), expected, atol=0.01, rtol=0.05)
    except Exception as error:  # An old GPU and a build without the kernel raise differently.
        logger.warning(f"The experts run one by one, which is slower: {first_line(error)}.")
        return False
    return True


torch.library.define("llmtrain::grouped_product", "(Tensor left, Tensor right, Tensor ends) -> Tensor")
torch.library.impl("llmtrain::grouped_product", "default", _product)
torch.library.register_fake("llmtrain::grouped_product", _empty_result)
