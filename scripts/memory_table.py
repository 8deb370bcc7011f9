"""Compare the peak memory that `llmtrain plan` estimates with the measured peak, for a range of configurations.

    .venv/bin/python scripts/memory_table.py [--rows 0 3]

Each run trains three steps and saves a checkpoint with optimizer state. On a CPU, the measurement is the peak resident
memory of the largest process. On a GPU, it is the memory that torch reserved on rank 0, plus 1 GiB for CUDA's context.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from llmtrain.monitor.events import read_lines

SIZES = ("model.vocab_size", "model.hidden_size", "model.num_layers", "data.seq_len", "train.global_batch_size")
# Memory is mostly parameters in `wide` and mostly activations in `narrow`. `deep` has many blocks.
SHAPES = {"wide": (16000, 1024, 8, 64, 2), "narrow": (8192, 384, 8, 512, 6), "deep": (8192, 256, 24, 512, 6)}
ROWS = [
    ("wide", "model=llama2_tiny"),
    ("wide", "model=llama2_tiny run.devices=2"),
    ("wide", "model=llama2_tiny run.devices=2 zero=stage1"),
    ("wide", "model=llama2_tiny run.devices=2 zero=stage2"),
    ("wide", "model=llama2_tiny run.devices=2 zero=stage3"),
    ("wide", "model=llama2_tiny run.devices=2 zero=stage2 train.precision=bf16"),
    ("wide", "model=llama2_tiny lora.rank=8"),
    ("wide", "model=telechat_tiny optimizer=muon"),
    ("narrow", "model=llama2_tiny"),
    ("narrow", "model=llama2_tiny train.gradient_checkpointing=true"),
    ("narrow", "model=llama2_tiny train.gradient_checkpointing=2"),
    ("narrow", "model=telechat_tiny lora.rank=8"),
    ("narrow", "model=rwkv4_tiny"),
    ("narrow", "model=rwkv6_tiny"),
    ("narrow", "model=rwkv7_tiny"),
    ("narrow", "model=rwkv7_tiny train.gradient_checkpointing=true"),
    ("narrow", "model=hf"),
    ("deep", "model=llama2_tiny train.gradient_checkpointing=true"),
    ("deep", "model=rwkv6_tiny train.gradient_checkpointing=true"),
    ("deep", "model=hf train.gradient_checkpointing=true"),
]


def peak_of(command: list[str]) -> int:
    """Run the command, and return the peak resident memory of its largest process."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                for member in (process, *process.children()):
                    peak = max(peak, int(Path(f"/proc/{member.pid}/status").read_text().split("VmHWM:")[1].split()[0]))
            time.sleep(0.1)
    assert process.returncode == 0, command
    return 1024 * peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--rows", type=int, nargs="+", default=range(len(ROWS)), help="the table rows to measure, from 0"
    )
    print("| Shape | Run | Planned, MiB | Measured, MiB | Error |\n|---|---|--:|--:|--:|")
    for shape, settings in (ROWS[number] for number in parser.parse_args().rows):
        with tempfile.TemporaryDirectory() as folder:
            rest = f"train.steps=3 eval.every=0 checkpoint.final_optimizer=true data.tokenizer=bytes run.dir={folder}"
            sizes = [f"{key}={size}" for key, size in zip(SIZES, SHAPES[shape], strict=True)]
            llmtrain, overrides = [sys.executable, "-m", "llmtrain"], [*settings.split(), *sizes, *rest.split()]
            plan = json.loads(subprocess.run([*llmtrain, "plan", *overrides, "--json"], stdout=subprocess.PIPE).stdout)
            planned, measured = plan["peak_bytes_per_device"], peak_of([*llmtrain, *overrides])
            if plan["device"] == "cuda":
                measured = [*read_lines(Path(folder, "metrics.jsonl"))][-1]["memory_bytes"] + (1 << 30)
        print(
            f"| {shape} | `{settings}` | {planned >> 20:,} | {measured >> 20:,} | {planned / measured - 1:+.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
