"""Parses the records in JSON text: one on each line, or values that span several lines."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from llmtrain.data.readers.decoding import UNDECODABLE, WRONG_ENCODING
from llmtrain.data.readers.lines import BLANK, MAX_RECORD_BYTES, check_size, from_utf8, utf8_size
from llmtrain.errors import InputError

Entry = tuple[int, Any, int]
"""A record's line number, the record, and its size in bytes."""

MAX_NESTING = 200
"""The deepest nesting of arrays and objects that is accepted. It is also the limit of pydantic's parser."""
NOT_BLANK = re.compile(f"[^{BLANK}]")
# Python refuses to parse a very long integer. Raw tabs in strings are common and unambiguous.
_DECODER = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 640 else float(digits), strict=False)
COMMENTS = re.compile(f"(?:[{BLANK}]*+(?://|#|```).*)*+[{BLANK}]*")
"""Matches blanks, comment lines and Markdown code fences, which are allowed between records."""
_STRING_OR_LAST_COMMA = re.compile(r'"(?:[^"\\]++|\\.)*+"?|,(?=\s*[}\]])', re.DOTALL)
_TOO_DEEP = f"nested too deeply, past {MAX_NESTING} levels"


@dataclass(frozen=True)
class BadRecord:
    """Takes the place of a record that cannot be read, when the records after it still can."""

    reason: str


def line_records(lines: bytes, first_line: int) -> Iterator[tuple[int, Any]]:
    """Parse jsonl. Only `\\n` ends a line, since separators such as U+2028 may occur inside a JSON string."""
    for number, line in enumerate(lines.split(b"\n"), start=first_line):
        # pydantic's parser is twice as fast, and rejects all that needs more care: bad bytes, depth, odd syntax.
        try:
            record = from_json(line, cache_strings=False)
        except (ValueError, TypeError):
            if COMMENTS.fullmatch(text := from_utf8(line).strip(BLANK)) or text.isspace():
                continue
            try:
                record = _validated(_DECODER.decode(_without_trailing_commas(text).removesuffix(",")), text)
            except (ValueError, RecursionError) as error:
                record = BadRecord(_not_json(error))
        yield number, record


def _without_trailing_commas(text: str) -> str:
    return _STRING_OR_LAST_COMMA.sub(lambda found: " " if found[0] == "," else found[0], text)


class Scanner:
    """An incremental JSON parser that keeps only one value in memory at a time."""

    def __init__(self, name: str, pieces: Iterator[str]) -> None:
        self._name, self._pieces = name, pieces
        self._text, self._position, self._line = "", 0, 1

    def peek(self) -> str:
        """Return the next character that is not blank or in a comment, or an empty string at the end."""
        while True:
            found = COMMENTS.match(self._text, self._position)
            assert found
            if found.end() < len(self._text) - 3:
                break
            self._move_to(max(self._text.rfind("\n", self._position, found.end()), self._position))
            length = found.end() - self._position
            if not self._read_more():
                self._move_to(length)
                return self._text[length : length + 1]
        self._move_to(found.end())
        return self._text[self._position]

    def skip(self, mark: str) -> bool:
        if is_there := self.peek() == mark:
            self._position += len(mark)
        return is_there

    def expect(self, mark: str) -> None:
        if not self.skip(mark):
            found = f"{self.peek()}. Fix that line" if self.peek() else "the end. The file may be truncated"
            raise InputError(f"{self._name}, line {self._line}: expected {mark or 'the end'} but found {found}.")

    def value(self) -> Entry:
        self.peek()
        while True:
            try:
                record, end = _DECODER.raw_decode(self._text, self._position)
            except (json.JSONDecodeError, RecursionError) as error:
                if isinstance(error, json.JSONDecodeError):
                    may_be_cut = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - 16
                    line = self._line + self._text.count("\n", self._position, error.pos)
                    if may_be_cut and self._read_more():
                        continue
                    rest = self._text[self._position :]
                    if (fixed := _without_trailing_commas(rest)) != rest:
                        self._text, self._position = fixed, 0
                        continue
                    self._line = line
                raise InputError(f"{self._name}, line {self._line}: {_not_json(error)} It cannot be skipped.") from None
            # A number may continue in the next piece.
            is_near_end, length = end > len(self._text) - 3, end - self._position
            if not (type(record) in (int, float) and is_near_end and self._read_more()):
                break
        line, text = self._line, self._text[self._position : self._position + length]
        check_size(size := utf8_size(text), self._name, line)
        self._move_to(self._position + length)
        if length > MAX_RECORD_BYTES // 16:  # Free its text before it is tokenised.
            self._text, self._position = self._text[self._position :], 0
        return line, _validated(record, text), size

    def members(self, brackets: str) -> Iterator[None]:
        """Yield before each member of an array or object, so that the caller can read it."""
        self.expect(brackets[0])
        while not self.skip(brackets[1]):
            yield
            if self.peek() != brackets[1]:
                self.expect(",")

    def values(self) -> Iterator[Entry]:
        """Yield the items of one array, or else consecutive objects, as `jq` prints them."""
        if self.peek() == "[":
            yield from (self.value() for _ in self.members("[]"))
            self.expect("")
        while self.peek():
            yield self.value()
            self.skip(",")

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        parts = [self._text[self._position :]]
        check_size(size := utf8_size(parts[0]), self._name, self._line)
        # Doubling keeps the work linear when one record spans many pieces.
        missing = min(size, MAX_RECORD_BYTES - size) + 1
        while missing > 0 and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            missing -= utf8_size(piece)
        self._text, self._position = "".join(parts), 0
        return any(parts[1:])


def _validated(record: Any, text: str) -> Any:
    if UNDECODABLE in text:
        return BadRecord(WRONG_ENCODING)
    # Python's own limit depends on how deep the caller is, and the same file must read the same everywhere.
    level = [record]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if type(item) in (dict, list)]
        level = [item for one in containers for item in (one.values() if isinstance(one, dict) else one)]
        if not level:
            return record
    return BadRecord(_not_json(RecursionError()))


def _not_json(error: Exception) -> str:
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else _TOO_DEEP
    return f"not valid JSON ({reason}). A file holds one JSON object a line, or one array of objects: fix that line."
