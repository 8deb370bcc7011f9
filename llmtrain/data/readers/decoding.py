"""Reads a file as text, handling compression, byte order marks and line endings."""

import codecs
import gzip
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedReader, TextIOWrapper
from typing import cast

from backports import zstd
from charset_normalizer.utils import identify_sig_or_bom

from llmtrain.data.readers.inputs import InputFile
from llmtrain.errors import InputError, first_line

UNDECODABLE = "\udcff"
"""Replaces bytes that cannot be decoded. No decoder produces a lone surrogate otherwise."""
_ENCODING_HINT = "Name the file's encoding, for example data.encoding=gb18030 or data.encoding=cp1252."
WRONG_ENCODING = f"some bytes cannot be decoded. {_ENCODING_HINT}"
codecs.register_error("llmtrain.mark", lambda error: (UNDECODABLE, cast(UnicodeDecodeError, error).end))

_BLOCK = 1 << 18
_ZSTD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # A frame, or the skippable one that pzstd starts with.
_ZSTD_OPTIONS = {zstd.DecompressionParameter.window_log_max.value: 31}  # Accept what `zstd --long=31` writes.


def read_text(
    path: InputFile, encoding: str | None, advance: Callable[[int], object], *, marks_bad_bytes: bool = False
) -> Iterator[str]:
    """Yield the text in pieces, with every line ending as `\\n`. `advance` is called with each number of bytes read."""
    with open_decompressed(path) as (stream, position):
        encoding = identify_sig_or_bom(stream.peek(4))[0] or encoding or "utf-8"
        text, line, done = TextIOWrapper(stream, encoding, errors="llmtrain.mark"), 1, 0
        try:
            piece = text.read(_BLOCK).removeprefix("\ufeff")
            if "\0" in piece[:4]:
                likely = "utf-16-be" if piece.index("\0") % 2 == 0 else "utf-16-le"
                raise InputError(
                    f"{path}, line 1: this is not {encoding} text. If it is UTF-16, set data.encoding={likely}."
                )
            while piece:
                advance(position() - done)
                done = position()
                if not marks_bad_bytes and UNDECODABLE in piece:
                    line += piece.count("\n", 0, piece.index(UNDECODABLE))
                    raise UnicodeError
                line += piece.count("\n")
                yield piece
                piece = text.read(_BLOCK)
        except UnicodeError:
            raise InputError(f"{path}, line {line}: the bytes are not {encoding}. {_ENCODING_HINT}") from None


@contextmanager
def open_decompressed(path: InputFile) -> Iterator[tuple[BufferedReader, Callable[[], int]]]:
    """Yield the content, decompressed according to its first bytes, and a function for the position in the file."""
    try:
        with path.open("rb") as file:
            stream, magic = file, file.peek(4)[:4]
            if magic in _ZSTD_MAGICS:
                stream = BufferedReader(zstd.ZstdFile(file, options=_ZSTD_OPTIONS), _BLOCK)
            elif magic.startswith(b"\x1f\x8b"):
                stream = BufferedReader(gzip.GzipFile(fileobj=file), _BLOCK)
            with stream:
                yield stream, file.tell
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        raise InputError(f"{path} is truncated or damaged: {first_line(error)}. Copy it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.") from None
