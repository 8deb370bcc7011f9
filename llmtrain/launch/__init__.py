"""Running a job in this process, or in local ranks that this process starts and watches."""

from contextlib import nullcontext
from pathlib import Path

from llmtrain.config.compose import Job
from llmtrain.errors import InputError, Interrupted
from llmtrain.launch.local import run_on_local_ranks
from llmtrain.launch.rank import run_as_rank
from llmtrain.result import TrainResult
from llmtrain.system.cpu import keep_freed_memory
from llmtrain.system.formatting import counted
from llmtrain.system.log import logger
from llmtrain.system.rank_info import RankInfo, started_as_rank, started_by_srun, unnumbered_node
from llmtrain.system.signals import handling_stop_signals


def run(job: Job, *, owns_process: bool) -> TrainResult:
    """`owns_process` lets us end the process when another rank fails; a library's caller keeps that decision."""
    if owns_process:
        keep_freed_memory()
    # Once training has begun, it puts its own handlers over these. A rank among many could be stuck in a collective.
    is_alone = owns_process and RankInfo.from_environment().world_size == 1
    with handling_stop_signals(_leave_before_training) if is_alone else nullcontext():
        return _run(job, owns_process)


def _leave_before_training(number: int) -> None:
    logger.error("Stopped by a signal outside training. Run the same command again.")
    raise SystemExit(Interrupted.status)  # No `except Exception` of a library's can swallow this.


def _run(job: Job, owns_process: bool) -> TrainResult:
    # A launcher's ranks are what they are. But srun's one task a node, like plain python, starts its own.
    if not started_as_rank() and (not started_by_srun() or unnumbered_node()):
        count = _local_ranks(job.config.run.devices)
        if count > 1:
            return run_on_local_ranks(job, count)
    return run_as_rank(job, owns_process=owns_process)


def _visible_gpus() -> int:
    """Without a driver's device file there are none, and a launcher need not spend seconds on importing torch."""
    if not any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dxg")):
        return 0
    import torch

    return torch.cuda.device_count()


def _local_ranks(devices: int | str) -> int:
    gpus = _visible_gpus()
    if isinstance(devices, str):
        return max(gpus, 1)
    # Among several nodes the ranks say this, once they have met: a node that left now would keep the others waiting.
    if 0 < gpus < devices and RankInfo.from_environment().world_size == 1:
        raise InputError(
            f"run.devices={devices}, but this node shows {counted(gpus, 'GPU')}. Lower it, or set "
            "CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    return devices
