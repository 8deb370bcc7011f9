"""torch's process groups: starting them, lifting their timeouts for a while, and ending them before Python ends."""

import atexit
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

_NO_TIMEOUT = timedelta(days=365)
_SECONDS_FOR_THREADS = 10
_SECONDS_OF_QUIET = 0.02


def start_group(device: torch.device, store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    atexit.register(_end_groups)


@contextmanager
def without_timeouts() -> Iterator[None]:
    """For the collectives that start within it, in every group, DeepSpeed's too. Something else must notice a hang."""
    groups = list(dist.distributed_c10d._world.pg_map) if dist.is_initialized() else []
    backends = {group._get_backend(device) for group in groups for device in group._device_types}
    with ExitStack() as stack:
        for backend in backends:
            if backend.name() in ("gloo", "nccl"):
                stack.callback(backend.set_timeout, backend.options._timeout)
                backend.set_timeout(_NO_TIMEOUT)
        yield


def _end_groups() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def let_threads_finish() -> None:
    """For the exit. Python ends a thread that asks for the GIL after that, and inside torch this aborts the process.

    Freeing a tensor asks for it, and two kinds of thread free theirs just after they have reported their work done: a
    save's, and gloo's workers. Those outlive `destroy_process_group` while anything, such as DeepSpeed, refers to their
    group, and cannot be joined. But one that has slept throughout a moment when the GIL was free is idle.
    """
    deadline = time.monotonic() + _SECONDS_FOR_THREADS
    for thread in threading.enumerate():
        if thread.name == "llmtrain-save":
            thread.join(1)  # One that is still writing was abandoned by a second Ctrl-C.
    while (before := _gloo_workers()) and time.monotonic() < deadline:
        time.sleep(_SECONDS_OF_QUIET)
        if _gloo_workers() == before and all("State:\tS (sleeping)" in worker for worker in before):
            return


def _gloo_workers() -> list[list[str]]:
    """Each one's state, and how often it has been switched out."""
    workers = []
    for file in sorted(Path("/proc/self/task").glob("*/status")):
        with suppress(OSError):
            if "pt_gloo_runloop" in (status := file.read_text()):
                workers.append([line for line in status.splitlines() if "State:" in line or "ctxt_switches" in line])
    return workers
