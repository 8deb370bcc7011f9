"""`metrics.jsonl`: one object a line, each step once and in order."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmtrain.errors import Failure, first_line

METRICS_FILE = "metrics.jsonl"
ABANDONED_FILE = "metrics.abandoned.jsonl"


class MetricsFile:
    def __init__(self, run_dir: Path, steps_done: int) -> None:
        """Lines past `steps_done` move to a file beside it; the earlier ones stay as they are."""
        self._path = run_dir / METRICS_FILE
        with self._writing():
            self._file = self._path.open("a+b")
            self._rewind(steps_done)

    def write(self, line: dict[str, float]) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in line.items()}
        with self._writing():
            self._file.write(json.dumps(finite).encode() + b"\n")
            self._file.flush()

    def sync(self) -> None:
        """Before a save, so that a checkpoint never outlives the lines that led to it."""
        with self._writing():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # Each line was flushed, so a failure has been reported.
            self._file.close()

    def _rewind(self, steps_done: int) -> None:
        self._file.seek(0)
        kept = position = 0
        for line in self._file:
            position += len(line)
            with suppress(ValueError, LookupError, TypeError):  # A kill can tear the last line.
                if json.loads(line)["step"] <= steps_done and line.endswith(b"\n"):
                    kept = position
        self._file.seek(kept)
        if rest := self._file.read():
            with self._path.with_name(ABANDONED_FILE).open("ab") as abandoned:
                abandoned.write(rest.removesuffix(b"\n") + b"\n")
            self._file.truncate(kept)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Failure(
                f"Cannot write {self._path}: {first_line(error)}. Make room, and run the same command again."
            ) from None
