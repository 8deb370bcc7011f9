"""The pages of a WARC or WET file. datatrove's reader needs libmagic, and skips pages and damage in silence."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from llmtrain.config import plugins
from llmtrain.data.readers.chunks import Chunk
from llmtrain.data.readers.decoding import open_decompressed
from llmtrain.data.readers.inputs import InputFile, ending
from llmtrain.data.readers.json_records import BadRecord
from llmtrain.data.readers.lines import MAX_RECORD_BYTES
from llmtrain.errors import InputError

WARC_ENDINGS = (".warc", ".wet")
HTML, PLAIN = "text/html", "text/plain"
_ALIASES = {"application/xhtml+xml": HTML, "text/markdown": PLAIN}
_FIELDS = {"id": "WARC-Record-ID", "url": "WARC-Target-URI", "date": "WARC-Date"}


class Page(NamedTuple):
    text: str
    fields: dict[str, Any]
    media_type: str
    """For a failed request, its HTTP status. There is text only for `HTML` and `PLAIN`."""


def is_warc(file: InputFile) -> bool:
    return ending(file) in WARC_ENDINGS and ending(file) not in plugins.formats()


def warc_chunks(file: InputFile) -> Iterator[Chunk]:
    from warcio.archiveiterator import WARCIterator
    from warcio.exceptions import ArchiveLoadFailed

    with open_decompressed(file) as (stream, _):  # It turns an EOFError into a message.
        records, number = WARCIterator(stream), 0
        try:
            for number, record in enumerate(records, start=1):
                page = _read_page(record)
                records.read_to_end()
                has_length = record.rec_headers.get_header("Content-Length", "").isdigit()
                if not has_length or record.raw_stream.tell() < record.length or records.err_count:
                    raise EOFError(f"record {number} does not have its stated length")
                if page:
                    yield Chunk(str(file), "record", [(number, page)])
        except (ArchiveLoadFailed, AttributeError):  # warcio trips over a header that is cut short.
            raise InputError(f"{file}, record {number + 1}: this is not a whole WARC record. Copy it again.") from None
        if records.offset < stream.tell() or stream.read(1):  # warcio takes any EOFError for the end of the file.
            raise EOFError(f"it ends inside record {number + 1}")


def _read_page(record: Any) -> Page | BadRecord | None:
    """Return None for the records that describe the crawl, such as requests and the crawler's log."""
    from w3lib.encoding import html_to_unicode

    fields = {name: value for name, key in _FIELDS.items() if (value := record.rec_headers.get_header(key))}
    if record.rec_type not in ("response", "resource", "conversion") or fields.get("url", "").startswith("metadata:"):
        return None
    http = record.http_headers
    if http and not http.get_statuscode().startswith("2"):
        return Page("", fields, f"HTTP status {http.get_statuscode()[:3]}")
    content_type = http.get_header("Content-Type") if http else record.content_type
    declared = record.rec_headers.get_header("WARC-Identified-Payload-Type") or content_type or HTML
    if record.rec_type == "conversion":  # WET's text is UTF-8, whatever the page was.
        content_type = declared = f"{PLAIN}; charset=utf-8"
    media_type = declared.partition(";")[0].strip().lower()
    if (media_type := _ALIASES.get(media_type, media_type)) not in (HTML, PLAIN):
        return Page("", fields, media_type)
    if len(content := record.content_stream().read(MAX_RECORD_BYTES + 1)) > MAX_RECORD_BYTES:
        return BadRecord(f"the page is larger than the limit of {MAX_RECORD_BYTES:,} bytes.")
    return Page(html_to_unicode(content_type, content)[1].replace("\r\n", "\n"), fields, media_type)
