"""Reads the input files as records. A broken record or file is noted, and the reading goes on."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llmtrain.cleaning.records import UNITS, Record
from llmtrain.config import plugins
from llmtrain.config.data import DataConfig
from llmtrain.data.readers.chunks import Chunk, read_chunks, to_chunks
from llmtrain.data.readers.decoding import open_decompressed
from llmtrain.data.readers.documents import AmbiguousError, Notes, text_of
from llmtrain.data.readers.inputs import InputFile, ending
from llmtrain.data.readers.json_records import BadRecord, Entry
from llmtrain.data.readers.lines import MAX_RECORD_BYTES
from llmtrain.errors import InputError, first_line

WARC_ENDINGS = (".warc", ".wet")
REMOVAL_FIELD = "llmtrain_removed"
HTML = "text/html"
_RESERVED_FIELDS = ("text", "content", "input_ids")  # `prepare` would take any of them for the document.
_WARC_FIELDS = {"id": "WARC-Record-ID", "url": "WARC-Target-URI", "date": "WARC-Date"}


class _Page(NamedTuple):
    text: str
    fields: dict[str, Any]
    media_type: str


@dataclass
class FileReader:
    file: InputFile
    number: int
    config: DataConfig
    notes: Notes = field(default_factory=Notes)
    broken_records: list[str] = field(default_factory=list)
    """The caller may empty this list while it reads."""
    failure: str | None = None
    """Why the file could not be read to its end."""

    def chunks(self) -> Iterator[list[Record]]:
        try:
            is_warc = ending(self.file) in WARC_ENDINGS and ending(self.file) not in plugins.formats()
            for chunk in _warc_chunks(self.file) if is_warc else read_chunks(self.file, self.config, all_columns=True):
                for name in chunk.ignored:
                    self.notes.count(f"Ignored {name}, which is outside the records", chunk.name)
                yield list(self._records(chunk))
        except InputError as error:
            self.failure = _with_flags(error)

    def _records(self, chunk: Chunk) -> Iterator[Record]:
        for number, record in chunk.numbered_records():
            try:
                page = self._page(record, f"{chunk.name}, {chunk.unit} {number}")
            except InputError as error:
                self.broken_records.append(_with_flags(error))
                if isinstance(error, AmbiguousError):  # `--skip-bad` does not excuse it.
                    self.failure = self.failure or _with_flags(error)
            else:
                yield Record(self.number, UNITS.index(chunk.unit), number, *page)

    def _page(self, record: Any, where: str) -> _Page:
        if isinstance(record, BadRecord):
            raise InputError(f"{where}: {record.reason}")
        if isinstance(record, _Page):
            return record
        text, key = text_of(record, self.config.text_field, where)
        fields = {}
        for name, value in record.items() if isinstance(record, dict) else ():
            if name in (key, REMOVAL_FIELD):
                continue
            if name.strip().lower() in _RESERVED_FIELDS:
                old = name
                while name in record:
                    name = f"original_{name}"
                self.notes.count(f"Renamed the field {old} to {name}, so that it is not taken for the text", where)
            fields[name] = value
        return _Page(self.notes.fix_surrogates(text, where), fields, "text/plain")


def _with_flags(error: InputError) -> str:
    """The readers' messages name config keys, and these messages also go into the report."""
    return re.sub(
        r"\bdata\.(text_field|text_split|encoding)=", lambda key: f"--{key[1].replace('_', '-')} ", str(error)
    )


def _warc_chunks(file: InputFile) -> Iterator[Chunk]:
    return (chunk for entry in _warc_entries(file) for chunk in to_chunks(str(file), "record", [entry]))


def _warc_entries(file: InputFile) -> Iterator[Entry]:
    """Yield the pages of a WARC or WET file. datatrove's reader would pass over a damaged file's end in silence."""
    from warcio.archiveiterator import WARCIterator
    from warcio.exceptions import ArchiveLoadFailed

    with open_decompressed(file) as (stream, _):
        records, number = WARCIterator(stream), 0
        try:
            for number, record in enumerate(records, start=1):
                page = _read_page(record) if record.rec_type in ("response", "resource", "conversion") else None
                records.read_to_end()
                has_length = record.rec_headers.get_header("Content-Length", "").isdigit()
                if not has_length or record.raw_stream.tell() < record.length or records.err_count:
                    raise EOFError(f"record {number} does not have its stated length")
                if page:
                    yield number, page, 0
        except (ArchiveLoadFailed, AttributeError) as error:  # warcio trips over a header that is cut short.
            problem = first_line(error)[:80]
            raise InputError(f"{file}, record {number + 1}: this is not WARC ({problem!r}). Copy it again.") from None
        if records.offset < stream.tell() or stream.read(1):  # warcio takes any EOFError for the end of the file.
            raise EOFError(f"it ends inside record {number + 1}")


def _read_page(record: Any) -> _Page | BadRecord:
    from w3lib.encoding import html_to_unicode

    fields = {name: value for name, key in _WARC_FIELDS.items() if (value := record.rec_headers.get_header(key))}
    http = record.http_headers
    if http and not http.get_statuscode().startswith("2"):
        return _Page("", fields, f"HTTP status {http.get_statuscode()[:3]}")
    content_type = http.get_header("Content-Type") if http else record.content_type
    declared = record.rec_headers.get_header("WARC-Identified-Payload-Type") or content_type or HTML
    media_type = declared.partition(";")[0].strip().lower().replace("application/xhtml+xml", HTML)
    if record.rec_type == "conversion" or media_type == "text/markdown":
        media_type = "text/plain"
    if media_type not in (HTML, "text/plain"):
        return _Page("", fields, media_type)
    if len(content := record.content_stream().read(MAX_RECORD_BYTES + 1)) > MAX_RECORD_BYTES:
        return BadRecord(f"the page is larger than the limit of {MAX_RECORD_BYTES:,} bytes.")
    return _Page(html_to_unicode(content_type, content)[1].replace("\r\n", "\n"), fields, media_type)
