"""The rows of a CSV or TSV file, as spreadsheets and scripts save them."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import StringIO
from itertools import islice
from typing import Any, NamedTuple

from llmtrain.config.data import DataConfig
from llmtrain.data.readers.decoding import UNDECODABLE, WRONG_ENCODING
from llmtrain.data.readers.documents import is_record
from llmtrain.data.readers.json_records import BadRecord, Entry
from llmtrain.data.readers.lines import BLANK, MAX_RECORD_BYTES, check_size, from_utf8, line_runs
from llmtrain.errors import InputError

DELIMITED_ENDINGS = (".csv", ".tsv")
_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\ud800"  # For a file of one column: no decoded text contains this character.
_MAX_TITLE_ROWS = 30
_HINT = 'Put a cell in quotes if it holds a delimiter, a quote or a line break, and write each quote in it as "".'


class Header(NamedTuple):
    names: list[str]
    """The columns' names. An unnamed column has an empty string."""
    delimiter: str
    last_line: int
    has_title: bool
    has_spaces: bool
    """Whether a space follows each delimiter."""


def find_header(name: str, start: str, config: DataConfig) -> Header:
    """Return the first row that names a known field and has only a title above it, or else the first full row."""
    declared = re.match(r'\s*"?sep=(.)"?[,;\t]*\n', start, re.IGNORECASE)
    candidates = [one for mark in (declared[1] if declared else _DELIMITERS) for one in _candidates(start, mark)]
    if not candidates:
        raise InputError(f"{name} has no header row. Name its columns in the first line.")
    known = [one for one in candidates if is_record(dict.fromkeys(one.names, "x"), config)]
    wide = [one for one in candidates if sum(map(bool, one.names)) > 1]
    header = min(known or wide or candidates, key=lambda one: (one.last_line, -len(one.names)))
    if twice := next((column for column in header.names if column and header.names.count(column) > 1), None):
        raise InputError(f"{name}, line {header.last_line}: two columns are named {twice[:80]}. Rename or remove one.")
    return header if declared or len(header.names) > 1 else header._replace(delimiter=_NO_DELIMITER)


def _candidates(start: str, delimiter: str) -> Iterator[Header]:
    """Yield each row that could be the header: it is wider than the rows above it, or follows a blank row."""
    reader = csv.reader(StringIO(start), delimiter=delimiter)
    widest, has_title = 0, False
    with suppress(csv.Error):
        for row in islice(reader, _MAX_TITLE_ROWS):
            names = [cell.strip(BLANK + "\xa0").strip('"') for cell in row]
            if not (width := sum(map(bool, names))):
                widest = 0
            elif not re.match("sep=", names[0], re.IGNORECASE):
                if width > widest or widest == 1:
                    has_spaces = len(row) > 1 and all(cell.startswith(" ") for cell in row[1:])
                    yield Header(names, delimiter, reader.line_num, has_title, has_spaces)
                has_title = True
                if not names[0].startswith("#"):
                    widest = max(widest, width)


def delimited_rows(name: str, pieces: Iterable[str], header: Header) -> Iterator[Entry]:
    """Yield each row as a dict of strings, with the line that it starts on and its size."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    first, last, size, latest = header.last_line + 1, 0, 0, b""

    def lines() -> Iterator[str]:
        nonlocal last, size, latest
        for start, run in line_runs(name, pieces):
            for last, latest in enumerate(run.split(b"\n"), start):
                if last > header.last_line:
                    check_size(size := size + len(latest) + 1, name, first)
                    yield from_utf8(latest + b"\n")

    reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=header.has_spaces, strict=True)
    while True:
        try:
            record = _record(next(reader), header)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f"the row's quotes do not match ({error}). {_HINT}".replace(_NO_DELIMITER, ",")
            if last > first:
                raise InputError(f"{name}, line {first}: {problem}") from None
            # Many TSV files quote nothing, so a cell may simply start with a quotation.
            record = _record(from_utf8(latest).split("\t"), header) if header.delimiter == "\t" else BadRecord(problem)
        if record is not None:
            yield first, record, size
        first, size = last + 1, 0


def _record(row: list[str], header: Header) -> dict[str, Any] | BadRecord | None:
    """Return a row as a dict, or None for a blank row, a Markdown fence or the repeated header of joined files."""
    names, stripped = header.names, [cell.strip(BLANK) for cell in row]
    if row == ["```"] or not any(stripped) or (len(row) > 1 and stripped == names):
        return None
    if any(UNDECODABLE in cell for cell in row):
        return BadRecord(WRONG_ENCODING)
    if any(names[len(row) :]) or any(stripped[len(names) :]):
        return BadRecord(f"the header has {len(names)} columns, and this row {len(row)}. {_HINT}")
    cells = enumerate(zip(names, row, strict=False), start=1)
    return {column or f"column {number}": cell for number, (column, cell) in cells if column or cell}
