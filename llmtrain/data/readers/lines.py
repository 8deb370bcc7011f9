"""Splits text into runs of whole lines, and enforces the limit on the size of a record."""

from collections.abc import Iterable, Iterator

from llmtrain.errors import InputError

MAX_RECORD_BYTES = 1 << 27
"""The limit in bytes of UTF-8. A record of this size is tokenised within 3 GB of memory."""
BLANK = " \t\n\ufeff\x1a"  # Concatenated files bring their byte order marks along, and DOS its end-of-file mark.
# An interrupted conversion counts chunks, so a change to how they are cut needs a new `converter.VERSION`.
CHUNK_BYTES = 1 << 18


def to_utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def from_utf8(content: bytes) -> str:
    return content.decode(errors="surrogatepass")


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(to_utf8(text))


def check_size(size: int, name: str, number: int, unit: str = "line") -> None:
    if size > MAX_RECORD_BYTES:
        raise InputError(
            f"{name}, {unit} {number}: a record or document is larger than the limit of {MAX_RECORD_BYTES:,} bytes. "
            "Split it; for plain text, set data.text_split=paragraphs or data.text_split=lines."
        )


def line_runs(name: str, pieces: Iterable[str]) -> Iterator[tuple[int, bytes]]:
    """Yield (first line's number, run), where a run is a block of whole lines. The `\\n` between runs is left out.

    The runs are UTF-8 bytes, since a single emoji makes a `str` take four bytes for every character.
    """
    held: list[bytes] = []
    size, first, line, line_size = 0, 1, 1, 0

    def taken() -> bytes:
        run = b"".join(held)
        held.clear()
        return run

    for piece in map(to_utf8, pieces):
        lines, newline, rest = piece.rpartition(b"\n")
        check_size(line_size + (piece.index(newline) if newline else len(piece)), name, line)
        size, line = size + len(piece), line + piece.count(b"\n")
        line_size = len(rest) if newline else line_size + len(rest)
        if newline and size >= CHUNK_BYTES:
            held.append(lines)
            yield first, taken()
            piece, size, first = rest, len(rest), line
        held.append(piece)
    yield first, taken()
