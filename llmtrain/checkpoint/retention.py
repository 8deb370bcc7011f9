"""Which checkpoints are kept, and how the others are removed or moved aside. Only rank 0 calls these."""

import shutil
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from llmtrain.checkpoint.layout import Checkpoint, DamagedError, Reason, checkpoint_folders, marker_in, step_of
from llmtrain.config.schema import CheckpointConfig
from llmtrain.errors import InputError
from llmtrain.storage.files import backup_name, read_json_object, safe_glob, temporary_name
from llmtrain.system.console import logger

TIMED_SAVES_KEPT = 2


class Retention:
    """Tracks a run's checkpoints. The folder is listed only once, so that saves do not slow down as they pile up."""

    def __init__(self, run_dir: Path, config: CheckpointConfig, steps_done: int, milestones: Collection[int]) -> None:
        self._config, self._milestones = config, set(milestones)
        # Each queue has the oldest first. `_resumable` includes the milestones, and `_optimizers` does not.
        self._timed: deque[Checkpoint] = deque()
        self._by_steps: deque[Checkpoint] = deque()
        self._optimizers: deque[Checkpoint] = deque()
        self._resumable: deque[Checkpoint] = deque()
        self._leftovers = {step: paths for step, paths in _paths_by_step(run_dir).items() if step > steps_done}
        """The files that an earlier job of this run saved at steps that this job has not reached yet."""
        for folder in reversed(checkpoint_folders(run_dir)):
            with suppress(DamagedError):
                if (checkpoint := Checkpoint.read(folder)) and checkpoint.step <= steps_done:
                    self.add(checkpoint)

    def make_way_for(self, new: Checkpoint) -> None:
        """Move aside old files of this step, and any later checkpoint, which would be mistaken for the newest."""
        in_the_way = {path for path in (new.folder, *new.optimizer_files) if path.exists()}
        _move_aside(in_the_way.union(self._leftovers.pop(new.step, ())))
        for step in [step for step in self._leftovers if step > new.step]:
            if any(path.is_dir() for path in self._leftovers[step]):
                _move_aside(self._leftovers.pop(step))

    def add(self, checkpoint: Checkpoint) -> None:
        reason = checkpoint.manifest.reason
        if can_resume := checkpoint.has_optimizer:
            self._resumable.append(checkpoint)
        if reason != Reason.MILESTONE and checkpoint.step not in self._milestones:
            (self._timed if reason.is_unplanned else self._by_steps).append(checkpoint)
            self._optimizers.extend([checkpoint] * can_resume)

    def apply(self, suspect_from: int | None = None) -> None:
        """Remove old checkpoints. The newest resumable one stays, and so does the newest before `suspect_from`."""
        needed = [self._newest_resumable(None), self._newest_resumable(suspect_from)]
        removed = _take_oldest(self._timed, TIMED_SAVES_KEPT, needed)
        removed += _take_oldest(self._by_steps, self._config.keep or len(self._by_steps), needed)
        for checkpoint in removed:
            self._remove_optimizer(checkpoint, and_model=True)
        for checkpoint in _take_oldest(self._optimizers, self._config.keep_optimizer, needed):
            self._remove_optimizer(checkpoint, and_model=False)

    def _newest_resumable(self, before: int | None) -> Checkpoint | None:
        """This checks the disk, since the user may have moved a checkpoint away."""
        earlier = (one for one in reversed(self._resumable) if before is None or one.step < before)
        return next((one for one in earlier if one.has_optimizer and marker_in(one.folder)), None)

    def _remove_optimizer(self, checkpoint: Checkpoint, *, and_model: bool) -> None:
        for checkpoints in (self._optimizers, self._resumable):
            with suppress(ValueError):
                checkpoints.remove(checkpoint)
        if marker_in(checkpoint.folder) is None:  # The user has moved it, and may still want its `.opt` files.
            return
        if and_model:  # The manifest goes first: a kill after this leaves a partial save, which the next start clears.
            checkpoint.file(".success").unlink()
        for path in checkpoint.optimizer_files:
            path.unlink(missing_ok=True)
        if and_model:
            _remove_folder(checkpoint.folder)


def _take_oldest(checkpoints: deque[Checkpoint], keep: int, needed: list[Checkpoint | None]) -> list[Checkpoint]:
    """Remove from the queue, and return, all but the newest `keep` and those that are needed."""
    oldest = [checkpoints.popleft() for _ in range(len(checkpoints) - keep)]
    checkpoints.extendleft(one for one in reversed(oldest) if one in needed)
    return [one for one in oldest if one not in needed]


def clear_partial_saves(run_dir: Path) -> None:
    """Remove what a killed save or removal left behind.

    A save creates its folder before its `.opt` files, and a removal deletes it after them. So an `.opt` file without a
    folder belongs to a checkpoint that the user has moved, and it stays.
    """
    for paths in _paths_by_step(run_dir).values():
        folders = [path for path in paths if path.is_dir()]
        partial = [folder for folder in folders if marker_in(folder) is None and _is_ours(folder)]
        for path in [path for path in paths if path not in folders] if partial and partial == folders else []:
            path.unlink()
        for folder in partial:
            logger.info(f"Clearing {folder.name}, a save that never completed.")
            _remove_folder(folder)
    for path in safe_glob(run_dir, ".*.tmp"):
        if step_of(Path(path.stem[1:])) is not None and path.is_dir():
            logger.info(f"Clearing {path.name}, a save that never completed.")
            shutil.rmtree(path)
        elif step_of(Path(path.stem[1:])) is not None:
            path.unlink()


def move_steps_aside(run_dir: Path, steps: Collection[int]) -> None:
    """Rename whatever checkpoints have those steps, under any job id, the newest first."""
    by_step = _paths_by_step(run_dir)
    for step in sorted(by_step.keys() & set(steps), reverse=True):
        _move_aside(by_step[step])


def _paths_by_step(run_dir: Path) -> dict[int, list[Path]]:
    """The checkpoints' folders and `.opt` files."""
    by_step = defaultdict(list)
    for path in sorted(safe_glob(run_dir, "[!.]*")):
        if (step := step_of(path)) is not None and path.is_dir() != (path.suffix == ".opt"):
            by_step[step].append(path)
    return by_step


def _move_aside(paths: Iterable[Path]) -> None:
    """Rename one step's files. The folder goes first, since one without its `.opt` files would block a resume."""
    mark = None
    for path in sorted((path for path in paths if path.exists()), key=lambda path: (path.is_file(), path)):
        suffix = ".opt" * path.is_file()
        stem = path.name.removesuffix(suffix)
        backup = path.with_name(f"{stem}{mark}{suffix}") if mark else None
        if backup is None or backup.exists():
            backup = backup_name(path, suffix)
            mark = backup.name.removeprefix(stem).removesuffix(suffix)
        path.rename(backup)
        if not suffix:
            logger.info(f"Moved {path.name} aside, to {backup.name}.")


def _is_ours(folder: Path) -> bool:
    """Whether llmtrain wrote the folder. Other trainers use the same names."""
    with suppress(InputError):
        return "format_version" in read_json_object(folder / "config.json")
    return not any(folder.iterdir())


def _remove_folder(folder: Path) -> None:
    """Rename the folder first, so that after a kill its remains are recognised as ours."""
    shutil.rmtree(temporary_name(folder), ignore_errors=True)
    shutil.rmtree(folder.rename(temporary_name(folder)), ignore_errors=True)
