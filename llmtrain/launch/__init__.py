"""Runs a job in this process (`rank.py`), or in local ranks that this process starts and supervises (`local.py`).
Start at `run` below, which chooses between the two."""

from contextlib import nullcontext
from pathlib import Path

from llmtrain.config.compose import Job
from llmtrain.errors import InputError, Interrupted
from llmtrain.launch.local import run_on_local_ranks
from llmtrain.launch.rank import run_as_rank
from llmtrain.result import TrainResult
from llmtrain.system.console import format_count, logger
from llmtrain.system.cpu import keep_freed_memory
from llmtrain.system.process import handling_stop_signals
from llmtrain.system.rank_info import RankInfo, self_launching_node, started_as_rank, started_by_srun


def run(job: Job, *, owns_process: bool) -> TrainResult:
    """Run the job. With `owns_process`, a failure on another rank may exit this process; library callers pass False."""
    if owns_process:
        keep_freed_memory()
    # Training replaces these handlers. A rank of a distributed job gets none, since it may be stuck in a collective.
    is_single_process = owns_process and RankInfo.from_environment().world_size == 1
    with handling_stop_signals(_exit_before_training) if is_single_process else nullcontext():
        # Plain python, and srun with one task per node, start their own ranks. Other launchers have already done so.
        starts_ranks = not started_as_rank() and (not started_by_srun() or self_launching_node())
        count = _local_rank_count(job.config.run.devices) if starts_ranks else 1
        return run_on_local_ranks(job, count) if count > 1 else run_as_rank(job, owns_process=owns_process)


def _exit_before_training(number: int) -> None:
    logger.error("Stopped by a signal outside training. Run the same command again.")
    raise SystemExit(Interrupted.status)  # A library's `except Exception` cannot swallow this.


def _visible_gpus() -> int:
    """Count the GPUs. Without a driver's device file there are none, which saves the seconds of importing torch."""
    if not any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dxg")):
        return 0
    import torch

    return torch.cuda.device_count()


def _local_rank_count(devices: int | str) -> int:
    gpus = _visible_gpus()
    if isinstance(devices, str):
        return max(gpus, 1)
    # With several nodes, this is checked after the rendezvous: a node that exited now would keep the others waiting.
    if 0 < gpus < devices and RankInfo.from_environment().world_size == 1:
        raise InputError(
            f"run.devices={devices}, but this node shows {format_count(gpus, 'GPU')}. Lower it, or set "
            "CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    return devices
