"""oneDNN's fp32 matrix product. On AMD processors it uses AVX-512, whereas MKL does not."""

from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from llmtrain.system import cpu


@cache
def is_preferred() -> bool:
    with suppress(AttributeError, RuntimeError):
        if cpu.amd_capability() == "AVX512":
            ones = torch.ones(2, 2)  # The operator is private, so check that it still works.
            return _product(ones, ones).equal(2 * ones)
    return False


def matmul(left: Tensor, right: Tensor) -> Tensor:
    # The left operand must be row-major. If it is not, as for a weight's gradient, copy the smaller operand.
    # The extra axis keeps torch from transposing on a single thread.
    if not left.is_contiguous() and len(right) <= len(left):
        return torch.ops.llmtrain.onednn_product(right[None].contiguous()[0], left).T
    return torch.ops.llmtrain.onednn_product(left[None].contiguous()[0], right)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right.T`. A transposed `right` is not copied."""
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right if is_dense else right.contiguous(), None, "none", [], "")


# torch.compile accepts oneDNN's own operator only with frozen weights.
torch.library.define("llmtrain::onednn_product", "(Tensor left, Tensor right) -> Tensor")
torch.library.impl("llmtrain::onednn_product", "cpu", _product)
torch.library.register_fake("llmtrain::onednn_product", lambda left, right: left.new_empty(len(left), len(right)))
