"""Ranks the runs of a sweep by their final loss, beside the settings in which they differ."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llmtrain.config.validation import flatten
from llmtrain.monitor.events import read_events, read_lines
from llmtrain.monitor.metrics import METRICS_FILE
from llmtrain.system.console import table

_NAMES = ("run.dir", "run.name", "run.job_id")


@dataclass(frozen=True)
class Entry:
    folder: Path
    config: dict[str, Any]
    typed: list[str]
    """The keys on its command line."""
    step: int
    steps: int
    last_line: dict[str, Any]
    """The metrics of the run's last step; empty if it has not got there."""
    scored_on: tuple[str, str]
    """The fingerprints of its tokenizer and of its validation data."""

    @staticmethod
    def read(folder: Path) -> "Entry":
        start = (read_events(folder, "start") or [{}])[-1]
        lines = list(read_lines(folder / METRICS_FILE))
        config, data = flatten(start.get("config", {})), start.get("data", {})
        step = max((line["step"] for line in lines), default=0)
        end = min(steps := start.get("steps", step), config.get("train.stop_at") or math.inf)
        last = {key: value for line in lines if line["step"] == end for key, value in line.items()}
        typed = [argument.partition("=")[0].lstrip("+~") for argument in start.get("command", [])]
        scored_on = str(data.get("tokenizer")), f"{data.get('validation')} {config.get('data.val_fraction')}"
        return Entry(folder, config, typed, step, steps, last, scored_on)


class Ranking:
    def __init__(self, folders: Sequence[Path]) -> None:
        entries = list(map(Entry.read, folders))
        # If all runs have a `train.stop_at`, that is their end. Otherwise a run that stopped has not finished.
        if not all(entry.config.get("train.stop_at") for entry in entries):
            entries = [replace(one, last_line={}) if one.step < one.steps else one for one in entries]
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
            missing = "not finite" if entry.last_line else f"none: it ends at step {entry.step:,}"
            result = ["", missing] if loss is None else [str(rank), f"{loss:.4f}"]
            rows.append([*result, *(format_value(entry.config.get(key, "")) for key in self.swept), str(entry.folder)])
        return rows

    @property
    def caveat(self) -> str:
        tokenizers, validation = map(set, zip(*(entry.scored_on for entry in self.entries), strict=True))
        if len(tokenizers) > 1:
            return "The runs have different tokenizers, so compare their bits per byte with `llmtrain eval --data`."
        return "The runs have different validation data, so compare them with `llmtrain eval`." * (len(validation) > 1)

    def as_text(self) -> str:
        return f"{table(self.rows())}\n{self.caveat}".strip()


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
