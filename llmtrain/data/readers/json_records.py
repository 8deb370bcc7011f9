"""The records in JSON text: one a line, or the items of one array."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from llmtrain.data.readers.decoding import UNDECODABLE, WRONG_ENCODING
from llmtrain.errors import InputError

LONGEST_RECORD = 1 << 29
"""In characters."""
DEEPEST_NESTING = 200
"""The most containers around a value. It is also the limit of pydantic's parser."""
BLANK = " \t\n\ufeff\x1a"  # Concatenated files bring their byte order marks along, and DOS its end-of-file mark.
NOT_BLANK = re.compile(f"[^{BLANK}]")
# Python refuses to parse a very long integer. Raw tabs in strings are common and unambiguous.
_DECODER = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 640 else float(digits), strict=False)
_CONTAINERS = (dict, list)
_TOO_DEEP = f"nested too deeply, past {DEEPEST_NESTING} levels"


@dataclass(frozen=True)
class Broken:
    """Stands in for a record that cannot be read, though the next one can."""

    reason: str


def line_records(lines: str, first_line: int) -> Iterator[tuple[int, Any]]:
    """Split on `\\n` alone: U+2028 and its kin may stand inside a JSON string."""
    for number, line in enumerate(lines.split("\n"), start=first_line):
        if line and not line.isspace() and (line := line.strip(BLANK)):
            yield number, _parsed(line)


def _parsed(line: str) -> Any:
    """pydantic's parser is twice as fast, and refuses all that needs a closer look: bad bytes, depth, odd syntax."""
    try:
        return from_json(line, cache_strings=False)
    except (ValueError, TypeError):
        return _parsed_with_care(line)


def _parsed_with_care(line: str) -> Any:
    try:
        return _checked(_DECODER.decode(line), line)
    except (ValueError, RecursionError) as error:
        return Broken(_not_json(error))


def array_records(name: str, pieces: Iterator[str]) -> Iterator[tuple[int, Any, int]]:
    """Each item with its line and its length, without holding the whole file."""
    text, position, line, expected = "", 0, 1, "["

    def read_more() -> bool:
        nonlocal text, position
        if len(text) - position > LONGEST_RECORD:
            raise too_long(name, line)
        # Doubling keeps the work linear when one record spans many pieces.
        parts, missing = [text[position:]], max(len(text) - position, 1)
        while missing > 0 and (piece := next(pieces, None)) is not None:
            parts.append(piece)
            missing -= len(piece)
        text, position = "".join(parts), 0
        return any(parts[1:])

    while True:
        found = NOT_BLANK.search(text, position)
        if found is None:
            if read_more():
                continue
            if expected == "the end":
                return
            raise InputError(f"{name}, line {line}: the JSON array is not closed. The file may be truncated.")
        line += text.count("\n", position, found.start())
        position, mark = found.start(), found.group()
        if mark == "]" and expected in (",", "a record"):
            position, expected = position + 1, "the end"
        elif mark == expected:
            position, expected = position + 1, "a record"
        elif expected != "a record":
            raise InputError(f"{name}, line {line}: expected {expected} but found {mark}. Records are JSON objects.")
        else:
            try:
                record, end = _DECODER.raw_decode(text, position)
            except (json.JSONDecodeError, RecursionError) as error:
                if isinstance(error, json.JSONDecodeError):
                    may_be_cut = error.msg.startswith("Unterminated") or error.pos >= len(text) - 16
                    bad_line = line + text.count("\n", position, error.pos)
                    if may_be_cut and read_more():
                        continue
                    line = bad_line
                raise InputError(f"{name}, line {line}: {_not_json(error)} In an array it cannot be skipped.") from None
            if end - position > LONGEST_RECORD:
                raise too_long(name, line)
            yield line, _checked(record, text[position:end]), end - position
            line += text.count("\n", position, end)
            position, expected = end, ","


def too_long(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: a record or document has more than {LONGEST_RECORD:,} characters. Split it; for plain "
        "text, set data.text_split=paragraphs or data.text_split=lines."
    )


def _checked(record: Any, text: str) -> Any:
    if UNDECODABLE in text:
        return Broken(WRONG_ENCODING)
    # Python's own limit depends on how deep the caller is, and the same file must read the same everywhere.
    level = [record]
    for _ in range(DEEPEST_NESTING + 1):
        containers = [item for item in level if type(item) in _CONTAINERS]
        level = [item for one in containers for item in (one.values() if isinstance(one, dict) else one)]
        if not level:
            return record
    return Broken(_not_json(RecursionError()))


def _not_json(error: Exception) -> str:
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else _TOO_DEEP
    return f"not valid JSON ({reason}). A file holds one JSON object a line, or one array of objects: mend that line."
