"""Claiming `run.dir`: it is writable, every rank sees the same one, and no other job is using it."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import yaml

from llmtrain.checkpoint.layout import Checkpoint
from llmtrain.checkpoint.starting_points import STARTING_POINTS
from llmtrain.config.schema import Config
from llmtrain.config.validation import to_plain
from llmtrain.distributed.world import World
from llmtrain.errors import Failure, InputError, first_line
from llmtrain.monitor.events import EVENTS_FILE, read_lines
from llmtrain.monitor.metrics import ABANDONED_FILE, METRICS_FILE
from llmtrain.run_dir.lock import FolderLock, soon
from llmtrain.run_dir.state import RUN_STATE_FILE
from llmtrain.storage.files import backup_name, write_atomically
from llmtrain.system.log import logger

_CONFIG_FILE = "config.yaml"
_CONFIG_HEADER = b"# The resolved configuration, as llmtrain last started this run.\n"
_RUN_FILES = (
    "job_*_ckpt_*",
    "*.rank-*.opt",
    "metrics*.jsonl",
    EVENTS_FILE,
    _CONFIG_FILE,
    RUN_STATE_FILE,
    STARTING_POINTS,
    "hang.rank-*.txt",
    "profiles",
    "tensorboard",
)
_PATIENCE_SECONDS = 10


@contextmanager
def claimed(run_dir: Path, world: World) -> Iterator[FolderLock | None]:
    """The first rank gets the lock."""
    with ExitStack() as stack:
        with world.fail_together():
            lock = stack.enter_context(_locked(run_dir)) if world.is_rank0 else None
        if world.size > 1:
            _check_shared(run_dir, world)
        yield lock


@contextmanager
def writing_to(run_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise Failure(
                f"Cannot write to run.dir={run_dir}: {first_line(error)}. Make room, and run the same command again."
            ) from None
        raise InputError(f"Cannot write to run.dir={run_dir}: {first_line(error)}. Choose a writable folder.") from None


def write_config(config: Config) -> None:
    path = Path(config.run.dir) / _CONFIG_FILE
    if path.exists() and not path.read_bytes().startswith(_CONFIG_HEADER):
        path.rename(backup_name(path, ".yaml"))
    write_atomically(
        path, _CONFIG_HEADER + yaml.safe_dump(to_plain(config), sort_keys=False, allow_unicode=True).encode()
    )


def refuse_foreign_logs(run_dir: Path) -> None:
    """A run appends to these files, and a resume cuts them back."""
    for name in (METRICS_FILE, ABANDONED_FILE, EVENTS_FILE):
        if not (path := run_dir / name).is_file() or path.stat().st_size == 0:
            continue
        marks = {"format_version", "event"}, {"tokens_per_s", "grad_norm", "mfu"}, {"val_loss"}
        line = next(read_lines(path), None)
        with path.open("rb") as file:  # A kill or a full disk can tear even the first line.
            is_torn = line is None and file.read(6) in (
                start[:size] for start in (b'{"step', b'{"form') for size in range(7)
            )
        if not (is_torn or any(mark <= (line or {}).keys() for mark in marks)):
            raise InputError(f"{path} was not written by llmtrain, and a run would change it. Choose another run.dir.")


def after_move(checkpoint: Checkpoint, run_dir: Path, backup: Path | None) -> Checkpoint:
    """A run may start from the very checkpoint that `move_run_aside` has just moved."""
    if backup and not checkpoint.folder.exists() and checkpoint.folder.resolve().is_relative_to(run_dir.resolve()):
        return Checkpoint(backup / checkpoint.folder.resolve().relative_to(run_dir.resolve()), checkpoint.manifest)
    return checkpoint


def move_run_aside(run_dir: Path) -> Path | None:
    """Move the old run's files, not the folder: that may be a mount point, or hold the user's data too."""
    run_dir = run_dir.resolve()
    files = [path for pattern in _RUN_FILES for path in run_dir.glob(pattern)]
    if not files:
        return None
    can_go_beside = not run_dir.is_mount() and os.access(run_dir.parent, os.W_OK)
    backup = backup_name(run_dir if can_go_beside else run_dir / run_dir.name)
    backup.mkdir()
    for path in files:
        path.rename(backup / path.name)
    logger.info(f"Moved the old run aside, to {backup}.")
    return backup


@contextmanager
def _locked(run_dir: Path) -> Iterator[FolderLock]:
    created = [folder for folder in (run_dir, *run_dir.parents) if not folder.exists()]
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, created)  # A run that was refused leaves nothing behind.
        with writing_to(run_dir):
            run_dir.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(closing(FolderLock(run_dir)))
            lock.acquire()
        yield lock


def _remove_if_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _check_shared(run_dir: Path, world: World) -> None:
    def leave_mark() -> str:
        with writing_to(run_dir):
            (run_dir / (name := f".probe-{secrets.token_hex(8)}")).touch()
        return name

    mark = run_dir / world.run_on_rank0(leave_mark)
    try:
        with world.fail_together():
            # A listing, since a network file system remembers that a name did not exist.
            if not soon(lambda: mark in run_dir.glob(".probe-*"), _PATIENCE_SECONDS):
                raise InputError(
                    f"run.dir={run_dir} is not the folder that rank 0 sees there. Every node reads and writes "
                    "checkpoints, so put run.dir on a file system that all share, under the same path."
                )
    finally:
        if world.is_rank0:
            mark.unlink()
