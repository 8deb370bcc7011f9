"""The documents in a jsonl, JSON or plain text file."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from llmtrain.console import counted, warn
from llmtrain.data.conversations import is_conversation
from llmtrain.data.decoding import read_text
from llmtrain.errors import InputError

JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
TEXT_ENDINGS = (".txt", ".text", ".md")
_SNIFFED = 4096  # Characters that tell JSON from plain text.
_TEXT_FIELDS = ("text", "content")
_BLANK = " \t\n\ufeff\x1a"  # Concatenated files bring their byte order marks along, and DOS its end-of-file mark.
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_SURROGATE = re.compile("[\ud800-\udfff]")
# Numbers are never used, and Python refuses to parse a very long one. Raw tabs in strings are common and unambiguous.
_DECODER = json.JSONDecoder(parse_int=lambda _: 0, strict=False)


def ending(path: Path) -> str:
    """The file's ending, under any compression."""
    return Path(re.sub(r"\.(gz|zst|zstd)$", "", path.name.lower())).suffix


class Surrogates:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""

    def __init__(self, path: Path | str) -> None:
        self._path = path
        self._lines: set[int] = set()

    def mended(self, text: str, line: int) -> str:
        if text.isascii() or not _SURROGATE.search(text):
            return text
        self._lines.add(line)
        return _SURROGATE.sub("\ufffd", text)

    def report(self) -> None:
        if self._lines:
            records = counted(len(self._lines), "record")
            warn(f"{self._path}: lone surrogates became U+FFFD in {records}, first on line {min(self._lines)}.")


def read_documents(
    path: Path, text_field: str | None = None, encoding: str | None = None, advance: Callable[[int], object] = int
) -> Iterator[str]:
    """One text for each JSON record, or the whole of a plain text file."""
    start, pieces = _opened(path, encoding, advance)
    if start and not _is_json(path, start):
        yield "".join(pieces)
        return
    surrogates = Surrogates(path)
    for line, record in _records(path, start, pieces):
        yield surrogates.mended(_text_of(record, text_field, f"{path}, line {line}"), line)
    surrogates.report()


def read_records(path: Path, encoding: str | None, advance: Callable[[int], object]) -> Iterator[tuple[int, Any]]:
    """Each record of a jsonl file or a JSON array, with its line."""
    return _records(path, *_opened(path, encoding, advance))


def first_record(path: Path, encoding: str | None) -> Any:
    """None for plain text."""
    start, pieces = _opened(path, encoding, int)
    return next(_records(path, start, pieces), (0, None))[1] if _is_json(path, start) else None


def _opened(path: Path, encoding: str | None, advance: Callable[[int], object]) -> tuple[str, Iterator[str]]:
    """The start of the text from its first character that is not blank, and the whole text in pieces."""
    pieces, start = read_text(path, encoding, advance), ""
    for piece in pieces:
        start += piece
        if len(start) > _SNIFFED and _NOT_BLANK.search(piece):
            break
    return start.lstrip(_BLANK), chain([start], pieces)


def _is_json(path: Path, start: str) -> bool:
    return ending(path) in JSON_ENDINGS or (
        ending(path) not in TEXT_ENDINGS and bool(re.match(r'(\[\s*)?\{\s*"', start))
    )


def _records(path: Path, start: str, pieces: Iterator[str]) -> Iterator[tuple[int, Any]]:
    return _array_records(path, pieces) if start.startswith("[") else _line_records(path, pieces)


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    """Split on `\\n` alone: U+2028 and its kin may stand inside a JSON string."""
    unfinished: list[str] = []
    for piece in pieces:
        *whole, rest = piece.split("\n")
        if whole:
            yield "".join([*unfinished, whole[0]])
            yield from whole[1:]
            unfinished = []
        unfinished.append(rest)
    yield "".join(unfinished)


def _line_records(path: Path, pieces: Iterable[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_lines(pieces), start=1):
        if line and not line.isspace() and (line := line.strip(_BLANK)):
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                raise _broken(path, number, error) from None


def _array_records(path: Path, pieces: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """The items of one JSON array, without holding the whole file."""
    text, position, line, expected = "", 0, 1, "["

    def read_more() -> bool:
        nonlocal text, position
        # Doubling keeps the work linear when one record spans many pieces.
        parts, missing = [text[position:]], max(len(text) - position, 1)
        while missing > 0 and (piece := next(pieces, None)) is not None:
            parts.append(piece)
            missing -= len(piece)
        text, position = "".join(parts), 0
        return any(parts[1:])

    while True:
        found = _NOT_BLANK.search(text, position)
        if found is None:
            if read_more():
                continue
            if expected == "the end":
                return
            raise InputError(f"{path}, line {line}: the JSON array is not closed. The file may be truncated.")
        line += text.count("\n", position, found.start())
        position, mark = found.start(), found.group()
        if mark == "]" and expected in (",", "a record"):
            position, expected = position + 1, "the end"
        elif mark == expected:
            position, expected = position + 1, "a record"
        elif expected != "a record":
            raise InputError(f"{path}, line {line}: expected {expected} but found {mark}. Records are JSON objects.")
        else:
            try:
                record, end = _DECODER.raw_decode(text, position)
            except json.JSONDecodeError as error:
                bad_line = line + text.count("\n", position, error.pos)
                may_be_cut = error.msg.startswith("Unterminated") or error.pos >= len(text) - 16
                if may_be_cut and read_more():
                    continue
                raise _broken(path, bad_line, error) from None
            except RecursionError as error:
                raise _broken(path, line, error) from None
            yield line, record
            line += text.count("\n", position, end)
            position, expected = end, ","


def _broken(path: Path, line: int, error: Exception) -> InputError:
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "nested too deeply"
    return InputError(
        f"{path}, line {line}: not valid JSON ({reason}). Mend or remove that line; "
        "a file holds one JSON object a line, or one array of objects."
    )


def _text_of(record: Any, field: str | None, where: str) -> str:
    if not isinstance(record, dict):
        raise InputError(f'{where}: a record is a JSON object such as {{"text": "..."}}. Mend or remove that line.')
    if field is not None and field in record:
        found = [field]
    else:
        wanted = [field.strip().lower()] if field else _TEXT_FIELDS
        found = [key for key in record if key.strip().lower() in wanted]
    if len(found) > 1:
        raise InputError(f"{where}: the text could be {' or '.join(found)}. Choose with data.text_field=NAME.")
    if not found and is_conversation(record):
        raise InputError(f"{where}: this is a fine-tuning example. Use data=sft, or choose with data.text_field=NAME.")
    if not found:
        raise InputError(
            f"{where}: there is no field {field or 'text'}, only: {', '.join(list(record)[:10]) or 'none'}. "
            "Name the right one with data.text_field=NAME, or remove that line."
        )
    text = record[found[0]]
    if not isinstance(text, str):
        kind = {type(None): "null", list: "a list", dict: "an object", bool: "a boolean"}.get(type(text), "a number")
        raise InputError(f"{where}: the field {found[0]} is {kind}, not a string. Mend or remove that line.")
    return text
