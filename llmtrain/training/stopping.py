"""Requests from outside the plan: signals, a lost launcher, and saves by the clock."""

import os
import signal
import time
from contextlib import suppress

import psutil

from llmtrain.placement import started_as_rank

# One Ctrl-C can reach a rank twice, from the terminal and from its launcher.
_SECONDS_TO_INSIST = 2.0


def _launcher_pid() -> int | None:
    """Launchers are Python programs. A shell that started a rank by hand may end without meaning anything by it."""
    with suppress(psutil.Error):
        if started_as_rank() and "python" in psutil.Process(os.getppid()).exe():
            return os.getppid()
    return None


class Interruptions:
    def __init__(self, minutes_between_saves: float) -> None:
        self._interval = 60 * minutes_between_saves
        self._last_save = time.monotonic()
        self._signalled_at: float | None = None
        self._launcher = _launcher_pid()

    @property
    def stop_requested(self) -> bool:
        # A launcher that was killed has passed no signal on.
        return self._signalled_at is not None or self._launcher not in (None, os.getppid())

    @property
    def save_is_due(self) -> bool:
        return 0 < self._interval <= time.monotonic() - self._last_save

    def note_save(self) -> None:
        self._last_save = time.monotonic()

    def on_signal(self, number: int) -> None:
        if self._signalled_at is None:
            self._signalled_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > _SECONDS_TO_INSIST:
            raise KeyboardInterrupt
