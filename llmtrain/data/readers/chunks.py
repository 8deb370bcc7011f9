"""Cutting a file of any kind into chunks of records, each of which one process can turn into ids."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from llmtrain import plugins
from llmtrain.config.schema import DataConfig
from llmtrain.console import warn
from llmtrain.data.readers import json_records
from llmtrain.data.readers.decoding import UNDECODABLE, WRONG_ENCODING, open_decompressed, read_text
from llmtrain.data.readers.documents import Document, text_field_among
from llmtrain.data.readers.inputs import InputFile, ending, size_of
from llmtrain.data.readers.json_records import BLANK, NOT_BLANK, Broken, array_records, line_records, too_long
from llmtrain.data.readers.tables import TABLE_ENDINGS, read_rows
from llmtrain.errors import InputError, first_line

JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
TEXT_ENDINGS = (".txt", ".text", ".md")
# An interrupted conversion counts chunks, so a change to how they are cut needs a new `converter._VERSION`.
_CHUNK_CHARACTERS = 1 << 18
_SNIFFED = 4096  # Characters that tell JSON from plain text.

Advance = Callable[[int], object]
Measured = tuple[int, Any, int]
"""A record, after its line and before its length."""


@dataclass(frozen=True)
class Chunk:
    name: str
    unit: str = "line"
    """What the records' numbers count."""
    parsed: list[tuple[int, Any]] = field(default_factory=list)
    lines: str = ""
    """jsonl, which is left for the worker to parse."""
    first_line: int = 1

    def records(self) -> Iterator[tuple[str, Any]]:
        """Each with where it stands. One is a JSON value, a `Document` or `Broken`."""
        for number, record in chain(self.parsed, line_records(self.lines, self.first_line)):
            yield f"{self.name}, {self.unit} {number}", record


def read_chunks(file: InputFile, config: DataConfig, advance: Advance = int) -> Iterator[Chunk]:
    """`advance` is told of the file's bytes as they are read."""
    name = str(file)
    if ending(file) in plugins.formats():
        return gathered(name, "document", _by_plugin(file, advance))
    if ending(file) in TABLE_ENDINGS:
        return gathered(name, "row", _rows(file, config, advance))
    start, pieces = _opened(file, config, advance)
    if ending(file) in TEXT_ENDINGS or not (ending(file) in JSON_ENDINGS or re.match(r'(\[\s*)?\{\s*"', start)):
        _check_that_it_is_text(name, start[:_SNIFFED])
        return gathered(name, "line", _plain_documents(name, pieces, config.text_split))
    if start.startswith("["):
        return gathered(name, "line", array_records(name, pieces))
    return (Chunk(name, lines=lines, first_line=first) for first, lines in _whole_lines(name, pieces))


def first_record(file: InputFile, config: DataConfig) -> Any:
    return next((record for chunk in read_chunks(file, config) for _, record in chunk.records()), None)


def gathered(name: str, unit: str, records: Iterable[Measured]) -> Iterator[Chunk]:
    parsed, characters = [], 0
    for number, record, length in records:
        parsed.append((number, record))
        characters += length + 64  # So that empty records do not pile up.
        if characters >= _CHUNK_CHARACTERS:
            yield Chunk(name, unit, parsed)
            parsed, characters = [], 0
    if parsed:
        yield Chunk(name, unit, parsed)


def _opened(file: InputFile, config: DataConfig, advance: Advance) -> tuple[str, Iterator[str]]:
    """The start of the text from its first character that is not blank, and the whole text in pieces."""
    pieces, start, length = read_text(file, config.encoding, advance, marks_bad_bytes=config.skip_bad), [], 0
    for piece in pieces:
        start.append(piece)
        length += len(piece)
        if length > _SNIFFED and NOT_BLANK.search(piece):
            break
        if length > json_records.LONGEST_RECORD:
            raise too_long(str(file), 1)
    return "".join(start).lstrip(BLANK), chain(start, pieces)


def _check_that_it_is_text(name: str, start: str) -> None:
    if start.count("\0") > 16:
        raise InputError(f"{name} is not text: it is full of zero bytes. Unpack or convert it, or leave it out.")
    if re.search(r'^\{.*"(text|content)": ?"', start, re.MULTILINE | re.IGNORECASE):
        warn(f"{name} is read as plain text, but looks like jsonl. If it is that, give it the ending .jsonl.")


def _whole_lines(name: str, pieces: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The text in runs of whole lines, each with the number of its first. The `\\n` between two runs is left out."""
    held, characters, line = [], 0, 1
    for piece in pieces:
        held.append(piece)
        characters += len(piece)
        if characters >= _CHUNK_CHARACTERS and "\n" in piece:
            lines, _, rest = "".join(held).rpartition("\n")
            yield line, lines
            held, characters, line = [rest], len(rest), line + lines.count("\n") + 1
        elif characters > json_records.LONGEST_RECORD:
            raise too_long(name, line + sum(part.count("\n") for part in held))
    yield line, "".join(held)


def _plain_documents(name: str, pieces: Iterable[str], split: str) -> Iterator[Measured]:
    runs = _whole_lines(name, pieces)
    lines = ((number, line) for first, run in runs for number, line in enumerate(run.split("\n"), start=first))
    held: list[str] = []
    first = characters = 0
    for number, text in chain(runs if split == "none" else lines, [(0, None)]):
        is_separator = text is None or (split != "none" and not text.strip(BLANK))
        if held and (is_separator or split == "lines"):
            if NOT_BLANK.search(whole := "\n".join(held)):
                yield first, Broken(WRONG_ENCODING) if UNDECODABLE in whole else Document(whole), characters
            held, characters = [], 0
        if text is not None and not is_separator:
            first = first if held else number
            held.append(text)
            if (characters := characters + len(text)) > json_records.LONGEST_RECORD:
                raise too_long(name, first)


def _rows(file: InputFile, config: DataConfig, advance: Advance) -> Iterator[Measured]:
    def choose(columns: list[str]) -> list[str]:
        return columns if config.format == "sft" else [text_field_among(columns, config.text_field, str(file))]

    for number, row in enumerate(read_rows(file, choose, advance), start=1):
        yield number, row, sum(len(str(value)) for value in row.values())


def _by_plugin(file: InputFile, advance: Advance) -> Iterator[Measured]:
    read = plugins.load(plugins.formats()[ending(file)])
    try:
        with open_decompressed(file) as stream:
            for number, text in enumerate(read(stream), start=1):
                if not isinstance(text, str):
                    raise ValueError(f"its reader gave a {type(text).__name__} as document {number}, not a str")
                yield number, Document(text), len(text)
    except ValueError as error:
        raise InputError(f"{file}: {first_line(error)}.") from None
    advance(size_of(file))
