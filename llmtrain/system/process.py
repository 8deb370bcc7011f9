"""What this process may use of its machine. No torch."""

import atexit
import gc
import math
import os
import resource
import shutil
import socket
from contextlib import suppress
from pathlib import Path

from llmtrain.errors import InputError

_MOST_OPEN_FILES = 1 << 20
_FILES_OF_ANY_RANK = 64


def usable_cores() -> int:
    """Within its CPU set, and a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # No such file, or the quota is "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def shared_memory_bytes() -> float:
    return shutil.disk_usage("/dev/shm").total if Path("/dev/shm").is_dir() else math.inf


def raise_file_limit(pid: int = 0) -> None:
    """Raise the soft limit on open files, often 1,024, as far as the hard one allows. By default, this process's."""
    with suppress(OSError, AttributeError):  # Not Linux.
        soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_OPEN_FILES)), hard))


def require_open_files(sockets: int, ranks: int) -> None:
    limit, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], sockets + _FILES_OF_ANY_RANK
    if 0 <= limit < needed:
        raise InputError(
            f"torch needs about {needed:,} open files in a job of {ranks:,} ranks, but the hard limit on node "
            f"{socket.gethostname()} is {limit:,} (ulimit -Hn). Raise it: nofile in /etc/security/limits.conf, "
            "LimitNOFILE for slurmd, or Docker's --ulimit nofile."
        )


def collect_garbage_rarely() -> None:
    """For a process of our own. A full collection walks all the libraries' objects.

    That takes a fifth of the start, holds up every rank when it comes in a step, and delays the exit by seconds.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
