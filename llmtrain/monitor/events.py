"""`events.jsonl`: what happened to a run, in order. It is only ever appended to. docs/monitoring.md has the format."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, chdir, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from llmtrain.errors import InputError
from llmtrain.storage.files import reporting_read_errors, reporting_write_errors, safe_glob

EVENTS_FILE = "events.jsonl"
FORMAT_VERSION = 3

Event = dict[str, Any]


def log_event(run_dir: Path, kind: str, step: int, **details: Any) -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    line = json.dumps({"format_version": FORMAT_VERSION, "event": kind, "step": step, "time": now} | details)
    path = run_dir / EVENTS_FILE
    with reporting_write_errors(path), path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):  # A kill has cut off the last line.
            line = "\n" + line
        file.write(line.encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def read_events(run_dir: Path, kind: str | None = None) -> list[Event]:
    events = [line for line in read_lines(run_dir / EVENTS_FILE) if "event" in line]
    if any(event.get("format_version") not in range(1, FORMAT_VERSION + 1) for event in events):
        raise InputError(f"{run_dir / EVENTS_FILE} is not llmtrain's, or has a newer format. Upgrade llmtrain.")
    return [event for event in events if kind in (None, event["event"])]


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the objects that have a `step` from one of a run's jsonl files, skipping lines that a kill cut off."""
    with reporting_read_errors(path), suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):
                content = json.loads(line)
                if isinstance(content, dict) and isinstance(content.get("step"), int):
                    yield content


def effective_starts(events: list[Event]) -> list[Event]:
    """Return the start events whose steps were not abandoned. Each applies until the next one's step."""
    starts: list[Event] = []
    for event in events:
        if event["event"] == "start":
            starts = [*(earlier for earlier in starts if earlier["step"] < event["step"]), event]
    return starts


def run_folder(name: str) -> Path:
    """Return the run directory for a RUN argument, which may also name one of the run's checkpoints."""
    path = Path(name).expanduser()
    for folder in (path, path.resolve().parent) if path.exists() else ():
        if _is_run(folder):
            return folder
    problem = "is not a run's folder: it has no metrics.jsonl" if path.exists() else "does not exist"
    raise InputError(f"{name} {problem}. Name a run.dir, such as runs/llama2_tiny.")


def run_folders(name: str) -> list[Path]:
    """Like `run_folder`, but a folder of runs, such as a sweep's, gives all of them."""
    path = Path(name).expanduser()
    inside = [] if _is_run(path) else [folder for folder in safe_glob(path, "[!.]*") if _is_run(folder)]
    return sorted(inside) or [run_folder(name)]


def _is_run(folder: Path) -> bool:
    return (folder / EVENTS_FILE).is_file() or (folder / "metrics.jsonl").is_file()


def in_working_directory(start: Event) -> AbstractContextManager[None]:
    """Change to the working directory of that start, to which its config's paths are relative."""
    return chdir(start["cwd"]) if Path(start["cwd"]).is_dir() else nullcontext()
