"""Choosing the form in which a WKV operator runs: recurrent, chunked, C++ on a CPU, or `fla-core`'s Triton kernels."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llmtrain.errors import first_line
from llmtrain.models.rwkv import chunked, recurrent
from llmtrain.models.rwkv.cpu import library, operators
from llmtrain.system.console import logger

# Relative error up to which a kernel agrees with the reference; bf16 alone gives about 0.005.
_TOLERANCE = 0.03


def _fla4(dtype: torch.dtype, k: Tensor, v: Tensor, g: Tensor, u: Tensor) -> Tensor:
    from fla.ops.rwkv4 import fused_recurrent_rwkv4

    empty = k.new_zeros(len(k), 3, 1, k.shape[-1], dtype=torch.float32)
    empty[:, 2] = recurrent.LOG_ZERO
    return fused_recurrent_rwkv4((-g).log(), u.float(), k.float(), v.float(), empty)[0]


def _fla6(dtype: torch.dtype, r: Tensor, k: Tensor, v: Tensor, g: Tensor, u: Tensor) -> Tensor:
    from fla.ops.rwkv6 import chunk_rwkv6

    # It takes differences of running sums. The clamp keeps those precise, and e^-30 is 0 in half precision anyway.
    return chunk_rwkv6(r.to(dtype), k.to(dtype), v.to(dtype), g.clamp(min=-30), u.to(dtype), scale=1.0)[0]


def _fla7(dtype: torch.dtype, r: Tensor, k: Tensor, v: Tensor, g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    from fla.ops.rwkv7 import chunk_rwkv7

    return chunk_rwkv7(r.to(dtype), g, k.to(dtype), v.to(dtype), a.to(dtype), b.to(dtype), scale=1.0)[0]


_FORMS: dict[int, tuple[Callable[..., Any], ...]] = {
    4: (recurrent.wkv4, chunked.wkv4, _fla4),
    5: (recurrent.wkv6, chunked.wkv6, _fla6),
    6: (recurrent.wkv6, chunked.wkv6, _fla6),
    7: (recurrent.wkv7, chunked.wkv7, _fla7),
}
CPU_KERNELS: dict[int, Callable[..., Tensor]] = {4: operators.wkv4, 7: operators.wkv7}


class Wkv:
    """One version's operator, shared by a model's blocks. Except in fla-core it is fp32: bf16 rounds 0.999 to 1."""

    def __init__(self, version: int) -> None:
        self._version = version
        self._recurrent, self._chunked, self._kernel = _FORMS[version]
        self.kernel_device: torch.device | None = None  # Chunks are sized for this device, or else for the input's.
        self._uncompiled_kernel: Any = None
        self._kernel_dtype: torch.dtype | None = None
        self._cpu_kernel: Callable[..., Tensor] | None = None

    def __call__(self, *inputs: Tensor, starts: Tensor | None, memory: dict[str, Tensor] | None) -> Tensor:
        """Run the operator. Given `memory`, continue from the state in it and store the new state there."""
        with torch.autocast(inputs[0].device.type, enabled=False):
            if self._kernel_dtype and starts is None and memory is None:
                return self._uncompiled_kernel(self._kernel_dtype, *inputs)
            exact = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in inputs]
            if memory is not None:
                y, memory["wkv"] = self._recurrent(*exact, starts, memory.get("wkv"))
                return y
            if self._cpu_kernel and all(x.is_cpu and x.dtype == torch.float32 for x in exact):
                return self._cpu_kernel(*exact, starts)
            if self._version == 4:
                return self._chunked(*exact, starts)
            size = chunked.chunk_size(inputs[0].shape[1], self.kernel_device or inputs[0].device)
            return self._chunked(*exact, starts, size)

    def use_cpu_kernels(self) -> str | None:
        """Switch to the C++ kernels, or return why not."""
        if not (reason := why_no_cpu_kernels(self._version)):
            self._cpu_kernel = CPU_KERNELS[self._version]
        return reason

    def use_kernels(self, heads: int, head_size: int, dtype: torch.dtype, device: torch.device) -> str | None:
        """Switch to fla-core's kernels if they give the recurrence's outputs and gradients, or return why not."""
        if find_spec("fla") is None:
            return "install llmtrain[fla] for faster kernels"
        logger.info("Checking fla-core's kernels; tuning them takes some minutes on a machine's first use.")
        inputs = example_inputs(self._version, 2, 100, heads, head_size, torch.Generator().manual_seed(0))
        inputs = [x.to(device).requires_grad_() for x in inputs]
        expected = self._recurrent(*inputs, None, None)[0]
        direction = torch.randn(expected.shape, generator=torch.Generator().manual_seed(1)).to(device)
        try:
            outputs = self._kernel(dtype, *inputs), expected
            actual, reference = ((y, *torch.autograd.grad((y * direction).sum(), inputs)) for y in outputs)
        except Exception as error:  # Triton fails in many ways on a GPU or a size that it does not know.
            return f"fla-core failed: {first_line(error)}"
        errors = [(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(actual, reference, strict=True)]
        if not (worst := torch.stack(errors).max()) < _TOLERANCE:
            return f"fla-core differs from the reference by {worst:.1%}"
        self._kernel_dtype, self._uncompiled_kernel = dtype, torch.compiler.disable(self._kernel)
        return None


def why_no_cpu_kernels(version: int) -> str | None:
    return library.why_unavailable(version) if version in CPU_KERNELS else f"RWKV-{version} has no C++ kernels"


def example_inputs(
    version: int, batch: int, length: int, heads: int, head_size: int, generator: torch.Generator
) -> list[Tensor]:
    """Random inputs, with decays that range from very weak to strong."""

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    r, k, v, w = draw(4, batch, length, heads, head_size)
    if version == 4:
        return [k.flatten(2), v.flatten(2), -(2 * draw(heads * head_size) - 2).exp(), draw(heads * head_size)]
    if version < 7:
        return [r, k, v, -(2 * w - 2).exp(), draw(heads, head_size)]
    unit = F.normalize(draw(*k.shape), dim=-1)
    return [r, k, v, -0.6065 * (2 * w).sigmoid(), -unit, unit * draw(*k.shape).sigmoid()]
