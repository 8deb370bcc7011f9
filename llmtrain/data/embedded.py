"""The embedded corpus: real text that needs no download."""

import sysconfig
from pathlib import Path

from llmtrain.errors import InputError

NAME = "Python's standard library"
PROMPT = "def "


def embedded_documents() -> list[str]:
    """The top-level modules of the running Python's standard library, about 4 MB."""
    folder = Path(sysconfig.get_path("stdlib"))
    # Private modules include ones that are generated at build time and differ from machine to machine.
    texts = [file.read_text("utf-8", errors="replace") for file in sorted(folder.glob("[a-z]*.py"))]
    if not texts:
        raise InputError(f"This Python has no source files in {folder} to use as a corpus. Set data.path.")
    return texts
