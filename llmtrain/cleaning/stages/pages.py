"""Extracts the main text of a web page from a WARC file."""

from functools import cache
from typing import Any

from llmtrain.cleaning.records import Record, Removal
from llmtrain.cleaning.warc import HTML, PLAIN
from llmtrain.errors import first_line


@cache
def _extractor() -> Any:
    from datatrove.pipeline.extractors import Trafilatura

    # With `deduplicate`, a page's text would depend on which pages the same worker saw before.
    return Trafilatura(deduplicate=False)


def extract_text(record: Record) -> Record | Removal:
    if record.media_type == PLAIN:
        return record
    if record.media_type != HTML:
        return Removal("not a text page", record.media_type)
    extractor = _extractor()
    try:
        text = extractor.extract(record.text)  # Not `run`, whose time limit would make the output depend on the load.
    except Exception as error:  # One page must not end the job, whatever the parser makes of it.
        return Removal("unreadable HTML", first_line(error))
    return record._replace(text=text, media_type=PLAIN) if text else Removal("no main text")
