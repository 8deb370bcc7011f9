"""The state of each checkpoint of a run."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from llmtrain.checkpoint.layout import Checkpoint, DamagedError, RemovedError, checkpoint_folders, marker_in, step_of
from llmtrain.errors import InputError
from llmtrain.monitor.events import run_folder


@dataclass(frozen=True)
class CheckpointStatus:
    step: int
    folder: str
    state: str
    """`whole`, `weights only`, `damaged`, `unreadable`, or `incomplete` for a save that never ended."""
    can_resume: bool = False
    problem: str | None = None
    reason: str | None = None
    bytes: int = 0


def inspect_run(path: Path) -> list[CheckpointStatus]:
    """Return the status of each checkpoint of a run, oldest first. `path` may also be a single checkpoint."""
    folders = [path] if marker_in(path) or step_of(path) is not None else checkpoint_folders(path)
    if not (folders and path.exists()):
        run_folder(str(path))  # Raises a clear error, unless this is a run that has not saved yet.
    with ThreadPoolExecutor(4) as threads:
        return list(filter(None, threads.map(_inspect, reversed(folders))))


def _inspect(folder: Path) -> CheckpointStatus | None:
    """Verify one checkpoint. Return None if a running job has removed it meanwhile."""
    step = step_of(folder) or 0
    try:
        checkpoint = Checkpoint.read(folder)
    except DamagedError as error:
        return CheckpointStatus(step, str(folder), "damaged", problem=str(error))
    except InputError as error:
        return CheckpointStatus(step, str(folder), "unreadable", problem=str(error).rstrip("."))
    if checkpoint is None:
        incomplete = CheckpointStatus(step, str(folder), "incomplete", problem="it has no .success file")
        return incomplete if folder.exists() else None
    optimizer_files = checkpoint.optimizer_files if checkpoint.has_optimizer else {}
    records = checkpoint.model_files | optimizer_files
    try:
        problem = checkpoint.damage_among(records)
    except RemovedError:
        return _inspect(folder)
    state = "damaged" if problem else "whole" if optimizer_files else "weights only"
    size = sum(record.size for record in records.values())
    reason = checkpoint.manifest.reason
    return CheckpointStatus(checkpoint.step, str(folder), state, state == "whole", problem, reason, size)
