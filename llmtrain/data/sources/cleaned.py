"""What training and `trace` need to know about a folder that `llmtrain clean` wrote."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from llmtrain.data.readers.decoding import open_decompressed
from llmtrain.data.readers.documents import ORIGIN_FIELD
from llmtrain.errors import InputError
from llmtrain.system.console import logger

STATE = ".llmtrain-clean"
SUMMARY = f"{STATE}/summary.json"
"""It is written last, so a folder without it is unfinished."""
REPORT = "report.html"
SHARD = re.compile(r"clean-\d{5}-[0-9a-f]{8}\.jsonl\.gz")
"""A shard's name ends in its checksum, so that `trace` never takes a later cleaning for the one that was trained on."""

Origin = dict[str, Any]
"""A `file`, and the `line`, `row`, `record` or `document` in it, counted from 1."""


def is_report(file: Path) -> bool:
    return file.name == REPORT and file.with_name(STATE).is_dir()


def refuse_unfinished(folders: Iterable[Path]) -> None:
    for folder in folders:
        if (folder / STATE).is_dir() and not (folder / SUMMARY).exists():
            raise InputError(f"`llmtrain clean` has not finished {folder}. Wait for it, or run it again to resume.")


def format_origin(origin: Origin) -> str:
    return ", ".join(str(value) if key == "file" else f"{key} {value}" for key, value in origin.items())


def origins(places: Iterable[tuple[str, int]]) -> dict[tuple[str, int], Origin]:
    """Return the origin of each (file, document) that is in a cleaned shard. Each shard is read once."""
    wanted = defaultdict(set)
    for file, document in places:
        if SHARD.fullmatch(Path(file).name):
            wanted[file].add(document)
    found = {}
    for file, documents in wanted.items():
        try:
            with open_decompressed(Path(file)) as (stream, _):
                for number, line in enumerate(islice(stream, max(documents) + 1)):
                    if number in documents:
                        found[file, number] = json.loads(line)[ORIGIN_FIELD]
        except (InputError, ValueError, KeyError):
            logger.warning(f"{file} has moved or changed, so its documents cannot be followed back through `clean`.")
    return found
