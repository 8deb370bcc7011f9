"""`run_state.json`: what decides a run's course but must outlive its checkpoints. See docs/checkpoints.md."""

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
FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunState:
    fork: dict[str, str] | None = None
    """The other run's checkpoint that this one began at: the `path` as given, its `folder`, and its `weights`."""
    base: BaseReference | None = None
    """The weights that step 1 began with."""
    init_from: list[str] = field(default_factory=list)
    """`model.init_from` at that time, as typed and as an absolute path."""
    rollbacks: list[Span] = field(default_factory=list)
    """The batches that each rollback skips."""
    first_phase: list[Phase] = field(default_factory=list)
    """The data that step 1 read, once the run has gone on with other data."""

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "RunState":
        return _ADAPTER.validate_python(plain)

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
        """Format 1 kept this in its event log. None if the run was last started with a later format."""
        starts = [event for event in events if event["event"] == "start"]
        if not starts or starts[-1]["format_version"] > 1:
            return None
        origins = [start["origin"] for start in starts if start["origin"]]
        fork = next((one for one in reversed(origins) if Path(one["folder"]).parent != run_dir.resolve()), None)
        rollbacks = [tuple(event["skipped"]) for event in events if event["event"] == "rollback"]
        if not (
            first := next((one for one in reversed(starts) if one["step"] == 0 and one["data"]["init_from"]), None)
        ):
            return RunState(fork, rollbacks=rollbacks)
        name = first["config"]["model"]["init_from"]
        return RunState(fork, BaseReference(name, f"glance {first['data']['init_from']}"), [name], rollbacks)

    def write(self, run_dir: Path) -> None:
        """A run from random weights that has kept its data and never rolled back needs no file."""
        if self != RunState() or (run_dir / RUN_STATE_FILE).exists():
            content = {"format_version": FORMAT_VERSION} | to_plain(self)
            write_atomically(run_dir / RUN_STATE_FILE, json_bytes(content | {"xxh3_128": own_checksum(content)}))


_ADAPTER = TypeAdapter(RunState)
