"""Chooses the fastest matrix product for this CPU.

The rules are fixed, because a benchmark could go either way, and make two runs on one machine round differently.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from llmtrain.models.layers.cpu import avx2
from llmtrain.system import cpu

Matmul = Callable[[Tensor, Tensor], Tensor]
"""Computes `left @ right.T` for two matrices."""


_MIN_AVX2_WIDTH = 256  # In a narrower model, the cost of each call cancels the gain.


def faster_matmul(dtype: torch.dtype, width: int) -> Matmul | None:
    """Return None if torch's own product is the fastest for a model of this width."""
    if dtype != torch.float32:
        return _in_fp32 if dtype.itemsize < 4 and not cpu.is_native(dtype) else None
    if cpu.prefers_onednn():
        return _with_onednn
    return torch.ops.llmtrain.avx2_product if width >= _MIN_AVX2_WIDTH and avx2.is_preferred() else None


def _in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Compute what half-precision hardware does: exact products, summed in fp32 and rounded once."""
    with torch.autocast("cpu", enabled=False):  # A compiled backward pass is traced under autocast.
        return (left.float() @ right.float().T).to(left.dtype)


def _with_onednn(left: Tensor, right: Tensor) -> Tensor:
    # The left operand must be row-major. If it is not, as for a weight's gradient, copy the smaller operand.
    # The extra axis keeps torch from transposing on a single thread.
    if not left.is_contiguous() and len(right) <= len(left):
        return torch.ops.llmtrain.onednn_product(right[None].contiguous()[0], left).T
    return torch.ops.llmtrain.onednn_product(left[None].contiguous()[0], right)


def _with_avx2(left: Tensor, right: Tensor) -> Tensor:
    avx2.multiply_all([(left, right.T, result := _empty_result(left, right))])
    return result


def _empty_result(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[0])


# They are custom operators because torch.compile cannot trace ctypes, and accepts oneDNN's only with frozen weights.
for _name, _kernel in {"llmtrain::onednn_product": cpu.onednn_product, "llmtrain::avx2_product": _with_avx2}.items():
    torch.library.define(_name, "(Tensor left, Tensor right) -> Tensor")
    torch.library.impl(_name, "cpu", _kernel)
    torch.library.register_fake(_name, _empty_result)
