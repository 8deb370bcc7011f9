"""A file's bytes as text: compression, byte order marks and line endings."""

import codecs
import gzip
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from io import BufferedReader, RawIOBase, TextIOWrapper
from typing import Any, cast

import zstandard
from charset_normalizer.utils import identify_sig_or_bom

from llmtrain.data.readers.inputs import InputFile, unreadable
from llmtrain.errors import InputError, first_line

UNDECODABLE = "\udcff"
"""Stands for bad bytes. No decoder gives a lone surrogate otherwise."""
_NAME_THE_ENCODING = "Name the file's encoding, for example data.encoding=gb18030 or data.encoding=cp1252."
WRONG_ENCODING = f"some bytes cannot be decoded. {_NAME_THE_ENCODING}"
codecs.register_error("llmtrain.mark", lambda error: (UNDECODABLE, cast(UnicodeDecodeError, error).end))

_BLOCK = 1 << 18
_ZSTD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # A frame, or the skippable one that pzstd starts with.
_ZSTD_INPUT = 1 << 10  # zstd can expand 32,768 times, and its decompressor has no limit on the output.


def read_text(
    path: InputFile, encoding: str | None, advance: Callable[[int], object], *, marks_bad_bytes: bool = False
) -> Iterator[str]:
    """The text of `path` in pieces, with every line ending as `\\n`. `advance` is told of the file's bytes read."""
    with open_decompressed(path, advance) as stream:
        encoding = identify_sig_or_bom(stream.peek(4))[0] or encoding or "utf-8"
        text, line = TextIOWrapper(stream, encoding, errors="llmtrain.mark"), 1
        try:
            piece = text.read(_BLOCK).removeprefix("\ufeff")
            if "\0" in piece[:4]:
                likely = "utf-16-be" if piece.index("\0") % 2 == 0 else "utf-16-le"
                raise InputError(
                    f"{path}, line 1: this is not {encoding} text. If it is UTF-16, set data.encoding={likely}."
                )
            while piece:
                if not marks_bad_bytes and UNDECODABLE in piece:
                    line += piece.count("\n", 0, piece.index(UNDECODABLE))
                    raise UnicodeError
                line += piece.count("\n")
                yield piece
                piece = text.read(_BLOCK)
        except UnicodeError:
            raise InputError(f"{path}, line {line}: the bytes are not {encoding}. {_NAME_THE_ENCODING}") from None


@contextmanager
def open_decompressed(path: InputFile, advance: Callable[[int], object] = int) -> Iterator[BufferedReader]:
    with closing(_read_blocks(path, advance)) as blocks:
        yield BufferedReader(_Joined(blocks))


class _Joined(RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _read_blocks(path: InputFile, advance: Callable[[int], object]) -> Generator[bytes, None, None]:
    try:
        with path.open("rb") as file:
            done = 0
            for block in _decompressed(file):
                advance(file.tell() - done)
                done = file.tell()
                if block:
                    yield block
    except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
        raise InputError(f"{path} is truncated or damaged: {first_line(error)}. Copy it again.") from None
    except OSError as error:
        raise unreadable(path, error) from None


def _decompressed(file: BufferedReader) -> Iterator[bytes]:
    """The first bytes decide, not the name."""
    start = file.peek(4)[:4]
    if start in _ZSTD_MAGICS:
        return _zstd_blocks(file)
    stream = gzip.GzipFile(fileobj=file) if start.startswith(b"\x1f\x8b") else file
    return iter(lambda: stream.read(_BLOCK), b"")


def _zstd_blocks(file: BufferedReader) -> Iterator[bytes]:
    """zstandard's own stream reader takes a file that ends in mid-frame for a whole one."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    pending = block = b""
    while pending := pending or file.read(_ZSTD_INPUT):
        frame = decompressor.decompressobj()
        while True:
            if len(block := block + frame.decompress(pending)) >= _BLOCK:
                yield block
                block = b""
            if frame.eof:
                break
            if not (pending := file.read(_ZSTD_INPUT)):
                raise EOFError("it ends in the middle of a frame")
        pending = frame.unused_data
    yield block
