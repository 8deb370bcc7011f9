"""Measure how memory per rank falls along each parallel axis, and compare the speed of FSDP with that of ZeRO-3.

    .venv/bin/python scripts/benchmark_layouts.py [--only memory | --only speed]

Every run is the real command. On a CPU, memory is the peak resident memory of the largest rank, with the libraries.
On a GPU, it is the peak that torch reserved on rank 0, and the machine needs four GPUs.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from llmtrain.monitor.events import read_lines
from scripts.memory_table import peak_of

# Weights and activations take about as much memory, so that every axis has something to split.
MEMORY_SHAPE = "model.vocab_size=4096 model.hidden_size=512 model.num_layers=12 model.num_heads=8 data.seq_len=1024"
SPEED_SHAPES = {
    "s": "model.vocab_size=8192 model.hidden_size=256 model.num_layers=4 data.seq_len=256 train.micro_batch_size=4",
    "m": "model.vocab_size=32000 model.hidden_size=512 model.num_layers=4 data.seq_len=512 train.micro_batch_size=1",
}
AXES = ("shard", "tensor", "context", "pipeline")
WARMUP_STEPS = 2


def run(settings: str) -> tuple[list[dict[str, Any]], int]:
    """Return the run's metrics and its peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        common = f"eval.every=0 train.compile=false checkpoint.background=false data.tokenizer=bytes run.dir={folder}"
        peak = peak_of([sys.executable, "-m", "llmtrain", *common.split(), *settings.split()])
        lines = [line for line in read_lines(Path(folder, "metrics.jsonl")) if "loss" in line]
    return lines, lines[-1]["memory_bytes"] if torch.cuda.is_available() else peak


def print_memory() -> None:
    settings = f"{MEMORY_SHAPE} train.micro_batch_size=1 train.global_batch_size=4 train.steps=2"
    _, alone = run(f"{settings} run.devices=1")
    print("| Axis | 1 rank, MiB | 2 ranks | 4 ranks |\n|---|--:|--:|--:|")
    for axis in AXES:
        peaks = [run(f"{settings} run.devices={size} parallel.{axis}={size}")[1] for size in (2, 4)]
        cells = [f"{peak >> 20:,} ({peak / alone:.0%})" for peak in peaks]
        print(f"| `parallel.{axis}` | {alone >> 20:,} | {' | '.join(cells)} |", flush=True)


def print_speed(shapes: list[str], precision: str, rounds: int) -> None:
    """The layouts take turns, because a shared CPU's speed drifts."""
    print("| Shape | Precision | `zero=stage3`, tokens/s | `parallel.shard=2` | Speedup |\n|---|---|--:|--:|--:|")
    common = f"train.precision={precision} train.global_batch_size=8 train.steps=8 run.devices=2"
    for shape in shapes:
        speeds: dict[str, list[float]] = {"zero=stage3": [], "parallel.shard=2": []}
        for layout in [*speeds] * rounds:
            lines, _ = run(f"{SPEED_SHAPES[shape]} {common} {layout}")
            speeds[layout] += [line["tokens_per_s"] for line in lines[WARMUP_STEPS:]]
        zero, fsdp = map(statistics.median, speeds.values())
        print(f"| {shape} | {precision} | {zero:,.0f} | {fsdp:,.0f} | {fsdp / zero:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["memory", "speed"], help="measure only this")
    parser.add_argument("--shapes", nargs="+", choices=SPEED_SHAPES, default=[*SPEED_SHAPES], help="the shapes to time")
    parser.add_argument("--precision", default="fp32", help="the precision of the timed runs")
    parser.add_argument("--rounds", type=int, default=2, help="how many runs of each layout are timed")
    options = parser.parse_args()
    if options.only != "speed":
        print_memory()
    if options.only != "memory":
        print_speed(options.shapes, options.precision, options.rounds)
