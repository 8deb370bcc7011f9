"""Token ids with no index: a NumPy `.npy` array, or a flat `.bin` file as nanoGPT and llm.c write it."""

import struct
from contextlib import suppress
from pathlib import Path

import numpy as np

from llmtrain.data.binidx.reader import highest_id_in, memory_map
from llmtrain.errors import InputError, first_line
from llmtrain.storage.files import reporting_read_errors

_LLM_C_HEADER, _LLM_C_BYTES = struct.Struct("<3i"), 1024
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}


class TokenArray:
    """A memory-mapped array of ids. Each row of a 2-D array is a document, and a flat file is a single document."""

    def __init__(self, path: Path, dtype: str | None) -> None:
        """`dtype` is used only for a file with no header."""
        self.bin_path, self._is_by_column = path, False
        with reporting_read_errors(path):
            status = path.stat()
            with path.open("rb") as file:
                start = file.read(_LLM_C_HEADER.size)
            if start.startswith(np.lib.format.MAGIC_PREFIX):
                self._open_npy()
            else:
                self._open_flat(start, status.st_size, dtype)
        self._version = (status.st_ino, status.st_size, status.st_mtime_ns)
        self.token_count = self._rows * self._width

    def _open_npy(self) -> None:
        advice = "Save integer token ids with numpy.save, as a 1-D array or as a 2-D one with a sequence in each row."
        try:
            array = np.lib.format.open_memmap(self.bin_path, mode="r")  # It refuses pickled objects.
        except Exception as error:  # A damaged header raises whatever its parser does.
            raise InputError(f"{self.bin_path} cannot be read ({first_line(error)}). {advice}") from None
        if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
            raise InputError(f"{self.bin_path} holds a {array.ndim}-D array of {array.dtype}. {advice}")
        self.dtype, self._offset, self._is_by_column = array.dtype, array.offset, not array.flags.c_contiguous
        self._rows, self._width = array.shape if array.ndim == 2 and array.shape[1] > 1 else (1, array.size)

    def _open_flat(self, start: bytes, size: int, dtype: str | None) -> None:
        magic, _, count = _LLM_C_HEADER.unpack(start.ljust(_LLM_C_HEADER.size, b"\0"))
        self._offset = _LLM_C_BYTES if magic in _LLM_C_DTYPES else 0
        if not (dtype := _LLM_C_DTYPES.get(magic, dtype)):
            raise InputError(
                f"{self.bin_path} has no header, and no {self.bin_path.stem}.idx beside it. If it is a flat file of "
                "token ids, name their type, as in data.dtype=uint16. If it is binidx, copy its .idx too."
            )
        self.dtype = _integer_type(dtype)
        self._rows, (self._width, rest) = 1, divmod(size - self._offset, self.dtype.itemsize)
        if rest or (self._offset and count != self._width):
            raise InputError(f"{self.bin_path} is truncated, or its ids are not of data.dtype={dtype}. Check both.")
        ids = np.fromfile(self.bin_path, self.dtype, 4096, offset=self._offset)
        if len(ids) >= 64 and ids.any() and not ids[1::2].any():
            raise InputError(f"Every second id of {self.bin_path} is 0 with data.dtype={dtype}. Name a wider type.")

    def __len__(self) -> int:
        return self._rows

    def read(self, start: int, end: int) -> np.ndarray:
        ids = np.frombuffer(memory_map(self.bin_path, self._version), self.dtype, self.token_count, self._offset)
        if self._is_by_column:
            return ids.reshape(self._width, self._rows).T.flat[start:end].astype(np.int64)
        return ids[start:end].astype(np.int64)

    def highest_id(self) -> int:
        return highest_id_in(self.bin_path, self.dtype, self.token_count, self._offset)

    def check_index(self) -> None:
        """Do nothing, since an array has no index."""

    def origin_of(self, number: int) -> tuple[str, int]:
        return str(self.bin_path), number

    def document_at(self, position: int) -> int:
        return position // self._width

    def document_start(self, number: int) -> int:
        return number * self._width

    def document_starts(self) -> np.ndarray:
        return np.arange(self._rows) * self._width


def _integer_type(name: str) -> np.dtype:
    with suppress(TypeError, ValueError, SyntaxError):
        if (dtype := np.dtype(name)).kind in "iu":
            return dtype
    raise InputError(f"data.dtype={name} is not an integer type. Try uint16, uint32 or int32.")
