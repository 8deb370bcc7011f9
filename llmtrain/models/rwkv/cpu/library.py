"""Calls a version's kernels."""

import ctypes
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from llmtrain.models.layers.cpu import build


class _Job(ctypes.Structure):
    """As in `segments.h`."""

    _fields_ = (
        ("tensors", ctypes.POINTER(ctypes.c_void_p)),
        ("starts", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("batch", "length", "width", "group", "threads")),
    )


@cache
def _source(version: int) -> Path:
    return Path(__file__).with_name(f"wkv{version}.cpp")


def why_unavailable(version: int) -> str | None:
    return build.why_unavailable(_source(version))


def run(version: int, kernel: str, tensors: list[Tensor], starts: Tensor | None, group: int) -> None:
    """Run a kernel on fp32 tensors; those that it writes must be contiguous. A task is `group` channels wide."""
    batch, length, width = tensors[0].flatten(2).shape
    starts = torch.zeros(batch, length, dtype=torch.bool) if starts is None else starts.expand(batch, length)
    starts, tensors = starts.bool().contiguous(), [x.contiguous() for x in tensors]
    pointers = (ctypes.c_void_p * len(tensors))(*(x.data_ptr() for x in tensors))
    job = _Job(pointers, starts.data_ptr(), batch, length, width, group, torch.get_num_threads())
    getattr(build.load(_source(version)), kernel)(ctypes.byref(job))
