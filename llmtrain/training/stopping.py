"""Unplanned reasons to stop or save: a signal, a launcher's exit, the stop file, the time limit and the save timer."""

import math
import os
import signal
import time
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from llmtrain.checkpoint.layout import Reason
from llmtrain.config.schema import Config
from llmtrain.run_dir.lock import FolderLock
from llmtrain.system.process import handling_stop_signals
from llmtrain.system.rank_info import started_as_rank

STOP_FILES = ("STOP", "stop")
# One Ctrl-C can reach a rank twice, from the terminal and from its launcher.
_DUPLICATE_SIGNAL_SECONDS = 2.0
_SECONDS_TO_EXIT = 2.0


@cache
def launchers() -> dict[psutil.Process, int]:
    """Map this process, and DeepSpeed's per-node launcher above it, to their parents' ids at the first call.

    Only Python parents count as launchers. A shell that started a rank may exit without wanting it to stop.
    """
    found: dict[psutil.Process, int] = {}
    with suppress(psutil.Error):
        if started_as_rank() and "python" in (parent := psutil.Process(os.getppid())).exe():
            found[psutil.Process()] = parent.pid
            if "deepspeed.launcher.launch" in parent.cmdline():
                found[parent] = parent.ppid()
    return found


def _launcher_has_exited() -> bool:
    """A launcher that is killed forwards no signal, and `deepspeed` never forwards one."""
    try:
        return any(process.ppid() != parent for process, parent in launchers().items())
    except psutil.Error:
        return True


class StopSignals:
    """Records stop signals from the first step until the result is printed, including during a rollback."""

    def __init__(self) -> None:
        self._handlers = ExitStack()
        self.first_at: float | None = None

    def listen(self) -> None:
        self._handlers.enter_context(handling_stop_signals(self._on_signal))

    def close(self) -> None:
        self._handlers.close()

    def _on_signal(self, number: int) -> None:
        if self.first_at is None:
            self.first_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.first_at > _DUPLICATE_SIGNAL_SECONDS:
            raise KeyboardInterrupt


class Requests(NamedTuple):
    """What a rank asks for after a step."""

    must_pause: bool
    """A signal has come, the launcher has exited, or the time limit is near."""
    has_stop_file: bool
    has_bad_data: bool
    save_is_due: bool

    @property
    def ends_the_run(self) -> bool:
        return self.must_pause or self.has_stop_file or self.has_bad_data

    @property
    def reason_to_save(self) -> Reason | None:
        if self.ends_the_run:
            return Reason.STOP
        return Reason.TIME if self.save_is_due else None


class StopConditions:
    def __init__(self, config: Config, started_at: float, signals: StopSignals, lock: FolderLock | None) -> None:
        """Only the rank that holds the lock on `run.dir` looks for the stop file."""
        self._save_interval = 60 * config.checkpoint.every_minutes
        self._deadline = started_at + 60 * (config.train.max_minutes or math.inf)
        self._stop_files = [Path(config.run.dir, name) for name in STOP_FILES if lock]
        self._signals, self._lock = signals, lock
        self._last_save = time.monotonic()
        self._last_step: float | None = None
        self._longest_step = 0.0

    def poll(self, save_seconds: float, *, has_bad_data: bool) -> Requests:
        """Call this once per step. It raises if another job has taken over `run.dir`."""
        if self._lock:
            self._lock.keep()
        now = time.time()
        self._longest_step, self._last_step = max(self._longest_step, now - (self._last_step or now)), now
        # Before the time limit, there must be time for a save in progress, one more step and a last save.
        is_late = now + self._longest_step + 2 * save_seconds + _SECONDS_TO_EXIT > self._deadline
        return Requests(
            must_pause=is_late or self._signals.first_at is not None or _launcher_has_exited(),
            has_stop_file=any(path.is_file() for path in self._stop_files),
            has_bad_data=has_bad_data,
            save_is_due=0 < self._save_interval <= time.monotonic() - self._last_save,
        )

    def remove_stop_file(self) -> None:
        for path in self._stop_files:
            with suppress(OSError):
                path.unlink()

    def restart_save_timer(self) -> None:
        self._last_save = time.monotonic()
