"""A file's bytes as text: compression, byte order marks and line endings."""

import codecs
import gzip
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from io import BufferedReader, RawIOBase
from typing import Any, cast

import zstandard

from llmtrain.console import warn
from llmtrain.data.readers.inputs import InputFile, unreadable
from llmtrain.errors import InputError, first_line

UNDECODABLE = "\udcff"
"""Stands for bad bytes. No decoder gives a lone surrogate otherwise."""
_NAME_THE_ENCODING = "Name the file's encoding, for example data.encoding=gb18030 or data.encoding=cp1252."
WRONG_ENCODING = f"some bytes cannot be decoded. {_NAME_THE_ENCODING}"
codecs.register_error("llmtrain.mark", lambda error: (UNDECODABLE, cast(UnicodeDecodeError, error).end))

_BLOCK = 1 << 18
_SURELY_UTF8 = 4  # Fewer characters of another encoding can pass for it by chance.
_ZSTD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # A frame, or the skippable one that pzstd starts with.
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(
    path: InputFile, encoding: str | None, advance: Callable[[int], object], *, marks_bad_bytes: bool = False
) -> Iterator[str]:
    """The text of `path` in pieces, with every line ending as `\\n`. `advance` is told of the file's bytes read."""
    blocks = _read_blocks(path, advance)
    block = next(blocks, b"")
    mark, encoding = next(((m, name) for m, name in _MARKS if block.startswith(m)), (b"", encoding or "utf-8"))
    errors = "llmtrain.mark" if marks_bad_bytes else "strict"
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    # An encoding is named for a whole folder, whose other files may well be UTF-8.
    may_be_utf8 = not codecs.lookup(encoding).name.startswith("utf")
    line, held_back, is_last = 1, "", not block
    block = block.removeprefix(mark)
    while True:
        if may_be_utf8 and not block.isascii():
            may_be_utf8 = False
            if (evidence := _utf8_characters(block)) >= _SURELY_UTF8:
                warn(f"{path} is UTF-8, and is read as that rather than as {encoding}.")
                encoding, decoder = "utf-8", codecs.getincrementaldecoder("utf-8")(errors)
            elif evidence:
                warn(f"{path} is read as {encoding}, but could be UTF-8. If it is that, leave data.encoding out.")
        try:
            text = held_back + decoder.decode(block, final=is_last)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(encoding, errors="replace").count("\n")
            raise InputError(f"{path}, line {line}: the bytes are not {encoding}. {_NAME_THE_ENCODING}") from None
        if line == 1 and "\0" in text[:4]:
            likely = "utf-16-be" if text.index("\0") % 2 == 0 else "utf-16-le"
            raise InputError(
                f"{path}, line 1: this is not {encoding} text. If it is UTF-16, set data.encoding={likely}."
            )
        # The `\n` of a `\r\n` may come with the next block.
        held_back = "\r" if text.endswith("\r") and not is_last else ""
        if "\r" in text:
            text = text.removesuffix(held_back).replace("\r\n", "\n").replace("\r", "\n")
        line += text.count("\n")
        yield text
        if is_last:
            return
        block = next(blocks, b"")
        is_last = not block


def _utf8_characters(block: bytes) -> int:
    """How many beyond ASCII it has if it passes for UTF-8, and else 0."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(block)
    except UnicodeError:
        return 0
    return len(text) - len(text.encode("ascii", errors="ignore"))


@contextmanager
def open_decompressed(path: InputFile) -> Iterator[BufferedReader]:
    with closing(_read_blocks(path, int)) as blocks:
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
    pending = b""
    while pending := pending or file.read(1 << 16):
        frame = decompressor.decompressobj()
        while True:
            yield frame.decompress(pending)
            if frame.eof:
                break
            if not (pending := file.read(1 << 16)):
                raise EOFError("it ends in the middle of a frame")
        pending = frame.unused_data
