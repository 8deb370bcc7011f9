"""Reads and writes safetensors and torch files one tensor at a time, so that no model has to fit in memory."""

import io
import json
import math
import os
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from llmtrain.errors import InputError, first_line
from llmtrain.storage.files import new_checksum, reporting_read_errors

# Each dtype's name in safetensors, and its storage class in torch's pickles.
_DTYPES = {
    torch.float64: ("F64", torch.DoubleStorage),
    torch.float32: ("F32", torch.FloatStorage),
    torch.float16: ("F16", torch.HalfStorage),
    torch.bfloat16: ("BF16", torch.BFloat16Storage),
    torch.int64: ("I64", torch.LongStorage),
    torch.int32: ("I32", torch.IntStorage),
    torch.uint8: ("U8", torch.ByteStorage),
    torch.bool: ("BOOL", torch.BoolStorage),
}
_ALIGNMENT = 64
_ENTRY_HEADER = 30  # Bytes of a zip entry before its name; the last four give the lengths of name and padding.


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @staticmethod
    def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> "LazyTensor":
        return LazyTensor(shape, dtype, lambda: torch.zeros(shape, dtype=dtype))


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


class _StorageId(tuple):
    """The persistent id by which torch's pickles refer to the zip entry with a tensor's bytes."""


@dataclass(frozen=True)
class _TensorRef:
    """A placeholder for a tensor that is already written. It pickles exactly as `torch.save` pickles a tensor."""

    storage: _StorageId
    shape: torch.Size

    def __reduce__(self) -> tuple:
        strides = torch.empty(self.shape, device="meta").stride()
        return torch._utils._rebuild_tensor_v2, (self.storage, 0, tuple(self.shape), strides, False, OrderedDict())


class _Pickler(pickle.Pickler):
    def persistent_id(self, obj: Any) -> tuple | None:
        return tuple(obj) if isinstance(obj, _StorageId) else None


