"""One job to a folder, also across hosts and containers.

The kernel's lock settles it at once on one machine, and goes with its holder however that dies. Network file systems
keep a folder's lock to each host, so the holder also counts in a file; a count that stands still marks a dead job.
"""

import fcntl
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from llmtrain.errors import Failure, InputError

_BEAT_SECONDS = 0.5
_SECONDS_UNTIL_DEAD = 6
_SECONDS_FOR_AN_EXIT = 10
_RECORD_BYTES = 512


def soon(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lease = folder, folder / ".lock"
        self._descriptor = os.open(folder, os.O_RDONLY)
        self._me = {"token": secrets.token_hex(16), "host": socket.gethostname(), "pid": os.getpid(), "kernel": ""}
        self._released, self.is_lost = threading.Event(), False
        self._beating = threading.Thread(target=self._beat, name="llmtrain-lock", daemon=True)

    def acquire(self) -> None:
        if not soon(self._try_kernel_lock, _SECONDS_FOR_AN_EXIT):
            raise self._in_use()
        if (holder := self._read()) is not None:
            had_our_kernel_lock = self._me["kernel"] and holder.get("kernel") == self._me["kernel"]
            has_changed = not had_our_kernel_lock and soon(lambda: self._read() != holder, _SECONDS_UNTIL_DEAD)
            if has_changed and not soon(lambda: self._read() is None, 2 * _BEAT_SECONDS):
                raise self._in_use()
            self._lease.unlink(missing_ok=True)
        try:
            self._write(0, os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            raise self._in_use() from None
        self._beating.start()

    def confirm(self) -> None:
        """A job that was frozen for long is taken for dead. It must then leave the folder to its successor."""
        if self.is_lost or ((holder := self._read()) and holder.get("token") != self._me["token"]):
            self.is_lost = True
            raise Failure(f"Another job has taken over run.dir={self._folder}, so this one stops without saving.")

    def close(self) -> None:
        self._released.set()
        if self._beating.is_alive():
            self._beating.join(_SECONDS_UNTIL_DEAD)
            with suppress(OSError, Failure):
                self.confirm()
                self._lease.unlink()
        os.close(self._descriptor)

    def _try_kernel_lock(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            boot, status = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.fstat(self._descriptor)
            self._me["kernel"] = f"{boot} {status.st_dev}"
        except BlockingIOError:
            return False
        except OSError:  # This file system has no locks.
            pass
        return True

    def _beat(self) -> None:
        with suppress(Failure):
            for beat in count(1):
                if self._released.wait(_BEAT_SECONDS):
                    return
                with suppress(OSError):
                    self.confirm()
                    self._write(beat, os.O_CREAT)

    def _read(self) -> dict[str, Any] | None:
        """None where there is no holder, and empty where it is just being written."""
        try:
            return dict(json.loads(self._lease.read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            return {}

    def _write(self, beat: int, flags: int) -> None:
        """In place and at one size, which a full disk still allows."""
        with os.fdopen(os.open(self._lease, os.O_WRONLY | flags, 0o666), "wb") as file:
            file.write(json.dumps(self._me | {"beat": beat}).encode().ljust(_RECORD_BYTES))

    def _in_use(self) -> InputError:
        holder = self._read() or {}
        who = f", as process {holder.get('pid')} on {holder['host']}" if "host" in holder else ""
        return InputError(
            f"Another job is running in run.dir={self._folder}{who}. Stop it, or choose another run.name."
        )
