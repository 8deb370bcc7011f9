"""A file to read documents from: on disk, or on the Hugging Face hub."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from io import BufferedReader, RawIOBase
from pathlib import Path, PurePosixPath
from typing import Any

from llmtrain.errors import InputError, first_line
from llmtrain.storage import hub
from llmtrain.storage.files import checksum, reporting_read_errors

_READ_AHEAD = 1 << 22


@dataclass(frozen=True)
class HubFile:
    """A file that is streamed from the hub and never stored. Its address names a commit, so it never changes."""

    address: str
    size: int
    content: str
    """A hash of the content, which is the same in every commit that leaves the file unchanged."""

    @property
    def name(self) -> str:
        return PurePosixPath(self.address).name

    def open(self, mode: str) -> BufferedReader:
        return BufferedReader(_HubStream(self.address), _READ_AHEAD)

    def __str__(self) -> str:
        return self.address


@cache
def _check_reachable(dataset: str) -> None:
    hub.resolve_commit(dataset, "dataset")


class _HubStream(RawIOBase):
    def __init__(self, address: str) -> None:
        from huggingface_hub import HfFileSystem

        self._address = address
        self._with_retries(lambda: _check_reachable(address.removeprefix("hf://datasets/").partition("@")[0]))
        self._file = self._with_retries(lambda: HfFileSystem().open(address, "rb"))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        return self._with_retries(lambda: self._file.readinto(buffer))

    def _with_retries(self, request: Callable[[], Any]) -> Any:
        try:
            with hub.retrying():
                return request()
        except Exception as error:  # The client lets its HTTP library's errors through.
            raise InputError(
                f"Cannot read {self._address} from the hub ({first_line(error)}). Run the same command again to "
                "resume, or set HF_ENDPOINT for a mirror."
            ) from None


InputFile = Path | HubFile


def ending(file: InputFile) -> str:
    """Return the file's extension, ignoring a compression suffix such as `.gz`."""
    return Path(uncompressed(file.name)).suffix.lower()


def uncompressed(name: str) -> str:
    return re.sub(r"\.(gz|gzip|zst|zstd)$", "", name, flags=re.IGNORECASE)


def size_of(file: InputFile) -> int:
    return file_stamp(file)[1]


def file_stamp(file: InputFile) -> tuple[str, int, int]:
    """Return the file's full name, size and modification time. While they stay the same, so does its content."""
    if isinstance(file, HubFile):
        return re.sub("@[^/]*", "", file.address, count=1), file.size, int(checksum(file.content.encode()), 16)
    with reporting_read_errors(file):
        status = file.stat()
    return str(file.absolute()), status.st_size, status.st_mtime_ns