class _ChecksummedFile(io.RawIOBase):
    """A file that keeps the checksum of what is written. It cannot seek, so zipfile never goes back to patch it."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("wb")
        self.digest = new_checksum()
        self.size = 0

    def write(self, content: Any) -> int:
        self.digest.update(content)
        count = self.file.write(content)
        self.size += count
        return count

    def tell(self) -> int:
        return self.size

    def sync(self) -> tuple[int, str]:
        self.file.flush()
        os.fsync(self.file.fileno())
        return self.size, self.digest.hexdigest()


class TorchFileWriter:
    """Writes what `torch.load(weights_only=True)` reads. `torch.save` would need every tensor in memory at once."""

    def __init__(self, path: Path) -> None:
        self._out = _ChecksummedFile(path)
        self._archive = zipfile.ZipFile(self._out, "w")
        self._tensors = 0

    def add(self, tensor: torch.Tensor) -> object:
        """Write a tensor, and return a placeholder to put in the content that is passed to `finish`."""
        key = str(self._tensors)
        self._tensors += 1
        self._write(f"data/{key}", _bytes_of(tensor))
        return _TensorRef(_StorageId(("storage", _DTYPES[tensor.dtype][1], key, "cpu", tensor.numel())), tensor.shape)

    def finish(self, content: dict[str, Any]) -> tuple[int, str]:
        """Complete and sync the file; return its size and checksum."""
        pickled = io.BytesIO()
        _Pickler(pickled, protocol=2).dump(content)
        self._write("data.pkl", pickled.getvalue())
        self._write("byteorder", sys.byteorder.encode())
        self._write("version", b"3\n")
        self._archive.close()
        return self._out.sync()

    def __enter__(self) -> "TorchFileWriter":
        return self

    def __exit__(self, *error: object) -> None:
        self._archive.fp = None  # After a failure, zipfile must not try to complete the archive.
        self._out.file.close()

    def _write(self, name: str, content: bytes | memoryview) -> None:
        entry = zipfile.ZipInfo(f"archive/{name}")
        entry.file_size = len(content)
        is_zip64 = entry.file_size * 1.05 > zipfile.ZIP64_LIMIT
        # Pad the entry's header as torch does, so that a memory-mapped load finds aligned data.
        padding = -(self._out.size + _ENTRY_HEADER + len(entry.filename) + 4 + 20 * is_zip64) % _ALIGNMENT
        entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
        with self._archive.open(entry, "w") as file:
            file.write(content)


def write_safetensors(path: Path, tensors: dict[str, LazyTensor]) -> tuple[int, str]:
    """Return the file's size and checksum. The library's own writer would need all the tensors in memory."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # Widest first keeps each aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor, start = tensors[name], end
        end += tensor.nbytes
        header[name] = {"dtype": _DTYPES[tensor.dtype][0], "shape": tensor.shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    out = _ChecksummedFile(path)
    with out.file:
        out.write(struct.pack("<Q", len(encoded)) + encoded)
        for name in names:
            out.write(_bytes_of(tensors[name].read()))
        return out.sync()


def open_tensors(path: Path) -> dict[str, Any]:
    """Open a `.safetensors` or torch file, with each tensor as a `LazyTensor`. No code in the file runs."""
    try:
        if path.suffix == ".safetensors":
            return _open_safetensors(path)
        content = torch.load(path, "meta" if _has_torch_layout(path) else "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path} holds more than tensors, or is damaged. Save it again as safetensors.") from None
    except Exception as error:  # torch's loader fails on a damaged file with whatever type it runs into.
        raise InputError(f"Cannot read the weights in {path}: {first_line(error)}. Is the file complete?") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, not a dictionary of tensors.")
    return _wrap_lazily(content, path)


def _has_torch_layout(path: Path) -> bool:
    """Whether torch's data offsets are valid. They are not in a file from before torch 1.6, or one zipped again."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for entry in archive.infolist():
            file.seek(entry.header_offset + _ENTRY_HEADER - 4)
            start = entry.header_offset + _ENTRY_HEADER + sum(struct.unpack("<HH", file.read(4)))
            if entry.compress_type != zipfile.ZIP_STORED or start % _ALIGNMENT:
                return False
    return True


def _wrap_lazily(content: Any, path: Path) -> Any:
    if isinstance(content, dict):
        return {key: _wrap_lazily(value, path) for key, value in content.items()}
    if isinstance(content, torch.Tensor):
        read = partial(_read_torch_tensor, path, content) if content.is_meta else content.clone
        return LazyTensor(tuple(content.shape), content.dtype, read)
    return content


def _open_safetensors(path: Path) -> dict[str, LazyTensor]:
    dtypes = {code: dtype for dtype, (code, _) in _DTYPES.items()}
    tensors = {}
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            stored = file.get_slice(name)
            if (code := stored.get_dtype()) not in dtypes:
                raise ValueError(f"{name} is quantised, as {code}")
            tensors[name] = LazyTensor(tuple(stored.get_shape()), dtypes[code], partial(read_safetensor, path, name))
    return tensors


def read_safetensor(path: Path, name: str) -> torch.Tensor:
    # Reopen the file for each tensor, or the memory map's resident pages would add up to the whole file.
    with reporting_read_errors(path), safe_open(path, "pt") as file:
        return file.get_tensor(name)


def _read_torch_tensor(path: Path, meta: torch.Tensor) -> torch.Tensor:
    span = sum((size - 1) * stride for size, stride in zip(meta.shape, meta.stride(), strict=True)) + 1
    flat = torch.empty(span if meta.numel() else 0, dtype=meta.dtype)
    start = meta.untyped_storage()._checkpoint_offset
    assert start is not None
    with reporting_read_errors(path), path.open("rb") as file:
        file.seek(start + int(meta.storage_offset()) * meta.element_size())
        if file.readinto(flat.view(torch.uint8).numpy().data) != flat.nbytes:
            raise InputError(f"{path} is truncated. Copy the file again.")
    return flat.as_strided(meta.shape, meta.stride())
