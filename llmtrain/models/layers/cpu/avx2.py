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


def multiply_all(products: Products) -> None:
    """Write each `left @ right` to its `out`."""
    fields: list[int] = []  # Those of the kernel's `Product`.
    for left, right, out in products:
        assert left.dtype == right.dtype == out.dtype == torch.float32 and out.is_contiguous()
        assert (*left.shape, right.shape[1]) == (len(out), len(right), out.shape[1])
        for matrix in (left, right, out):
            fields += matrix.data_ptr(), *matrix.stride()
        fields += *left.shape, right.shape[1]
    build.load(_SOURCE).multiply_all((ctypes.c_int64 * len(fields))(*fields), len(products), torch.get_num_threads())
