"""Chooses and initialises a rank's device. A GPU that fails to start is an error, never a reason to use the CPU."""

import os
import socket
import warnings
from pathlib import Path

import torch

from llmtrain.errors import Failure, InputError, first_line
from llmtrain.system.console import format_count
from llmtrain.system.rank_info import RankInfo


def start_device(info: RankInfo, *, is_srun_task: bool) -> torch.device:
    with warnings.catch_warnings(record=True) as caught:  # torch gives the reason only as a warning.
        warnings.simplefilter("always")
        visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not visible:
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")  # The last is Slurm's.
        if not is_hidden and (torch.cuda.device_count() or _has_nvidia_driver()):  # NVML counts GPUs without CUDA.
            raise _cuda_failure(first_line(Exception(caught[0].message)) if caught else "it finds no device")
        return torch.device("cpu")
    # srun can show each task only its own GPU.
    if info.local_size > visible and not (visible == 1 and is_srun_task):
        raise InputError(
            f"{info.local_size} ranks were started on node {socket.gethostname()}, which shows "
            f"{format_count(visible, 'GPU')}. Start one rank per GPU (run.devices, the launcher's count, or the node's "
            "slots in the hostfile), or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    device = torch.device("cuda", info.local_rank % visible)
    try:
        torch.cuda.set_device(device)
        torch.cuda.synchronize(device)  # A GPU that is busy or broken fails only when it is first used.
    except RuntimeError as error:
        raise _cuda_failure(first_line(error)) from None
    return device


def mixed_devices_error(cpu_node: str, gpu_node: str) -> Failure:
    return Failure(
        f"Node {cpu_node} has no working GPU, but node {gpu_node} has. Check nvidia-smi and CUDA_VISIBLE_DEVICES on "
        f"{cpu_node}, or leave it out of the job."
    )


def _has_nvidia_driver() -> bool:
    return torch.version.cuda is not None and Path("/dev/nvidiactl").exists()


def _cuda_failure(reason: str) -> Failure:
    return Failure(
        f"CUDA failed to start on node {socket.gethostname()}: {reason}. Check nvidia-smi there, and that the driver "
        "is new enough for this torch. To train on the CPU, set CUDA_VISIBLE_DEVICES= (empty)."
    )
