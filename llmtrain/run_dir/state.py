"""`run_state.json`: the state that determines a run's training and outlives its checkpoints (docs/checkpoints.md)."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from llmtrain.checkpoint.layout import DamagedError, own_checksum
from llmtrain.checkpoint.state import BaseReference
from llmtrain.config.validation import to_plain
from llmtrain.data.order import Phase, Span
from llmtrain.errors import InputError
from llmtrain.monitor.events import Event
from llmtrain.storage.files import json_bytes, json_object, read_bytes, write_atomically

RUN_STATE_FILE = "run_state.json"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class RunState:
    fork: dict[str, str] | None = None
    """The checkpoint of another run that this one started from: its `path` as given, `folder` and `weights`."""
    base: BaseReference | None = None
    """The weights that step 1 began with."""
    init_from: list[str] = field(default_factory=list)
    """`model.init_from` at step 1, as the user gave it and as an absolute path."""
    rollbacks: list[Span] = field(default_factory=list)
    """The batches that each rollback skips."""
    first_phase: list[Phase] = field(default_factory=list)
    """The data that step 1 read. It is empty until the run changes its data."""

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "RunState":
        return TypeAdapter(RunState).validate_python(plain)

    @staticmethod
    def read(run_dir: Path) -> "RunState | None":
        if not (path := run_dir / RUN_STATE_FILE).exists():
            return None
        stored = read_bytes(path)
        try:
            content = json_object(stored, path)
        except InputError as error:
            raise DamagedError(str(error).rstrip(".")) from None
        if content.pop("xxh3_128", None) != own_checksum(content):
            raise DamagedError(f"{path} does not match its own checksum")
        if content["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} has format {content['format_version']}, which is too new. Upgrade llmtrain.")
        return RunState.from_plain(content)

    @staticmethod
    def from_format_1(events: list[Event], run_dir: Path) -> "RunState | None":
        """Rebuild the state from the event log, where format 1 kept it. Return None if the last start is newer."""
        starts = [event for event in events if event["event"] == "start"]
        if not starts or starts[-1]["format_version"] > 1:
            return None
        origins = [start["origin"] for start in reversed(starts) if start["origin"]]
        fork = next((origin for origin in origins if Path(origin["folder"]).parent != run_dir.resolve()), None)
        rollbacks = [tuple(event["skipped"]) for event in events if event["event"] == "rollback"]
        pretrained_starts = [start for start in starts if start["step"] == 0 and start["data"]["init_from"]]
        if not pretrained_starts:
            return RunState(fork, rollbacks=rollbacks)
        name = pretrained_starts[-1]["config"]["model"]["init_from"]
        # The prefix "glance " is stored in users' runs. It marks format 1's quick fingerprint of the weights.
        fingerprint = f"glance {pretrained_starts[-1]['data']['init_from']}"
        return RunState(fork, BaseReference(name, fingerprint), [name], rollbacks)

    def write(self, run_dir: Path) -> None:
        """Write the file. A run from random weights with no change of data and no rollback needs none."""
        if self != RunState() or (run_dir / RUN_STATE_FILE).exists():
            content = {"format_version": FORMAT_VERSION} | to_plain(self)
            write_atomically(run_dir / RUN_STATE_FILE, json_bytes(content | {"xxh3_128": own_checksum(content)}))
