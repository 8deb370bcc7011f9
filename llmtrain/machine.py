"""What this process may use of its machine. No torch."""

import math
import os
import shutil
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """Within its CPU set, and a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # No such file, or the quota is "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def shared_memory_bytes() -> float:
    return shutil.disk_usage("/dev/shm").total if Path("/dev/shm").is_dir() else math.inf
