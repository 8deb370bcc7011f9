"""Cuts a file of any format into chunks of records. A worker process tokenises one chunk at a time."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from llmtrain.config import plugins
from llmtrain.config.data import DataConfig
from llmtrain.data.memos import Memo
from llmtrain.data.readers import lines
from llmtrain.data.readers.decoding import UNDECODABLE, WRONG_ENCODING, open_decompressed, read_text
from llmtrain.data.readers.delimited import DELIMITED_ENDINGS, delimited_rows, find_header
from llmtrain.data.readers.documents import TOKEN_FIELDS, AmbiguousError, Document, choose_text_field, has_token_ids
from llmtrain.data.readers.inputs import InputFile, ending, file_stamp, size_of
from llmtrain.data.readers.json_records import COMMENTS, NOT_BLANK, BadRecord, Entry, Scanner, line_records
from llmtrain.data.readers.lines import BLANK, check_size, from_utf8, line_runs, to_utf8
from llmtrain.data.readers.tables import TABLE_ENDINGS, read_rows
from llmtrain.data.readers.wrappers import find_wrapper, wrapped_records
from llmtrain.errors import InputError, first_line
from llmtrain.system.console import logger

JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
TEXT_ENDINGS = (".txt", ".text", ".md")
_SNIFF_LENGTH = 4096  # The number of characters read to tell JSON from plain text.
_USUAL_END_TOKEN = "<|endoftext|>"
_JSONL = re.compile(r"[^\n]*\}[ \t]*\n\s*[^\s`#/]")
_TEXT_RECORD = re.compile(r'^\{.*"(text|content)": ?"', re.MULTILINE | re.IGNORECASE)
_INDENTED = re.compile(r'[^\n]*([{\[][ \t]*\n(?!\{")|,[ \t]*\n[ \t"])')

Advance = Callable[[int], object]


@dataclass(frozen=True)
class Chunk:
    name: str
    unit: str = "line"
    """What the record numbers count in messages: lines, rows or documents."""
    parsed: list[tuple[int, Any]] = field(default_factory=list)
    lines: bytes = b""
    """Raw jsonl, which the worker process parses."""
    first_line: int = 1
    ignored: Sequence[str] = ()
    """The file's fields that are not in the records."""

    def records(self) -> Iterator[tuple[str, Any]]:
        """Yield each record's location, for messages, and the record: a JSON value, a `Document` or a `BadRecord`."""
        for number, record in self.numbered_records():
            yield f"{self.name}, {self.unit} {number}", record

    def numbered_records(self) -> Iterator[tuple[int, Any]]:
        return chain(self.parsed, line_records(self.lines, self.first_line))


def read_chunks(
    file: InputFile,
    config: DataConfig,
    advance: Advance = int,
    end_token: str | None = None,
    *,
    all_columns: bool = False,
) -> Iterator[Chunk]:
    """Detect the file's format and return its chunks. `advance` is called with each number of bytes read.

    Of a Parquet or Arrow file, only the columns that training needs are read, unless `all_columns` is set.
    """
    name = str(file)
    if ending(file) in plugins.formats():
        return to_chunks(name, "document", _read_with_plugin(file, advance))
    if ending(file) in TABLE_ENDINGS:
        return _table_chunks(file, config, advance, all_columns)
    beginning, pieces = _peek_text(file, config, advance)
    start = beginning.lstrip(BLANK)
    if ending(file) in DELIMITED_ENDINGS and start:
        header = find_header(name, beginning, config)
        title = [f"the title above line {header.last_line}"] if header.has_title else []
        return to_chunks(name, "line", delimited_rows(name, pieces, header), title)
    if ending(file) in TEXT_ENDINGS or not (ending(file) in JSON_ENDINGS or re.match(r'(\[\s*)?\{\s*"', start)):
        if start[:_SNIFF_LENGTH].count("\0") > 16:
            raise InputError(f"{name} is not text: it is full of zero bytes. Unpack or convert it, or leave it out.")
        if _TEXT_RECORD.search(start[:_SNIFF_LENGTH]):
            logger.warning(f"{name} is read as plain text, but looks like jsonl. If it is, give it the ending .jsonl.")
        return to_chunks(name, "line", _plain_documents(name, pieces, config.text_split, end_token))
    start = COMMENTS.sub("", start, count=1)
    spans_lines = start.startswith("[") or (start.startswith("{") and _INDENTED.match(start))
    if start.startswith("{") and not _JSONL.match(start):
        try:
            if wrapper := find_wrapper(name, Scanner(name, _peek_text(file, config, int)[1]), config):
                path, ignored = wrapper
                return to_chunks(name, "line", wrapped_records(Scanner(name, pieces), path), ignored)
        except InputError as error:  # In jsonl, a broken first line is reported or skipped like any other.
            if spans_lines or isinstance(error, AmbiguousError):
                raise
    if spans_lines:
        return to_chunks(name, "line", Scanner(name, pieces).values())
    return (Chunk(name, lines=run, first_line=first) for first, run in line_runs(name, pieces))


