"""Starts torch's process groups, suspends their timeouts, and shuts them down before Python exits."""

import atexit
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

LONG_TIMEOUT = timedelta(days=365)
_THREAD_WAIT_SECONDS = 10
_IDLE_SECONDS = 0.02


def start_group(device: torch.device, store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    atexit.register(_destroy_groups)


@contextmanager
def without_timeouts() -> Iterator[None]:
    """Suspend the timeouts of all process groups, DeepSpeed's too. The caller must detect hangs in another way."""
    groups = list(dist.distributed_c10d._world.pg_map) if dist.is_initialized() else []
    backends = {group._get_backend(device) for group in groups for device in group._device_types}
    with ExitStack() as stack:
        for backend in backends:
            if backend.name() in ("gloo", "nccl"):
                stack.callback(backend.set_timeout, backend.options._timeout)
                backend.set_timeout(LONG_TIMEOUT)
        yield


def _destroy_groups() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def wait_for_threads() -> None:
    """Wait at exit for threads that may still be freeing a tensor, which needs the GIL.

    Python kills a thread that asks for the GIL during shutdown, and inside torch that aborts the process. The save
    thread and gloo's workers free tensors just after reporting their work done. The workers cannot be joined, and
    outlive `destroy_process_group` while anything, such as DeepSpeed, refers to their group. So a worker counts as
    idle once it has slept through an interval in which the GIL was free.
    """
    deadline = time.monotonic() + _THREAD_WAIT_SECONDS
    for thread in threading.enumerate():
        if thread.name == "llmtrain-save":
            thread.join(1)  # One that is still writing was abandoned by a second Ctrl-C.
    while (before := _gloo_worker_states()) and time.monotonic() < deadline:
        time.sleep(_IDLE_SECONDS)
        if _gloo_worker_states() == before and all("State:\tS (sleeping)" in worker for worker in before):
            return


def _gloo_worker_states() -> list[list[str]]:
    workers = []
    for file in sorted(Path("/proc/self/task").glob("*/status")):
        with suppress(OSError):
            if "pt_gloo_runloop" in (status := file.read_text()):
                workers.append([line for line in status.splitlines() if "State:" in line or "ctxt_switches" in line])
    return workers
