"""Writes binidx in constant memory, under temporary names until the pair is complete."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from llmtrain.data.binidx.reader import DTYPES, HEADER, MAGIC
from llmtrain.storage.files import sync_folder, temporary_name

_CODES = {np.dtype(name): code for code, name in DTYPES.items()}
_LENGTH = np.dtype("<i4")
_BLOCK = 1 << 20


def storage_type(vocab_size: int) -> np.dtype:
    """Return the narrowest integer type that every other binidx reader knows."""
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<i4")


def with_ending(prefix: Path, ending: str) -> Path:
    return prefix.with_name(prefix.name + ending)


def open_to_append(path: Path, size: int) -> BinaryIO:
    """Open a file for appending after its first `size` bytes, and discard the rest."""
    file = path.open("ab")
    file.truncate(size)
    file.seek(size)
    return file


class BinIdxWriter:
    """Writes each document as one sequence."""

    def __init__(self, prefix: Path, vocab_size: int, tokens: int = 0, documents: int = 0) -> None:
        """Resume after that many tokens and documents of an earlier writer, if its temporary files hold them."""
        self._bin_path, self._idx_path = with_ending(prefix, ".bin"), with_ending(prefix, ".idx")
        self._dtype = storage_type(vocab_size)
        self._temporary = temporary_name(self._bin_path), temporary_name(with_ending(prefix, ".lengths"))
        sizes = tokens * self._dtype.itemsize, documents * _LENGTH.itemsize
        files = list(zip(self._temporary, sizes, strict=True))
        self.is_resumed = all(path.exists() and path.stat().st_size >= size for path, size in files)
        self._ids, self._lengths = (open_to_append(path, size if self.is_resumed else 0) for path, size in files)

    def append(self, ids: np.ndarray, lengths: Sequence[int]) -> None:
        self._ids.write(ids.astype(self._dtype, copy=False).data)
        self._lengths.write(np.array(lengths, _LENGTH).data)

    def sync(self) -> None:
        for file in (self._ids, self._lengths):
            file.flush()
            os.fsync(file.fileno())

    def finish(self) -> None:
        """Publish the pair. The old index is removed first and the new one renamed last, so the files always match."""
        self.sync()
        count = self._temporary[1].stat().st_size // _LENGTH.itemsize
        with temporary_name(self._idx_path).open("wb") as index:
            index.write(HEADER.pack(MAGIC, 1, _CODES[self._dtype], count, count + 1))
            with self._temporary[1].open("rb") as stored:
                shutil.copyfileobj(stored, index)
            position = 0
            for first in range(0, count, _BLOCK):
                lengths = np.fromfile(self._temporary[1], _LENGTH, _BLOCK, offset=first * _LENGTH.itemsize)
                ends = position + lengths.cumsum(dtype="<i8") * self._dtype.itemsize
                index.write(np.append(position, ends[:-1]).data)
                position = int(ends[-1])
            for first in range(0, count + 1, _BLOCK):
                index.write(np.arange(first, min(first + _BLOCK, count + 1), dtype="<i8").data)
            index.flush()
            os.fsync(index.fileno())
        self._idx_path.unlink(missing_ok=True)
        for path in (self._bin_path, self._idx_path):
            temporary_name(path).replace(path)
        self._temporary[1].unlink()
        sync_folder(self._bin_path.parent)

    def discard(self) -> None:
        for path in (*self._temporary, temporary_name(self._idx_path)):
            path.unlink(missing_ok=True)

    def close(self) -> None:
        with self._ids, self._lengths:
            pass
