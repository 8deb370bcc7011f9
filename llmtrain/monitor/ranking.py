"""Ranks the runs of a sweep by their final loss, beside the settings in which they differ."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmtrain.config.validation import flatten
from llmtrain.monitor.events import read_events, read_lines
from llmtrain.monitor.metrics import METRICS_FILE

_NAMES = ("run.dir", "run.name", "run.job_id")


@dataclass(frozen=True)
class Entry:
    folder: Path
    config: dict[str, Any]
    typed: list[str]
    """The keys on its command line."""
    step: int
    last_line: dict[str, Any]
    """The metrics of the run's last step; empty if it has not got there."""

    @staticmethod
    def read(folder: Path) -> "Entry":
        start = (read_events(folder, "start") or [{}])[-1]
        lines = list(read_lines(folder / METRICS_FILE))
        step = max((line["step"] for line in lines), default=0)
        last = {key: value for line in lines if line["step"] == start.get("steps", step) for key, value in line.items()}
        typed = [argument.partition("=")[0].lstrip("+~") for argument in start.get("command", [])]
        return Entry(folder, flatten(start.get("config", {})), typed, step, last)


class Ranking:
    def __init__(self, folders: Sequence[Path]) -> None:
        entries = list(map(Entry.read, folders))
        has_validation = all("val_loss" in entry.last_line for entry in entries if entry.last_line)
        self._key, self.title = ("val_loss", "Final validation loss") if has_validation else ("loss", "Final loss")
        self.entries = sorted(entries, key=lambda entry: (self.loss(entry) is None, self.loss(entry) or 0))
        self.swept = _swept_keys([entry for entry in entries if entry.config])

    def loss(self, entry: Entry) -> float | None:
        return entry.last_line.get(self._key)

    def rows(self) -> list[list[str]]:
        """A table with its header. Runs that have not finished come last, without a rank."""
        rows = [["Rank", self.title, *self.swept, "Run"]]
        for rank, entry in enumerate(self.entries, start=1):
            loss = self.loss(entry)
            result = ["", f"none: it ends at step {entry.step:,}"] if loss is None else [str(rank), f"{loss:.4f}"]
            rows.append([*result, *(format_value(entry.config.get(key, "")) for key in self.swept), str(entry.folder)])
        return rows


def format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _swept_keys(entries: list[Entry]) -> list[str]:
    """The typed keys that differ, and as few others as tell the runs apart. The rest is derived from those."""

    def variants(keys: list[str]) -> int:
        return len({repr([entry.config.get(key) for key in keys]) for entry in entries})

    typed = {key for entry in entries for key in entry.typed}
    keys = [key for key in {key: None for entry in entries for key in entry.config} if key not in _NAMES]
    different = [key for key in keys if variants([key]) > 1]
    swept = [key for key in different if key in typed]
    for key in sorted(different, key=lambda key: key.partition(".")[0] not in typed):  # A group, such as optimizer=.
        if variants([*swept, key]) > variants(swept):
            swept.append(key)
    return swept
