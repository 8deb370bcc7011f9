"""Reads the input files as records. A broken record or file is noted, and the reading goes on."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from llmtrain.cleaning.records import UNITS, Record
from llmtrain.cleaning.warc import PLAIN, Page, is_warc, warc_chunks
from llmtrain.config.data import DataConfig
from llmtrain.data.readers.chunks import Chunk, read_chunks
from llmtrain.data.readers.documents import AmbiguousError, Notes, text_of
from llmtrain.data.readers.inputs import HubFile, InputFile
from llmtrain.data.readers.json_records import BadRecord
from llmtrain.errors import InputError

REMOVAL_FIELD = "llmtrain_removed"
_CONFIG_KEY = re.compile(r"\bdata\.(text_field|text_split|encoding)=")
_RESERVED_FIELDS = ("text", "content", "input_ids")  # `prepare` would take any of them for the document.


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
        file = self.file
        try:
            for chunk in warc_chunks(file) if is_warc(file) else read_chunks(file, self.config, all_columns=True):
                for name in chunk.ignored:
                    self.notes.count(f"Ignored {name}, which is outside the records", chunk.name)
                yield list(self._records(chunk))
        except InputError as error:
            if isinstance(file, HubFile) and str(error).startswith("Cannot read"):
                raise  # The file is not broken, and a resume will ask the hub again.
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

    def _page(self, record: Any, where: str) -> Page:
        if isinstance(record, BadRecord):
            raise InputError(f"{where}: {record.reason}")
        if isinstance(record, Page):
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
        return Page(self.notes.fix_surrogates(text, where), fields, PLAIN)


def _with_flags(error: InputError) -> str:
    """The readers' messages name config keys, and these messages also go into the report."""
    return _CONFIG_KEY.sub(lambda key: f"--{key[1].replace('_', '-')} ", str(error))
