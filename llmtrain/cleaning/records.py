"""A document on its way through the stages, and how it is stored in work files and in the output."""

import gzip
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from io import BufferedWriter
from pathlib import Path
from typing import Any, NamedTuple

from backports import zstd
from pydantic_core import to_jsonable_python

from llmtrain.data.readers.documents import ORIGIN_FIELD
from llmtrain.data.readers.inputs import InputFile
from llmtrain.data.sources.cleaned import Origin

UNITS = ("line", "row", "record", "document")
_BUFFER = 1 << 18
# Parquet has dates, decimals and bytes, which JSON lacks.
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=partial(to_jsonable_python, bytes_mode="base64", fallback=str))


class Record(NamedTuple):
    file: int
    """An index into the job's files."""
    unit: int
    """An index into `UNITS`, which says what `number` counts."""
    number: int
    text: str
    fields: dict[str, Any]
    """The user's other fields."""
    media_type: str
    """As in `warc.Page`."""

    def as_output(self, files: Sequence[InputFile]) -> dict[str, Any]:
        """A record that has been cleaned before keeps its first origin."""
        return {"text": self.text, ORIGIN_FIELD: origin(files, *self[:3])} | self.fields


class Removal(NamedTuple):
    reason: str
    """One of a few phrases, by which the report groups the documents."""
    detail: str = ""


Stage = Callable[[Record], Record | Removal]


def origin(files: Sequence[InputFile], file: int, unit: int, number: int) -> Origin:
    return {"file": str(files[file]), UNITS[unit]: int(number)}


def json_line(value: Any) -> bytes:
    return f"{_ENCODER.encode(value)}\n".encode(errors="backslashreplace")  # A lone surrogate becomes its JSON escape.


def write_records(path: Path, records: Iterable[Record], limit: float = float("inf")) -> bool:
    """Write a work file. Return whether it stopped at `limit` bytes, with the rest of `records` left unread."""
    with BufferedWriter(zstd.ZstdFile(path, "wb", level=1), _BUFFER) as file:
        file.raw.write(b"")  # Otherwise a file of no records would have no frame, and look truncated.
        for record in records:
            if (limit := limit - file.write(json_line(record))) <= 0:
                return True
    return False


def read_records(path: Path) -> Iterator[Record]:
    with zstd.ZstdFile(path) as file:
        yield from (Record(*json.loads(line)) for line in file)


@contextmanager
def writing_jsonl(path: Path) -> Iterator[Callable[[Any], object]]:
    """Yield a function that writes a line of a gzip file. The file has no name or time in it, so it is reproducible."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        with BufferedWriter(gzip.GzipFile("", "wb", 4, file, mtime=0), _BUFFER) as stream:
            yield lambda value: stream.write(json_line(value))
        file.flush()
        os.fsync(file.fileno())
