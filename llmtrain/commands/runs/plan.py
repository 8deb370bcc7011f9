"""`llmtrain plan`."""

import argparse
import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llmtrain.commands.arguments import Parser, job_from_options, positive, real
from llmtrain.config.schema import Config
from llmtrain.errors import InputError
from llmtrain.system.console import format_bytes, format_count, format_stages, table

if TYPE_CHECKING:
    from llmtrain.sizing.memory import Cluster

_DEFAULT_HOST_GB = 128
_GPUS_PER_NODE = 8


def main(arguments: list[str]) -> int:
    parser = Parser(
        "plan",
        "Print a run's size, length and memory, and rank the layouts that fit by their speed. It allocates no model.",
        "llmtrain plan model=llama2_70b data.seq_len=4096 train.global_batch_size=1024 --devices 512 --gpu-memory 80",
    )
    parser.add_run_arguments()
    parser.add_argument("--devices", type=positive, metavar="N", help="the world size; by default run.devices")
    parser.add_argument(
        "--gpu-memory", type=real, metavar="GB", help="plan for GPUs of this size, not for this machine"
    )
    parser.add_argument("--gpu-type", metavar="NAME", help="such as a100, h100 or h200; it implies the memory")
    parser.add_argument("--gpus-per-node", type=positive, metavar="N", help=f"{_GPUS_PER_NODE} by default")
    parser.add_argument("--network-gbps", type=real, metavar="GBIT", help="one node's network bandwidth, in Gbit/s")
    parser.add_argument(
        "--host-memory", type=real, metavar="GB", help=f"host memory per GPU; {_DEFAULT_HOST_GB} by default"
    )
    parser.add_argument("--simulate", action="store_true", help="measure the memory of a step on fake tensors")
    parser.add_argument("--json", action="store_true", help="print only a JSON object")
    options = parser.parse_intermixed_args(arguments)
    for name in ("host_memory", "gpus_per_node"):
        if getattr(options, name) is not None and not _describes_gpus(options):
            parser.error(f"--{name.replace('_', '-')} describes other machines, so it needs --gpu-memory or --gpu-type")
    if options.network_gbps == 0:
        parser.error("--network-gbps must be above 0")
    job = job_from_options(options)

    from llmtrain.tools.plan import plan

    figures = plan(job, _cluster(options, job.config), simulate=options.simulate)
    print(json.dumps(figures) if options.json else _as_text(figures, is_trial=job.is_trial))
    return 0


def _describes_gpus(options: argparse.Namespace) -> bool:
    return options.gpu_memory is not None or options.gpu_type is not None


def _cluster(options: argparse.Namespace, config: Config) -> "Cluster":
    import torch

    from llmtrain.engine.memory import library_bytes
    from llmtrain.sizing.memory import Cluster
    from llmtrain.system.hardware import GPUS, Memory

    gpus, devices = torch.cuda.device_count(), config.run.devices
    size = options.devices or (max(gpus, 1) if devices == "auto" else devices)
    if not _describes_gpus(options):
        here = Cluster.like_this_node(torch.device("cuda:0" if gpus else "cpu"), size, min(size, gpus or size))
        return replace(here, network_gbps=options.network_gbps)
    device, gpu_type = torch.device("cuda"), options.gpu_type and options.gpu_type.lower()
    if gpu_type is not None and gpu_type not in GPUS:
        raise InputError(
            f"--gpu-type {options.gpu_type} is unknown. Give the nearest of {', '.join(GPUS)}, with --gpu-memory."
        )
    gpu = int(1e9 * (GPUS[gpu_type].memory_gb if options.gpu_memory is None else options.gpu_memory))
    host, per_node = int((options.host_memory or _DEFAULT_HOST_GB) * 1e9), options.gpus_per_node or _GPUS_PER_NODE
    memory = Memory(gpu, gpu - library_bytes(config, device))
    return Cluster(device, size, min(size, per_node), memory, Memory(host, host), gpu_type, options.network_gbps)


