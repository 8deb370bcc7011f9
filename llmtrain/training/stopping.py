"""Requests from outside the plan: signals, a lost launcher, the stop file, the time limit, and saves by the clock."""

import math
import os
import signal
import time
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import psutil

from llmtrain.config.schema import Config
from llmtrain.system.rank_info import started_as_rank
from llmtrain.system.signals import handling_stop_signals

STOP_FILES = ("STOP", "stop")
# One Ctrl-C can reach a rank twice, from the terminal and from its launcher.
_SECONDS_TO_INSIST = 2.0
_SECONDS_TO_EXIT = 2.0


@cache
def launchers() -> dict[psutil.Process, int]:
    """This process and DeepSpeed's starter above it, each with the launcher that is its parent at the first call.

    Launchers are Python programs. A shell that started a rank by hand may end without meaning anything by it.
    """
    found: dict[psutil.Process, int] = {}
    with suppress(psutil.Error):
        if started_as_rank() and "python" in (parent := psutil.Process(os.getppid())).exe():
            found[psutil.Process()] = parent.pid
            if "deepspeed.launcher.launch" in parent.cmdline():
                found[parent] = parent.ppid()
    return found


def _launcher_is_lost() -> bool:
    """One that was killed has passed no signal on, and `deepspeed` never does."""
    try:
        return any(process.ppid() != parent for process, parent in launchers().items())
    except psutil.Error:
        return True


class StopSignals:
    """From the first step until the outcome is told, so that none is lost in a rollback or cuts a report short."""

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
        elif number == signal.SIGINT and time.monotonic() - self.first_at > _SECONDS_TO_INSIST:
            raise KeyboardInterrupt


class StopConditions:
    def __init__(self, config: Config, started_at: float, signals: StopSignals, *, reads_stop_file: bool) -> None:
        self._interval = 60 * config.checkpoint.every_minutes
        self._deadline = started_at + 60 * (config.train.max_minutes or math.inf)
        self._stop_files = [Path(config.run.dir, name) for name in STOP_FILES if reads_stop_file]
        self._last_save = time.monotonic()
        self._last_step: float | None = None
        self._longest_step = 0.0
        self._signals = signals

    def must_pause(self, save_seconds: float) -> bool:
        """Asked once a step. Before the time limit there must be room for a save under way, a step and a last save."""
        now = time.time()
        self._longest_step, self._last_step = max(self._longest_step, now - (self._last_step or now)), now
        is_late = now + self._longest_step + 2 * save_seconds + _SECONDS_TO_EXIT > self._deadline
        return is_late or self._signals.first_at is not None or _launcher_is_lost()

    @property
    def has_stop_file(self) -> bool:
        return any(path.is_file() for path in self._stop_files)

    def remove_stop_file(self) -> None:
        for path in self._stop_files:
            with suppress(OSError):
                path.unlink()

    @property
    def save_is_due(self) -> bool:
        return 0 < self._interval <= time.monotonic() - self._last_save

    def note_save(self) -> None:
        self._last_save = time.monotonic()
