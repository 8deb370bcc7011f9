"""Builds a version's kernels on first use, and calls them. They include none of torch's headers, so it is quick."""

import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from llmtrain.errors import first_line
from llmtrain.storage.files import cache_folder, checksum

_FLAGS = "-std=c++17 -O3 -ffp-contract=fast -fno-trapping-math -fopenmp -shared -fPIC"
# Not -march=native, since different machines may share the cache.
_INSTRUCTIONS = {"AVX2": "-mavx2 -mfma", "AVX512": "-mavx512f -mfma"}


class _Job(ctypes.Structure):
    """As in `segments.h`."""

    _fields_ = (
        ("tensors", ctypes.POINTER(ctypes.c_void_p)),
        ("starts", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("batch", "length", "width", "group", "threads")),
    )


@cache
def why_unavailable(version: int) -> str | None:
    """Build and load the kernels, or return why that fails."""
    try:
        _library(version)
    except subprocess.CalledProcessError as error:
        return f"its C++ kernels did not compile: {first_line(RuntimeError(error.stderr))}"
    except OSError as error:
        return f"its C++ kernels need a compiler and a writable cache folder: {error}"
    return None


@cache
def _library(version: int) -> ctypes.CDLL:
    source = Path(__file__).with_name(f"wkv{version}.cpp")
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    flags = f"{_FLAGS} {_INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), '')}".split()
    recipe = source.read_text(), source.with_name("segments.h").read_text(), compiler, flags
    key = checksum(repr((recipe, platform.machine(), platform.libc_ver())).encode())
    path = cache_folder() / "kernels" / f"wkv{version}-{key}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Ranks that start together each build their own file, and none sees another's until it is complete.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            built = Path(folder, path.name)
            subprocess.run([*compiler, *flags, source, "-o", built], check=True, capture_output=True, text=True)
            built.replace(path)
    return ctypes.CDLL(str(path))


def run(version: int, kernel: str, tensors: list[Tensor], starts: Tensor | None, group: int) -> None:
    """Run a kernel on fp32 tensors; those that it writes must be contiguous. A task is `group` channels wide."""
    batch, length, width = tensors[0].flatten(2).shape
    starts = torch.zeros(batch, length, dtype=torch.bool) if starts is None else starts.expand(batch, length)
    starts, tensors = starts.bool().contiguous(), [x.contiguous() for x in tensors]
    pointers = (ctypes.c_void_p * len(tensors))(*(x.data_ptr() for x in tensors))
    job = _Job(pointers, starts.data_ptr(), batch, length, width, group, torch.get_num_threads())
    getattr(_library(version), kernel)(ctypes.byref(job))
