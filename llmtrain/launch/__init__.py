"""Running a job in this process, or in local ranks that this process starts and watches."""

from llmtrain.config.compose import Job
from llmtrain.console import counted
from llmtrain.errors import InputError
from llmtrain.launch.local import run_on_local_ranks
from llmtrain.launch.rank import run_as_rank
from llmtrain.placement import Placement, started_as_rank
from llmtrain.result import TrainResult


def run(job: Job, *, owns_process: bool) -> TrainResult:
    """`owns_process` lets us end the process when another rank fails; a library's caller keeps that decision."""
    # A launcher's ranks are what they are. But srun's one task a node, like plain python, starts its own.
    if not started_as_rank() and Placement.from_environment().local_size == 1:
        count = _local_ranks(job.config.run.devices)
        if count > 1:
            return run_on_local_ranks(job, count)
    return run_as_rank(job, owns_process=owns_process)


def _local_ranks(devices: int | str) -> int:
    import torch

    gpus = torch.cuda.device_count()
    if isinstance(devices, str):
        return max(gpus, 1)
    if 0 < gpus < devices:
        raise InputError(
            f"run.devices={devices}, but this node shows {counted(gpus, 'GPU')}. Lower it, or set "
            "CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    return devices
