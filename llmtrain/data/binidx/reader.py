"""Token ids as Megatron, GPT-NeoX and RWKV-LM store them: `PREFIX.bin` and its index, `PREFIX.idx`."""

import mmap
import operator
import os
import struct
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llmtrain.errors import InputError, first_line

MAGIC, HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQQ")
_LEGACY_MAGIC, _LEGACY_HEADER = b"TNTIDX\0\0", struct.Struct("<8s6Q")
# Codes 6 and 7 are left out: they are float types, and the tools that write binidx disagree on their widths.
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_MAX_SEQUENCES_TO_CHECK = 1 << 24
_BLOCK = 1 << 22


class _Column(NamedTuple):
    dtype: str
    length: int
    offset: int


def pair_paths(prefix: str | Path) -> tuple[Path, Path]:
    """Return the `.bin` and `.idx` paths of a prefix, which may be given with either ending."""
    stem = os.fspath(prefix)
    if stem.endswith((".bin", ".idx")) and not Path(f"{stem}.idx").exists():
        stem = stem[:-4]
    return Path(f"{stem}.bin").expanduser(), Path(f"{stem}.idx").expanduser()


class Part(NamedTuple):
    """One of the text files that a binidx pair was made from."""

    file: str
    documents: int
    left_out: Sequence[int]  # The indices of the records that produced no document.


def locate_document(parts: Sequence[Part], number: int) -> tuple[str, int]:
    """Return the file that document `number` came from, and the index of its record in that file."""
    for part in parts:
        if number < part.documents:
            for left_out in part.left_out:
                number += left_out <= number
            return part.file, number
        number -= part.documents
    raise IndexError(number)


def open_binidx(prefix: str | Path) -> Sequence[np.ndarray]:
    """Open `prefix.bin` and `prefix.idx` as a sequence of read-only arrays of ids, one per document, read lazily."""
    documents = BinIdx(prefix)
    documents.check_index()
    return documents


