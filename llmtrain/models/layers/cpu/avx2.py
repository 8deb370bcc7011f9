"""Calls the kernel of `avx2.cpp`, which runs any number of fp32 matrix products in one parallel loop."""

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from llmtrain.models.layers.cpu import build
from llmtrain.system import cpu
from llmtrain.system.console import logger

Products = Sequence[tuple[Tensor, Tensor, Tensor]]
"""Each is `(left, right, out)`, and `out` must be contiguous."""

_SOURCE = Path(__file__).with_suffix(".cpp")


@cache
def is_preferred() -> bool:
    if cpu.amd_capability() != "AVX2":
        return False
    if reason := build.why_unavailable(_SOURCE):
        logger.warning(f"Matrix products are slower than they could be, because {reason}.")
    return reason is None


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.llmtrain.avx2_product(left, right.T)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """As `total.addmm_(left, right)`."""
    torch.ops.llmtrain.avx2_add_product(total, left, right)
    return total


def multiply_all(products: Products, adds: bool = False) -> None:
    """Write or add each `left @ right` to its `out`."""
    fields: list[int] = []  # Those of the kernel's `Product`.
    for left, right, out in products:
        assert left.dtype == right.dtype == out.dtype == torch.float32 and out.is_contiguous()
        assert (*left.shape, right.shape[1]) == (len(out), len(right), out.shape[1])
        for matrix in (left, right, out):
            fields += matrix.data_ptr(), *matrix.stride()
        fields += *left.shape, right.shape[1]
    table = (ctypes.c_int64 * len(fields))(*fields)
    build.load(_SOURCE).multiply_all(table, len(products), adds, torch.get_num_threads())


def _product(left: Tensor, right: Tensor) -> Tensor:
    multiply_all([(left, right, result := _empty_result(left, right))])
    return result


def _empty_result(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(len(left), right.shape[1])


# As operators, they work with torch.compile and with fake tensors.
torch.library.define("llmtrain::avx2_product", "(Tensor left, Tensor right) -> Tensor")
torch.library.impl("llmtrain::avx2_product", "cpu", _product)
torch.library.register_fake("llmtrain::avx2_product", _empty_result)
torch.library.define("llmtrain::avx2_add_product", "(Tensor(a!) total, Tensor left, Tensor right) -> ()")
torch.library.impl("llmtrain::avx2_add_product", "cpu", lambda total, *pair: multiply_all([(*pair, total)], adds=True))
torch.library.register_fake("llmtrain::avx2_add_product", lambda total, left, right: None)
