"""The documents of a plain text file."""

import re
from collections.abc import Iterable, Iterator

from llmtrain.data.readers.decoding import UNDECODABLE, WRONG_ENCODING
from llmtrain.data.readers.documents import Document
from llmtrain.data.readers.json_records import NOT_BLANK, BadRecord, Entry
from llmtrain.data.readers.lines import BLANK, check_size, from_utf8, line_runs, to_utf8

_USUAL_END_TOKEN = "<|endoftext|>"


def plain_documents(name: str, pieces: Iterable[str], split: str, end_token: str | None) -> Iterator[Entry]:
    """Yield the documents. A line that holds only an end token separates documents, whatever `split` is."""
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