def first_record(file: InputFile, config: DataConfig) -> Any:
    return next((record for chunk in read_chunks(file, config) for _, record in chunk.records()), None)


def holds_token_ids(files: Sequence[InputFile], config: DataConfig) -> bool:
    """Return whether to read a source as token ids rather than text, judging by its first record."""
    if config.format == "sft" or config.text_field:
        return False
    lenient = replace(config, skip_bad=True)

    def look(file: InputFile) -> list[bool]:
        # The first line is parsed alone, so that an error further on is not raised yet.
        if ending(file) in JSON_ENDINGS and _JSONL.match(start := _peek_text(file, lenient, int)[0].lstrip(BLANK)):
            _, first = next(line_records(to_utf8(start.partition("\n")[0]), 1))
            if isinstance(first, dict):
                return [has_token_ids(first)]
        chunks = read_chunks(file, lenient)
        records = (record for chunk in chunks for _, record in chunk.records() if not isinstance(record, BadRecord))
        return [has_token_ids(record) for record in islice(records, 1)]

    for file in files:
        if ending(file) in TEXT_ENDINGS:
            break
        if found := Memo(config, "token ids", file_stamp(file), config.encoding).get(partial(look, file)):
            return found[0]
    return False


def to_chunks(name: str, unit: str, records: Iterable[Entry], ignored: Sequence[str] = ()) -> Iterator[Chunk]:
    parsed, total = [], 0
    for number, record, size in records:
        check_size(size, name, number, unit)
        parsed.append((number, record))
        total += size + 64  # So that empty records do not pile up.
        if total >= lines.CHUNK_BYTES:
            yield Chunk(name, unit, parsed, ignored=ignored)
            parsed, total = [], 0
    if parsed:
        yield Chunk(name, unit, parsed, ignored=ignored)


def _peek_text(file: InputFile, config: DataConfig, advance: Advance) -> tuple[str, Iterator[str]]:
    """Return the start of the text, for detecting its format, and an iterator over the whole text."""
    pieces, start, length = read_text(file, config.encoding, advance, marks_bad_bytes=config.skip_bad), [], 0
    for piece in pieces:
        start.append(piece)
        check_size(length := length + len(piece), str(file), 1)
        if length > _SNIFF_LENGTH and NOT_BLANK.search(piece):
            break
    return "".join(start), chain(start, pieces)


def _plain_documents(name: str, pieces: Iterable[str], split: str, end_token: str | None) -> Iterator[Entry]:
    """Yield a text's documents. A line that holds only an end token separates documents, whatever `split` is."""
    tokens = {token for token in (_USUAL_END_TOKEN, end_token) if token and token.strip(BLANK)}
    any_token = re.compile(b"|".join(re.escape(to_utf8(token)) for token in tokens))
    separators = tokens if split == "none" else tokens | {""}
    held: list[bytes] = []
    first = size = 0
    is_separated = False

    def document() -> Iterator[Entry]:
        content = b"\n".join(held)
        held.clear()
        text = from_utf8(_without_blank_edges(content) if is_separated else content)
        del content
        if NOT_BLANK.search(text):
            yield first, BadRecord(WRONG_ENCODING) if UNDECODABLE in text else Document(text), size

    for start, run in line_runs(name, pieces):
        by_line = split != "none" or any_token.search(run)
        for number, line in enumerate(run.split(b"\n") if by_line else [run], start):
            if by_line and from_utf8(line).strip(BLANK) in separators:
                is_separated = True
                yield from document()
                continue
            first, size = (first, size + 1 + len(line)) if held else (number, len(line))
            check_size(size, name, first)
            held.append(line)
            if split == "lines":
                yield from document()
    yield from document()


def _without_blank_edges(content: bytes) -> bytes:
    """Strip the blank lines at both ends, which belong to the separators."""
    start = content.rfind(b"\n", 0, len(content) - len(content.lstrip())) + 1
    end = content.find(b"\n", len(content.rstrip()))
    return content[start : end if end >= 0 else None]


def _table_chunks(file: InputFile, config: DataConfig, advance: Advance, all_columns: bool) -> Iterator[Chunk]:
    ignored: list[str] = []

    def choose(columns: list[str]) -> list[str]:
        if all_columns or config.format == "sft":
            return columns
        if "input_ids" in columns and not config.text_field:
            chosen = [column for column in columns if column in TOKEN_FIELDS]
        else:
            chosen = [choose_text_field(columns, config.text_field, str(file))]
        ignored.extend(column for column in columns if column not in chosen)
        return chosen

    return to_chunks(str(file), "row", read_rows(file, choose, advance), ignored)


def _read_with_plugin(file: InputFile, advance: Advance) -> Iterator[Entry]:
    read = plugins.load(plugins.formats()[ending(file)])
    try:
        with open_decompressed(file) as (stream, _):
            for number, text in enumerate(read(stream), start=1):
                if not isinstance(text, str):
                    raise ValueError(f"its reader gave a {type(text).__name__} as document {number}, not a str")
                yield number, Document(text), len(text)
    except ValueError as error:
        raise InputError(f"{file}: {first_line(error)}.") from None
    advance(size_of(file))
