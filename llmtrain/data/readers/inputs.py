"""A file to read documents from: on disk, or on the Hugging Face hub."""

import re
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path, PurePosixPath

from llmtrain.errors import InputError, first_line

_READ_AHEAD = 1 << 22


@dataclass(frozen=True)
class HubFile:
    """It is streamed, never stored. Its address names a commit, so it never changes."""

    address: str
    size: int
    refusal: str | None = None
    """Why it cannot be read, if the hub is known not to answer."""

    @property
    def name(self) -> str:
        return PurePosixPath(self.address).name

    def open(self, mode: str) -> BufferedReader:
        from huggingface_hub import HfFileSystem

        if self.refusal:
            raise InputError(self.refusal)
        return BufferedReader(HfFileSystem().open(self.address, mode), _READ_AHEAD)

    def __str__(self) -> str:
        return self.address


InputFile = Path | HubFile


def ending(file: InputFile) -> str:
    """The file's ending, under any compression."""
    return Path(re.sub(r"\.(gz|zst|zstd)$", "", file.name.lower())).suffix


def size_of(file: InputFile) -> int:
    return stamp_of(file)[1]


def stamp_of(file: InputFile) -> tuple[str, int, int]:
    """Its full name, size and time: while these stay the same, so does its content."""
    if isinstance(file, HubFile):
        return file.address, file.size, 0
    try:
        status = file.stat()
    except OSError as error:
        raise unreadable(file, error) from None
    return str(file.absolute()), status.st_size, status.st_mtime_ns


def unreadable(file: InputFile, error: Exception) -> InputError:
    return InputError(f"Cannot read {file}: {first_line(error)}.")