@lru_cache(maxsize=256)
def memory_map(path: Path, version: tuple[int, ...]) -> mmap.mmap | bytes:
    """Memory-map a file. The cache is bounded, since each map holds a file descriptor and shards can be many."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""


def highest_id_in(path: Path, dtype: np.dtype, count: int, offset: int = 0) -> int:
    """Return the highest id in a file. It reads blocks rather than the memory map, so that the process stays small."""
    blocks = (
        np.fromfile(path, dtype, min(_BLOCK, count - start), offset=offset + start * dtype.itemsize)
        for start in range(0, count, _BLOCK)
    )
    return max((int(block.max()) for block in blocks), default=0)


class BinIdx(Sequence[np.ndarray]):
    """One binidx pair. Opening it runs the checks that take constant time, and `check_index` runs the rest."""

    def __init__(self, prefix: str | Path, parts: Sequence[Part] = ()) -> None:
        """For a shard of the token cache, `parts` lists the text files that it was made from."""
        self.bin_path, self.idx_path = pair_paths(prefix)
        self._parts = parts
        try:
            bin_stat, idx_stat = self.bin_path.stat(), self.idx_path.stat()
            with self.idx_path.open("rb") as index, self.bin_path.open("rb"):
                header = index.read(_LEGACY_HEADER.size)
        except OSError as error:
            raise InputError(
                f"Cannot read {error.filename}: {first_line(error)}. binidx data is a pair, PREFIX.bin and PREFIX.idx."
            ) from None
        self._version = (bin_stat.st_ino, bin_stat.st_size, bin_stat.st_mtime_ns, idx_stat.st_mtime_ns)
        self._read_header(header, idx_stat.st_size)

        starts, lengths = self._column(self._starts), self._column(self._lengths)
        if self._sequences and starts[0] != 0:
            raise self._damaged("its first sequence does not start at 0")
        self.token_count = int(starts[-1]) // self._start_unit + int(lengths[-1]) if self._sequences else 0
        needed = self.token_count * self.dtype.itemsize
        if bin_stat.st_size != needed:
            cause = "is truncated" if bin_stat.st_size < needed else "does not belong to its index"
            raise InputError(
                f"{self.bin_path} {cause}: it has {bin_stat.st_size:,} bytes, and {self.idx_path.name} describes "
                f"{needed:,}. Copy or convert the pair again."
            )
        # GPT-NeoX's merge tool drops the document index; each sequence then counts as a document.
        self._has_documents = self._documents.length > 0 and self._column(self._documents)[-1] == self._sequences

    def _read_header(self, header: bytes, size: int) -> None:
        if header.startswith(MAGIC) and len(header) >= HEADER.size:
            _, version, code, count, documents = HEADER.unpack_from(header)
            self._lengths = _Column("<i4", count, HEADER.size)
            self._starts = _Column("<i8", count, HEADER.size + 4 * count)
            self._documents = _Column("<i8", documents, HEADER.size + 12 * count)
            optional_bytes = count  # Megatron's multimodal files end with a mode for each sequence.
        elif header.startswith(_LEGACY_MAGIC) and len(header) == _LEGACY_HEADER.size:
            _, version, code, _, count, sizes, documents = _LEGACY_HEADER.unpack(header)
            self._starts = _Column("<i8", count, _LEGACY_HEADER.size + 8 * (count + 1))
            self._lengths = _Column("<i8", sizes, _LEGACY_HEADER.size + 16 * (count + 1))
            self._documents = _Column("<i8", documents, self._lengths.offset + 8 * sizes)
            optional_bytes = 0
        else:
            raise self._damaged("it does not start with a binidx header")

        if version != 1:
            raise self._damaged(f"its version is {version}, not 1")
        if code not in DTYPES:
            raise self._damaged(f"its dtype code {code} is not that of an integer type")
        expected = self._documents.offset + 8 * documents
        if size not in (expected, expected + optional_bytes) or self._lengths.length != count:
            raise self._damaged(f"it has {size:,} bytes, but its header implies {expected:,} (truncated, or fairseq's)")
        self.dtype = np.dtype(DTYPES[code])
        self._sequences: int = count
        self._start_unit = self.dtype.itemsize if header.startswith(MAGIC) else 1

    def check_index(self) -> None:
        """Check that the sequences cover the `.bin` exactly, unless the index is too large to read at every start."""
        if not 0 < self._sequences <= _MAX_SEQUENCES_TO_CHECK:
            return
        lengths, starts = self._column(self._lengths).astype(np.int64), self._column(self._starts)
        if lengths.min() < 0 or (np.diff(starts) != lengths[:-1] * self._start_unit).any():
            raise self._damaged("its sequences' starts and lengths disagree")
        documents = self._column(self._documents)
        if self._has_documents and (documents[0] != 0 or (documents[1:] < documents[:-1]).any()):
            raise self._damaged("its document index is out of order")

    @property
    def tokens(self) -> np.ndarray:
        return np.frombuffer(memory_map(self.bin_path, self._version), self.dtype)

    def read(self, start: int, end: int) -> np.ndarray:
        return self.tokens[start:end].astype(np.int64)

    def highest_id(self) -> int:
        return highest_id_in(self.bin_path, self.dtype, self.token_count)

    def origin_of(self, number: int) -> tuple[str, int]:
        """Return the user's file that a document came from, and its number in that file."""
        return locate_document(self._parts, number) if self._parts else (str(self.bin_path), number)

    def document_at(self, position: int) -> int:
        return bisect_right(range(len(self)), position, key=self.document_start) - 1

    def document_start(self, number: int) -> int:
        """Return where a document starts in `tokens`. For `len(self)`, return the end of the tokens."""
        sequence = int(self._column(self._documents)[number]) if self._has_documents else number
        if not 0 <= sequence <= self._sequences:
            raise self._damaged(f"document {number} lies outside it")
        if sequence == self._sequences:
            return self.token_count
        return int(self._column(self._starts)[sequence]) // self._start_unit

    def document_starts(self, first: int = 0, end: int | None = None) -> np.ndarray:
        end = len(self) if end is None else end
        sequences = self._column(self._documents)[first:end] if self._has_documents else np.arange(first, end)
        starts, is_inside = np.full(len(sequences), self.token_count), sequences < self._sequences
        starts[is_inside] = self._column(self._starts)[sequences[is_inside]] // self._start_unit
        return starts

    def __len__(self) -> int:
        return self._documents.length - 1 if self._has_documents else self._sequences

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        number = range(len(self))[operator.index(index)]
        start, end = self.document_start(number), self.document_start(number + 1)
        if not 0 <= start <= end <= self.token_count:
            raise self._damaged(f"document {number} lies outside {self.bin_path.name}")
        return self.tokens[start:end]

    def _column(self, column: _Column) -> np.ndarray:
        return np.frombuffer(memory_map(self.idx_path, self._version), *column)

    def _damaged(self, problem: str) -> InputError:
        return InputError(f"{self.idx_path} is not a usable binidx index: {problem}. Copy or convert the pair again.")
