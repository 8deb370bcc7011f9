"""Claims `run.dir`, checking that it is writable, shared by all ranks and not in use, and manages the files in it."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import yaml

from llmtrain.checkpoint.layout import Checkpoint
from llmtrain.checkpoint.starting_points import STARTING_POINTS
from llmtrain.config.schema import Config
from llmtrain.config.validation import to_plain
from llmtrain.distributed.world import World
from llmtrain.errors import Failure, InputError, first_line
from llmtrain.monitor.events import EVENTS_FILE, read_lines
from llmtrain.monitor.metrics import ABANDONED_FILE, METRICS_FILE
from llmtrain.run_dir.lock import FolderLock, wait_until
from llmtrain.run_dir.state import RUN_STATE_FILE
from llmtrain.storage.files import backup_name, write_atomically
from llmtrain.system.console import logger

_CONFIG_FILE = "config.yaml"
_CONFIG_HEADER = b"# The resolved configuration, as llmtrain last started this run.\n"
_CHECKPOINT_FILES = ("job_*_ckpt_*", "*.rank-*.opt", RUN_STATE_FILE, STARTING_POINTS)
_LOG_FILES = ("metrics*.jsonl", EVENTS_FILE, _CONFIG_FILE, "hang.rank-*.txt", "profiles", "tensorboard")
_PROBE_WAIT_SECONDS = 10


@contextmanager
def claim_run_dir(run_dir: Path, world: World) -> Iterator[FolderLock | None]:
    """Claim the directory for this job. Rank 0 gets the lock, and the other ranks get None."""
    with ExitStack() as stack:
        lock = None
        with world.fail_together(), writing_to(run_dir):
            if world.is_rank0:
                created = [folder for folder in (run_dir, *run_dir.parents) if not folder.exists()]
                stack.callback(_remove_if_empty, created)  # A run that was refused leaves nothing behind.
                run_dir.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(closing(FolderLock(run_dir)))
                lock.acquire()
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
    content = yaml.safe_dump(to_plain(config), sort_keys=False, allow_unicode=True)
    write_atomically(path, _CONFIG_HEADER + content.encode())


def refuse_foreign_logs(run_dir: Path) -> None:
    """Raise if another program wrote a file named like one of our logs, which a run appends to and truncates."""
    for name in (METRICS_FILE, ABANDONED_FILE, EVENTS_FILE):
        path = run_dir / name
        if path.is_file() and not _is_our_log(path):
            raise InputError(f"{path} was not written by llmtrain, and a run would change it. Choose another run.dir.")


def _is_our_log(path: Path) -> bool:
    if line := next(read_lines(path), None):
        signatures = {"format_version", "event"}, {"tokens_per_s", "grad_norm", "mfu"}, {"val_loss"}
        return any(keys <= line.keys() for keys in signatures)
    with path.open("rb") as file:  # A kill or a full disk can cut off even the first line.
        start = file.read(6)
    return b'{"step'.startswith(start) or b'{"form'.startswith(start)


def relocated_checkpoint(checkpoint: Checkpoint, run_dir: Path, backup: Path | None) -> Checkpoint:
    """Return the checkpoint at its new location, if `move_run_aside` has just moved it."""
    if backup and not checkpoint.folder.exists() and checkpoint.folder.resolve().is_relative_to(run_dir.resolve()):
        return Checkpoint(backup / checkpoint.folder.resolve().relative_to(run_dir.resolve()), checkpoint.manifest)
    return checkpoint


def move_run_aside(run_dir: Path) -> Path | None:
    """Move the old run's files to a backup. The folder stays, as it may be a mount point or hold the user's data."""
    run_dir = run_dir.resolve()
    files = [path for pattern in _CHECKPOINT_FILES + _LOG_FILES for path in run_dir.glob(pattern)]
    if not files:
        return None
    parent_is_usable = not run_dir.is_mount() and os.access(run_dir.parent, os.W_OK)
    backup = backup_name(run_dir if parent_is_usable else run_dir / run_dir.name)
    backup.mkdir()
    for path in files:
        path.rename(backup / path.name)
    logger.info(f"Moved the old run aside, to {backup}.")
    return backup


def _remove_if_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _check_shared(run_dir: Path, world: World) -> None:
    def write_probe() -> str:
        with writing_to(run_dir):
            return Path(stack.enter_context(NamedTemporaryFile(prefix=".probe-", dir=run_dir)).name).name

    with ExitStack() as stack:
        probe = run_dir / world.run_on_rank0(write_probe)
        with world.fail_together():
            # List the folder, because a network file system caches failed lookups of a name.
            if not wait_until(lambda: probe in run_dir.glob(".probe-*"), _PROBE_WAIT_SECONDS):
                raise InputError(
                    f"run.dir={run_dir} is not the folder that rank 0 sees there. Every node reads and writes "
                    "checkpoints, so put run.dir on a file system that all share, under the same path."
                )
