"""The embedded corpus: real text that needs no download."""

import re
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from llmtrain.config.data import DataConfig
from llmtrain.data.readers.chunks import Chunk, to_chunks
from llmtrain.data.readers.documents import Document
from llmtrain.errors import InputError

NAME = "Python's standard library"
PROMPT = "def "


@cache
def documents() -> list[str]:
    """Return the top-level modules of the running Python's standard library, about 4 MB."""
    folder = Path(sysconfig.get_path("stdlib"))
    # Private modules include ones that are generated at build time and differ from machine to machine.
    texts = [file.read_text("utf-8", errors="replace") for file in sorted(folder.glob("[a-z]*.py"))]
    if not texts:
        raise InputError(f"This Python has no source files in {folder} to use as a corpus. Set data.path.")
    return texts


def examples() -> list[dict[str, str]]:
    """Return fine-tuning examples, each a function's name and the first line of its docstring."""
    pattern = re.compile(r'def ([a-z]\w{2,10})\([^)]*\):\n\s+"""([A-Z][^"\n]{8,32}\.)')
    return [{"input": f"{name}?", "output": line} for text in documents() for name, line in pattern.findall(text)]


def chunks(config: DataConfig) -> Iterator[Chunk]:
    records = examples() if config.format == "sft" else map(Document, documents())
    return to_chunks(NAME, "record", ((number, record, 0) for number, record in enumerate(records)))
