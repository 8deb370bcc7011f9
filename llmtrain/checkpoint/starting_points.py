"""Hard links to the checkpoints that a run started from, so that another run's retention cannot delete them."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from llmtrain.checkpoint.layout import Checkpoint
from llmtrain.checkpoint.state import BaseReference
from llmtrain.storage.files import sync_folder, temporary_name
from llmtrain.system.console import format_bytes, logger

STARTING_POINTS = "starting_points"


def kept_folder(run_dir: Path, weights_checksum: str) -> Path:
    return run_dir.resolve() / STARTING_POINTS / weights_checksum[:12] / "checkpoint"


def has_starting_points(run_dir: Path) -> bool:
    return any(run_dir.glob(f"{STARTING_POINTS}/*/checkpoint"))


def locate_base(base: BaseReference, near: Path) -> str:
    """Find a base model. `near` is a checkpoint of the run that depends on it; that run's folder may have moved."""
    if base.kept is None:
        return base.name
    inside_a_run = Path(*Path(base.kept).parts[-3:])
    places = [*(folder / inside_a_run for folder in near.resolve().parents[:3]), Path(base.kept)]
    return next((str(place) for place in places if place.is_dir()), base.name)


def link_starting_point(run_dir: Path, checkpoint: Checkpoint, *, with_optimizer: bool) -> None:
    """Link a checkpoint into `run_dir` atomically. Across file systems, its files are copied."""
    kept = Checkpoint(kept_folder(run_dir, checkpoint.weights_checksum), checkpoint.manifest)
    scratch, is_new = temporary_name(kept.folder), not kept.folder.is_dir()
    sources = [*checkpoint.model_files, checkpoint.file(".success")] if is_new else []
    targets = {source: scratch / source.relative_to(checkpoint.folder) for source in sources}
    if with_optimizer:
        targets |= dict(zip(checkpoint.optimizer_files, kept.optimizer_files, strict=True))
    try:
        with checkpoint.being_read(of_optimizer=with_optimizer):
            for source, target in targets.items():
                _link_or_copy(source, target)
        if is_new:
            scratch.rename(kept.folder)
            sync_folder(kept.folder.parent)
    finally:
        if not kept.folder.is_dir():
            shutil.rmtree(kept.folder.parent, ignore_errors=True)
            with suppress(OSError):
                kept.folder.parents[1].rmdir()


def _link_or_copy(source: Path, target: Path) -> None:
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        if (size := source.stat().st_size) >= 1 << 30:
            logger.info(f"Copying {source} ({format_bytes(size)}) into run.dir, since it cannot be linked there.")
        with source.open("rb") as original, temporary_name(target).open("wb") as copy:
            shutil.copyfileobj(original, copy)
            copy.flush()
            os.fsync(copy.fileno())
        temporary_name(target).rename(target)
