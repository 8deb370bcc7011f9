"""A lock that allows one job per run directory, also across hosts and containers.

filelock's lease works on any shared file system, and expires when its holder stops renewing it. The kernel's lock on
the directory covers only one machine, but never expires, so there a suspended job is not mistaken for a dead one.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout, lock_descriptor

from llmtrain.errors import Failure, InputError

_LEASE_SECONDS = 6  # filelock refuses to take over a lease of another duration, so never change this value.
_EXIT_WAIT_SECONDS = 10


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / ".lock"
        self._descriptor = os.open(folder, os.O_RDONLY)
        self._lease = SoftFileLease(
            self._file, lease_duration=_LEASE_SECONDS, heartbeat_interval=_LEASE_SECONDS / 12, thread_local=False
        )

    def acquire(self) -> None:
        if not (wait_until(self._try_kernel_lock, _EXIT_WAIT_SECONDS) and self._try_lease()):
            owner = self._lease.owner
            holder = f", as process {owner.pid} on {owner.hostname.partition('?pidns')[0]}" if owner else ""
            raise InputError(
                f"Another job is running in run.dir={self._folder}{holder}. Stop it, or choose another run.name."
            )

    def confirm(self) -> None:
        """Raise if another job has taken over, which happens when this one was frozen until its lease expired."""
        with suppress(FileNotFoundError):
            if (claim := self._file.read_bytes()) and str(self._lease.token).encode() not in claim:
                raise Failure(f"Another job has taken over run.dir={self._folder}, so this one stops without saving.")

    def keep(self) -> None:
        """Call this at every step. filelock gives up on a lease whose file was deleted or unwritable, so retake it."""
        if self._lease.compromise or not self._lease.is_locked:
            self.confirm()
            with suppress(OSError):
                self._lease.release()
                self._lease.acquire(blocking=False)

    def close(self) -> None:
        with suppress(OSError):
            self._lease.release()
        os.close(self._descriptor)

    def _try_kernel_lock(self) -> bool:
        with suppress(OSError):  # Some file systems have no locks.
            return lock_descriptor(self._descriptor, blocking=False)
        return True

    def _try_lease(self) -> bool:
        renewed_at = self._renewed_at()
        with suppress(Timeout):
            self._lease.acquire(timeout=_LEASE_SECONDS + 1)
        # filelock takes over neither an empty file, which a power cut can leave, nor any file on a full disk.
        if not self._lease.is_locked and self._renewed_at() == renewed_at:
            self._lease.force_break()
            with suppress(Timeout):
                self._lease.acquire(blocking=False)
        return self._lease.is_locked

    def _renewed_at(self) -> int | None:
        with suppress(FileNotFoundError):
            return self._file.stat().st_mtime_ns
        return None
