"""This process: its limits on cores and open files, its garbage collector, and the signals that ask it to stop."""

import atexit
import gc
import math
import os
import resource
import shutil
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmtrain.errors import InputError

_MAX_OPEN_FILES = 1 << 20
_BASE_FILES_PER_RANK = 64


def usable_cores() -> int:
    """Return the number of cores that the CPU affinity and the container's quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # No such file, or the quota is "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def shared_memory_bytes() -> float:
    return shutil.disk_usage("/dev/shm").total if Path("/dev/shm").is_dir() else math.inf


def raise_file_limit(pid: int = 0) -> None:
    """Raise a process's soft limit on open files, often 1,024, towards the hard limit. Pid 0 is this process."""
    with suppress(OSError, AttributeError):  # Not Linux.
        soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))


def require_open_files(sockets: int, ranks: int) -> None:
    limit, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], sockets + _BASE_FILES_PER_RANK
    if 0 <= limit < needed:
        raise InputError(
            f"torch needs about {needed:,} open files in a job of {ranks:,} ranks, but the hard limit on node "
            f"{socket.gethostname()} is {limit:,} (ulimit -Hn). Raise it: nofile in /etc/security/limits.conf, "
            "LimitNOFILE for slurmd, or Docker's --ulimit nofile."
        )


def collect_garbage_rarely() -> None:
    """Call this only in llmtrain's own process. Full collections take a fifth of start-up, and stall ranks mid-step."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)  # A last collection would delay the exit.


_last_actions: list[Callable[[], None]] = []


@contextmanager
def on_abrupt_exit(action: Callable[[], None]) -> Iterator[None]:
    """Within the block, have `run_last_actions` call `action`."""
    _last_actions.append(action)
    try:
        yield
    finally:
        _last_actions.remove(action)


def run_last_actions() -> None:
    """Call this before `os._exit`. Each action gets a second, since it may hang on whatever ends the job."""
    for action in list(_last_actions):
        thread = threading.Thread(target=action, daemon=True)
        thread.start()
        thread.join(1)


STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


@contextmanager
def handling_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Call `handle` on a stop signal. This does nothing outside the main thread, where Python allows no handlers."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda number, _: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
