"""`llmtrain plan`."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from llmtrain.commands.arguments import Parser, job_from_options, positive, real
from llmtrain.config.schema import Config
from llmtrain.system.console import format_bytes, format_count, table

if TYPE_CHECKING:
    from llmtrain.sizing.memory import Cluster

_DEFAULT_HOST_GB = 128
_GPUS_PER_NODE = 8


def main(arguments: list[str]) -> int:
    parser = Parser(
        "plan",
        "Print a run's size, length and memory, and the cheapest settings that fit. It allocates no model.",
        "llmtrain plan model=llama2_70b data.seq_len=4096 train.global_batch_size=1024 --devices 512 --gpu-memory 80",
    )
    parser.add_run_arguments()
    parser.add_argument("--devices", type=positive, metavar="N", help="the world size; by default run.devices")
    parser.add_argument(
        "--gpu-memory", type=real, metavar="GB", help="plan for GPUs of this size, not for this machine"
    )
    parser.add_argument(
        "--host-memory", type=real, metavar="GB", help=f"host memory per GPU; {_DEFAULT_HOST_GB} by default"
    )
    parser.add_argument("--json", action="store_true", help="print only a JSON object")
    options = parser.parse_intermixed_args(arguments)
    if options.host_memory is not None and options.gpu_memory is None:
        parser.error("--host-memory describes other machines, so it needs --gpu-memory")
    job = job_from_options(options)

    from llmtrain.tools.plan import plan

    figures = plan(job, _cluster(options, job.config))
    print(json.dumps(figures) if options.json else _as_text(figures, is_trial=job.is_trial))
    return 0


def _cluster(options: argparse.Namespace, config: Config) -> "Cluster":
    import torch

    from llmtrain.engine.memory import library_bytes
    from llmtrain.sizing.memory import Cluster
    from llmtrain.system.hardware import Memory

    gpus, devices = torch.cuda.device_count(), config.run.devices
    size = options.devices or (max(gpus, 1) if devices == "auto" else devices)
    if options.gpu_memory is None:
        return Cluster.like_this_node(torch.device("cuda:0" if gpus else "cpu"), size, min(size, gpus or size))
    device = torch.device("cuda")
    gpu, host = int(options.gpu_memory * 1e9), int((options.host_memory or _DEFAULT_HOST_GB) * 1e9)
    memory = Memory(gpu, gpu - library_bytes(config, device))
    return Cluster(device, size, min(size, _GPUS_PER_NODE), memory, Memory(host, host))


def _as_text(plan: dict[str, Any], *, is_trial: bool) -> str:
    disk = {part: format_bytes(size) for part, size in plan["checkpoint_bytes"].items()}
    parts = ", ".join(f"{part} {format_bytes(size)}" for part, size in plan["bytes_per_device"].items() if size)
    peak, room = (format_bytes(plan[f"{key}_bytes_per_device"]) for key in ("peak", "available"))
    devices = format_count(plan["devices"], "GPU" if plan["device"] == "cuda" else "CPU rank")
    trial = " (a trial: give data.path for the recipe's own length and batch)" if is_trial else ""
    rows = [
        ("Parameters", f"{plan['parameters']:,}, of which {plan['trainable_parameters']:,} are trainable"),
        (
            "Length",
            f"{format_count(plan['steps'], 'step')}, {plan['tokens']:,} tokens, {plan['flops']:.3g} FLOPs{trial}",
        ),
        ("Checkpoint", f"model {disk['model']}, optimizer {disk['optimizer']}; up to {disk['most_on_disk']} are kept"),
        ("Layout", f"{devices} in {plan['precision']}: {plan['layout']}"),
        ("Memory", f"{peak} of {room} on each: {'it fits' if plan['fits'] else 'it does not fit'}"),
        ("", parts),
    ]
    if size := plan["reduced_bytes_per_step"]:
        traffic = f"each rank reduces {format_bytes(size)} of gradients per step, in {plan['reduction_type']}"
        rows.append(("Traffic", f"{traffic}. {plan['traffic_remark']}"))
    stages = [("Setting", "Memory at micro-batch 1", "Largest micro-batch")]
    for stage in plan["stages"]:
        largest = str(stage["largest_micro_batch_size"] or "none fits")
        stages.append((stage["override"], format_bytes(stage["peak_bytes_at_one_row"]), largest))
    advice = f"Cheapest that fits: {' '.join(plan['suggestion'])}" if plan["suggestion"] else plan["advice"]
    left_out = (
        "Left out: other processes, communication libraries' own buffers, and "
        f"{format_bytes(plan['background_save_bytes'])} of host memory that rank 0 takes for saves in the background."
    )
    return "\n\n".join([table(rows), table(stages), f"{advice}\n{left_out}"])
