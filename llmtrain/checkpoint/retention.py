"""Which checkpoints stay, and how the others are removed or moved aside. Only the first rank calls these."""

import shutil
from contextlib import suppress
from pathlib import Path

from llmtrain.checkpoint.layout import (
    OPTIMIZER_FILE,
    Checkpoint,
    DamagedError,
    Reason,
    checkpoint_folders,
    marker_in,
    step_of,
)
from llmtrain.config.schema import CheckpointConfig
from llmtrain.console import say
from llmtrain.files import backup_name, listing

TIMED_SAVES_KEPT = 2


def apply_retention(run_dir: Path, config: CheckpointConfig, doubtful_from: int | None = None) -> None:
    """After a save. Milestones stay, and so does the newest checkpoint that can resume: of all, and before a doubt."""
    found = []
    for folder in checkpoint_folders(run_dir):
        with suppress(DamagedError):
            if checkpoint := Checkpoint.read(folder):
                found.append(checkpoint)
    can_resume = [checkpoint for checkpoint in found if checkpoint.has_optimizer]
    needed = can_resume[:1] + [checkpoint for checkpoint in can_resume if checkpoint.step < (doubtful_from or 0)][:1]
    ordinary = [c for c in found if c.manifest.reason != Reason.MILESTONE and c.step not in config.milestones]

    timed = [checkpoint for checkpoint in ordinary if checkpoint.manifest.reason.is_unplanned]
    by_steps = [checkpoint for checkpoint in ordinary if not checkpoint.manifest.reason.is_unplanned]
    for checkpoint in timed[TIMED_SAVES_KEPT:] + (by_steps[config.keep :] if config.keep else []):
        if checkpoint not in needed:
            # The manifest goes first: a kill after this leaves a partial save, which the next start clears.
            checkpoint.file(".success").unlink()
            shutil.rmtree(checkpoint.folder, ignore_errors=True)
            _remove_optimizer(checkpoint)

    resumable = [checkpoint for checkpoint in ordinary if checkpoint.has_optimizer]
    for checkpoint in resumable[config.keep_optimizer :]:
        if checkpoint not in needed:
            _remove_optimizer(checkpoint)


def clear_partial_saves(run_dir: Path) -> None:
    """Remove what a killed save or removal left behind."""
    for folder in checkpoint_folders(run_dir):
        if marker_in(folder) is None:
            say(f"Clearing {folder.name}, a save that never completed.")
            shutil.rmtree(folder)
    # A folder that the user has renamed still owns its `.opt` files.
    folders = [path for path in run_dir.iterdir() if "_bak_" not in path.name]
    owners = {marker.stem for folder in folders for marker in listing(folder, "*.success")}
    for path in list(run_dir.iterdir()):
        is_temporary = path.name.startswith(".") and path.suffix == ".tmp" and step_of(Path(path.stem[1:])) is not None
        if is_temporary and path.is_dir():
            say(f"Clearing {path.name}, a save that never completed.")
            shutil.rmtree(path)
        elif is_temporary or (OPTIMIZER_FILE.fullmatch(path.name) and path.name.rpartition(".rank-")[0] not in owners):
            path.unlink()


def move_step_aside(run_dir: Path, step: int) -> None:
    """Rename whatever checkpoint has that step, under any job id. Nothing whole is ever overwritten."""
    for folder in checkpoint_folders(run_dir):
        if step_of(folder) == step:
            backup = backup_name(folder)
            mark = backup.name.removeprefix(folder.name)
            folder.rename(backup)  # First: after a kill, a folder without its `.opt` files would bar the resume.
            for path in list(run_dir.glob(f"*-{step}.rank-*.opt")):
                if OPTIMIZER_FILE.fullmatch(path.name):
                    path.rename(path.with_name(f"{path.stem}{mark}.opt"))
            say(f"Moved {folder.name} aside, to {backup.name}.")


def _remove_optimizer(checkpoint: Checkpoint) -> None:
    for path in checkpoint.optimizer_files:
        path.unlink(missing_ok=True)
