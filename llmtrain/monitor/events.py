"""`events.jsonl`: what happened to a run, in order. It is only ever appended to. docs/monitoring.md has the format."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, chdir, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from llmtrain.errors import Failure, InputError, first_line

EVENTS_FILE = "events.jsonl"
FORMAT_VERSION = 2

Event = dict[str, Any]


def log_event(run_dir: Path, kind: str, step: int, **details: Any) -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    line = json.dumps({"format_version": FORMAT_VERSION, "event": kind, "step": step, "time": now} | details)
    try:
        with (run_dir / EVENTS_FILE).open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            is_torn = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * is_torn + line.encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise Failure(
            f"Cannot write {run_dir / EVENTS_FILE}: {first_line(error)}. Make room, and run the same command again."
        ) from None


def read_events(run_dir: Path, kind: str | None = None) -> list[Event]:
    events = [line for line in read_lines(run_dir / EVENTS_FILE) if "event" in line]
    if any(event.get("format_version") not in range(1, FORMAT_VERSION + 1) for event in events):
        raise InputError(f"{run_dir / EVENTS_FILE} is not llmtrain's, or is of a later version. Upgrade llmtrain.")
    return [event for event in events if kind in (None, event["event"])]


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The objects with a `step` in one of a run's jsonl files. A kill can tear a line, which is then passed over."""
    try:
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError, RecursionError):
                    if isinstance(content := json.loads(line), dict) and isinstance(content.get("step"), int):
                        yield content
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.") from None


def lineage(events: list[Event]) -> list[Event]:
    """The starts whose steps still stand: each holds until the next one's step."""
    starts: list[Event] = []
    for event in events:
        if event["event"] == "start":
            starts = [*(earlier for earlier in starts if earlier["step"] < event["step"]), event]
    return starts


def run_folder(name: str) -> Path:
    """What the user named as a RUN, which may be one of its checkpoints."""
    path = Path(name).expanduser()
    for folder in (path, path.resolve().parent) if path.exists() else ():
        if (folder / EVENTS_FILE).is_file() or (folder / "metrics.jsonl").is_file():
            return folder
    problem = "is not a run's folder: it has no metrics.jsonl" if path.exists() else "does not exist"
    raise InputError(f"{name} {problem}. Name a run.dir, such as runs/llama2_tiny.")


def working_folder_of(start: Event) -> AbstractContextManager[None]:
    """A config's paths hold from the folder that the run was started in."""
    return chdir(start["cwd"]) if Path(start["cwd"]).is_dir() else nullcontext()
