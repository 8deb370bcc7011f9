"""Chooses the fastest matrix product for this CPU.

The rules are fixed, because a benchmark could go either way, and make two runs on one machine round differently.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from llmtrain.models.layers.cpu import avx2, onednn
from llmtrain.system import cpu

Matmul = Callable[[Tensor, Tensor], Tensor]
"""Computes `left @ right.T` for two matrices."""


_MIN_AVX2_WIDTH = 256  # In a narrower model, the cost of each call cancels the gain.


def faster_matmul(dtype: torch.dtype, width: int) -> Matmul | None:
    """Return None if torch's own product is the fastest for a model of this width."""
    if dtype != torch.float32:
        return _in_fp32 if dtype.itemsize < 4 and not cpu.is_native(dtype) else None
    if onednn.is_preferred():
        return onednn.matmul
    return avx2.matmul if width >= _MIN_AVX2_WIDTH and avx2.is_preferred() else None


def _in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Compute what half-precision hardware does: exact products, summed in fp32 and rounded once."""
    with torch.autocast("cpu", enabled=False):  # A compiled backward pass is traced under autocast.
        return (left.float() @ right.float().T).to(left.dtype)