def _as_text(plan: dict[str, Any], *, is_trial: bool) -> str:
    disk = {part: format_bytes(size) for part, size in plan["checkpoint_bytes"].items()}
    parts = ", ".join(f"{part} {format_bytes(size)}" for part, size in plan["bytes_per_device"].items() if size)
    peak, room = (format_bytes(plan[f"{key}_bytes_per_device"]) for key in ("peak", "available"))
    devices = format_count(plan["devices"], "GPU" if plan["device"] == "cuda" else "CPU rank")
    trial = " (a trial: give data.path for the recipe's own length and batch)" if is_trial else ""
    is_mixture = plan["active_parameters"] < plan["parameters"]
    active = f" and {plan['active_parameters']:,} active for each token" if is_mixture else ""
    rows = [
        ("Parameters", f"{plan['parameters']:,}, of which {plan['trainable_parameters']:,} are trainable{active}"),
        (
            "Length",
            f"{format_count(plan['steps'], 'step')}, {plan['tokens']:,} tokens, {plan['flops']:.3g} FLOPs{trial}",
        ),
        ("Checkpoint", f"model {disk['model']}, optimizer {disk['optimizer']}; up to {disk['most_on_disk']} are kept"),
        ("Layout", f"{devices} in {plan['precision']}, {plan['description']}"),
        ("Batch", plan["layout"]),
    ]
    if len(ramp := plan["batch_stages"]) > 1:
        rows.append(("Ramp", format_stages((stage["batch_size"], stage["steps"]) for stage in ramp)))
    fit = f"{peak} of {room} on each: {'it fits' if plan['fits'] else 'it does not fit'}"
    if simulation := plan["simulation"]:
        ranks = ", ".join(f"{format_bytes(one['tensor_bytes'])} on rank {one['rank']}" for one in simulation["ranks"])
        rows += [("Memory", f"simulated, {fit}"), ("", f"a step on fake tensors, uncompiled, peaks at {ranks}")]
        rows.append(("Estimate", f"{format_bytes(plan['estimate']['peak_bytes_per_device'])}: {parts}"))
    else:
        rows += [("Memory", fit), ("", parts)]
    speed = plan["speed"]
    length = f"{_rounded(speed['days'])} days, {_rounded(speed['gpu_hours'])} {_hours(plan)}"
    rows.append(("Speed", f"about {_rounded(speed['step_seconds'])} s per step: {length}"))
    if size := plan["reduced_bytes_per_step"]:
        traffic = f"each rank reduces {format_bytes(size)} of gradients per step, in {plan['reduction_type']}"
        rows.append(("Traffic", f"{traffic}. {plan['traffic_remark']}"))
    stages = [("Without parallel.*, at your checkpointing", "Memory at micro-batch 1", "Largest micro-batch")]
    for stage in plan["stages"]:
        largest = str(stage["largest_micro_batch_size"] or "none fits")
        stages.append((stage["override"], format_bytes(stage["peak_bytes_at_one_row"]), largest))
    advice = f"Cheapest that fits: {' '.join(plan['suggestion'])}" if plan["suggestion"] else plan["advice"]
    advice = "" if plan["fits"] else f"{advice}\n"
    left_out = (
        "Left out: other processes, communication libraries' own buffers, and "
        f"{format_bytes(plan['background_save_bytes'])} of host memory that rank 0 takes for saves in the background."
    )
    return "\n\n".join([table(rows), table(stages), advice + left_out, *_ranking_as_text(plan)])


def _ranking_as_text(plan: dict[str, Any]) -> list[str]:
    assumptions = "\n".join(["The times are estimates, which assume:", *(f"- {one}" for one in plan["assumptions"])])
    if not (layouts := plan["layouts"]):
        return [assumptions]
    settings = ["Layouts that fit", "Micro-batch", "Checkpointing"]
    rows = [[*settings, "Memory", "Step", "Sent", "Bubble", "Idle", "Days", _hours(plan)]]
    rows += [
        [
            layout["description"].replace("parallel.", ""),
            str(layout["micro_batch_size"]),
            _checkpointing(layout["gradient_checkpointing"]),
            format_bytes(layout["peak_bytes_per_device"]),
            f"{_rounded(layout['step_seconds'])} s",
            format_bytes(layout["sent_bytes_per_step"]),
            f"{layout['pipeline_bubble']:.0%}",
            str(layout["idle_devices"]),
            _rounded(layout["days"]),
            _rounded(layout["gpu_hours"]),
        ]
        for layout in layouts
    ]
    used = layouts[0]["devices"]
    fewer = f", on {used} of the {plan['devices']} devices (--devices {used})" if used < plan["devices"] else ""
    return [table(rows), f"Fastest{fewer}: {' '.join(layouts[0]['overrides'])}", assumptions]


def _checkpointing(every: bool | int | str) -> str:
    return {0: "none", 1: "every block", "selective": "selective"}.get(every, f"1 block in {every}")


def _hours(plan: dict[str, Any]) -> str:
    return "GPU-hours" if plan["device"] == "cuda" else "rank-hours"


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
