"""Builds a file of C++ kernels on first use. They include none of torch's headers, so that is quick."""

import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from llmtrain.errors import first_line
from llmtrain.storage.files import cache_folder, checksum, write_synced

_SHARED_HEADERS = Path(__file__).parent
_FLAGS = "-std=c++17 -O3 -ffp-contract=fast -fno-trapping-math -fopenmp -shared -fPIC"
# Not -march=native, since different machines may share the cache.
_INSTRUCTIONS = {"AVX2": "-mavx2 -mfma", "AVX512": "-mavx512f -mfma"}


@cache
def why_unavailable(source: Path) -> str | None:
    """Build and load the kernels, or return why that fails."""
    try:
        load(source)
    except subprocess.CalledProcessError as error:
        return f"the C++ kernels did not compile: {first_line(RuntimeError(error.stderr))}"
    except (OSError, RuntimeError, ValueError) as error:  # The last two: no home folder, and unclosed quotes in CXX.
        return f"the C++ kernels need a compiler and a writable cache folder: {error}"
    return None


@cache
def load(source: Path) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    flags = f"{_FLAGS} {_INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), '')}".split()
    headers = sorted({*source.parent.glob("*.h"), *_SHARED_HEADERS.glob("*.h")})
    texts = [file.read_text() for file in (source, *headers)]
    key = checksum(repr((texts, compiler, flags, platform.machine(), platform.libc_ver())).encode())
    path = cache_folder() / "kernels" / f"{source.stem}-{key}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Ranks that start together each build their own file, and none sees another's until it is complete.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            built = Path(folder, path.name)
            command = [*compiler, *flags, f"-I{_SHARED_HEADERS}", str(source), "-o", str(built)]
            subprocess.run(command, check=True, capture_output=True, text=True)
            write_synced(built, built.read_bytes())  # A power failure must not leave an empty library in the cache.
            built.replace(path)
    return ctypes.CDLL(str(path))
