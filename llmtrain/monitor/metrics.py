"""`metrics.jsonl`: one object per line, with each step once and in order."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path

from llmtrain.storage.files import reporting_write_errors

METRICS_FILE = "metrics.jsonl"
ABANDONED_FILE = "metrics.abandoned.jsonl"
TASK_PREFIX = "tasks/"


class MetricsFile:
    def __init__(self, run_dir: Path, steps_done: int) -> None:
        """Open the file for appending. Lines after `steps_done` move to `metrics.abandoned.jsonl`."""
        self._path = run_dir / METRICS_FILE
        with reporting_write_errors(self._path):
            self._file = self._path.open("a+b")
            self._file.seek(0)
            kept = position = 0
            for line in self._file:
                position += len(line)
                with suppress(ValueError, LookupError, TypeError):  # A kill can cut off the last line.
                    if json.loads(line)["step"] <= steps_done and line.endswith(b"\n"):
                        kept = position
            self._file.seek(kept)
            if rest := self._file.read():
                with self._path.with_name(ABANDONED_FILE).open("ab") as abandoned:
                    abandoned.write(rest.removesuffix(b"\n") + b"\n")
                self._file.truncate(kept)

    def write(self, line: dict[str, float]) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in line.items()}
        with reporting_write_errors(self._path):
            self._file.write(json.dumps(finite).encode() + b"\n")
            self._file.flush()

    def sync(self) -> None:
        """Sync to disk. Call this before a save, so that a checkpoint never outlives the metrics of its steps."""
        with reporting_write_errors(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # Each line was flushed, so a failure has been reported.
            self._file.close()
