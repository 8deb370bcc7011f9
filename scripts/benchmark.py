"""Training speed of llmtrain, transformers and litgpt on the same shapes, beside the machine's matrix-product limit.

    .venv/bin/python scripts/benchmark.py [--races s m] [--precision bf16]

Each contestant is a process of its own, and llmtrain's is the real command, with data loading and logging on.
A shared CPU's speed drifts, so there they take turns of a few steps while the others are suspended.
litgpt's requirements contradict ours, so it is installed on first use, without them, in a folder of its own.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import asdict, dataclass
from io import StringIO
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import llmtrain
from llmtrain.config.compose import Composer
from llmtrain.data.binidx.writer import write_binidx
from llmtrain.models import build_model
from llmtrain.system.cpu import onednn_product
from llmtrain.system.hardware import DTYPES, device_name, processor_name

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"


@dataclass(frozen=True)
class Shape:
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    intermediate_size: int
    batch_size: int
    seq_len: int


SHAPES = {
    "s": Shape(8192, 256, 4, 4, 704, 8, 256),
    "m": Shape(32000, 512, 4, 8, 1408, 4, 512),
    "long": Shape(32000, 256, 4, 4, 704, 4, 2048),
    "s8k": Shape(8192, 256, 4, 4, 704, 1, 8192),
    "370m": Shape(32000, 1024, 24, 16, 2816, 8, 2048),
    "1.3b": Shape(32000, 2048, 24, 16, 5632, 4, 2048),
}
PEERS = ["transformers", "transformers compiled", "transformers Trainer", "litgpt", "litgpt compiled"]
OURS = ["llmtrain", "llmtrain compiled"]
# A shape, and contestants as `trainer` or `family: trainer`. Each is compared with the fastest of the first list.
RACES: dict[str, tuple[str, list[str], list[str]]] = {
    "s": ("s", PEERS, OURS),
    "m": ("m", PEERS, OURS),
    "long": ("long", ["transformers"], OURS),
    "rwkv4": ("s", ["rwkv4: transformers"], [f"rwkv4: {name}" for name in OURS]),
    "rwkv7": ("s", ["llmtrain compiled"], [f"rwkv7: {name}" for name in OURS]),
    "rwkv7-8k": ("s8k", ["llmtrain compiled"], ["rwkv7: llmtrain compiled"]),
    "zero2": ("s", ["llmtrain"], ["llmtrain zero=stage2"]),
    "370m": ("370m", PEERS, OURS),
    "1.3b": ("1.3b", ["transformers", "litgpt compiled"], OURS),
    "rwkv7-370m": ("370m", ["llmtrain compiled"], ["rwkv7: llmtrain compiled"]),
}
USUAL_RACES = ["370m"] if ON_GPU else ["s", "m", "long", "rwkv4", "rwkv7", "rwkv7-8k", "zero2"]
LITGPT_FOLDER = Path(sys.prefix, "peers")
LITGPT_PACKAGES = "litgpt==0.5.13 lightning lightning-utilities torchmetrics jsonargparse<=4.41 docstring-parser"


def overrides(family: str, shape: Shape) -> list[str]:
    """RWKV's heads and feed-forward layer have their own usual sizes."""
    keys = ["vocab_size", "hidden_size", "num_layers", *["num_heads", "intermediate_size"] * (family == "llama2")]
    return [f"model={family}_tiny", *(f"model.{key}={getattr(shape, key)}" for key in keys)]


def command(contestant: str, shape: Shape, precision: str, folder: Path, data: Path) -> list[str]:
    family, _, name = contestant.rpartition(": ")
    if not name.startswith("llmtrain"):
        job = {"name": name, "family": family, "shape": asdict(shape), "precision": precision}
        job |= {"data": f"{data}.bin", "folder": str(folder)}
        return [sys.executable, str(Path(__file__).with_name("peers.py")), json.dumps(job)]
    settings = {
        "data.path": data,
        "data.seq_len": shape.seq_len,
        "train.global_batch_size": shape.batch_size,
        "train.micro_batch_size": shape.batch_size,
        "train.precision": precision,
        "train.compile": name.endswith("compiled"),
        "train.steps": 10**6,
        "optimizer.lr": 3e-4,
        "scheduler": "constant",
        "eval.every": 0,
        "run.devices": 1,
        "run.dir": folder,
    }
    words = [*(f"{key}={value}" for key, value in settings.items()), *(word for word in name.split() if "=" in word)]
    return [sys.executable, "-m", "llmtrain", *overrides(family or "llama2", shape), *words]


def flops_per_token(contestant: str, shape: Shape) -> float:
    (job,) = Composer().jobs(overrides(contestant.rpartition(": ")[0] or "llama2", shape))
    return build_model(job.config.model).flops_per_token(shape.seq_len)


class Contestant:
    """A training process that runs only when it is its turn, and reports each step in `metrics.jsonl`."""

    def __init__(self, arguments: list[str], folder: Path) -> None:
        self._metrics = folder / "metrics.jsonl"
        self._gpu_free = torch.cuda.mem_get_info()[0] if ON_GPU else 0
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(LITGPT_FOLDER)]))
        environment = os.environ | ({"PYTHONPATH": path} if "litgpt" in arguments[-1] else {})
        self._errors = folder.with_name(f"{folder.name}.stderr")
        with self._errors.open("w") as errors:
            self._process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=errors, env=environment)
        self.speeds: list[float] = []

    def turn(self, steps: int) -> list[float]:
        """Tokens a second of the next `steps`, after the one that was suspended."""
        seen = len(self._lines())
        self._process.send_signal(signal.SIGCONT)
        while len(self._lines()) <= seen + steps:
            if self._process.poll() is not None:
                sys.exit(f"This ended early: {self._process.args!r}\n{self._errors.read_text()}")
            time.sleep(0.1)
        self._process.send_signal(signal.SIGSTOP)
        return [json.loads(line)["tokens_per_s"] for line in self._lines()[seen + 1 :]]

    def peak_bytes(self) -> int:
        if ON_GPU:
            return self._gpu_free - torch.cuda.mem_get_info()[0]
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    def end(self) -> None:
        self._process.kill()
        self._process.wait()

    def _lines(self) -> list[str]:
        with suppress(FileNotFoundError):
            return self._metrics.read_text().split("\n")[:-1]
        return []


def matrix_product_flops(precision: str) -> float:
    """By the faster of the two libraries that torch ships for a CPU."""
    size = 8192 if ON_GPU else 2048
    left, right = torch.randn(2, size, size, device=DEVICE, dtype=DTYPES[precision])
    products = [lambda: left @ right.T]
    if not ON_GPU and precision == "fp32" and torch.backends.mkldnn.is_available():
        products.append(lambda: onednn_product(left, right))
    times = []
    for product in products * 4:
        start = time.perf_counter()
        for _ in range(repeats := 20 if ON_GPU else 1):
            result = product()
        result[0, 0].item()
        times.append((time.perf_counter() - start) / repeats)
    return 2 * size**3 / min(times)


def race(
    shape: Shape, names: list[str], options: argparse.Namespace, scratch: Path
) -> tuple[dict[str, tuple[float, int]], float]:
    """Each contestant's median tokens a second and peak memory, and the median limit in FLOP/s."""
    data = scratch / "data"
    write_binidx(data, np.random.default_rng(0).integers(shape.vocab_size, size=(64, 1 << 16)), shape.vocab_size)
    results: dict[str, tuple[float, int]] = {}
    limits = [matrix_product_flops(options.precision)]
    # A GPU is not shared, and could not hold them all at once.
    for heat in [[name] for name in names] if ON_GPU else [names]:
        with ExitStack() as stack:
            racing = {}
            for name in heat:
                folder = scratch / str(names.index(name))
                racing[name] = Contestant(command(name, shape, options.precision, folder, data), folder)
                stack.callback(racing[name].end)
                racing[name].turn(2)  # Compilation and first allocations.
            for _ in range(options.rounds):
                for contestant in racing.values():
                    contestant.speeds += contestant.turn(options.steps)
                limits += [] if ON_GPU else [matrix_product_flops(options.precision)]
            results |= {name: (statistics.median(one.speeds), one.peak_bytes()) for name, one in racing.items()}
    return results, statistics.median(limits)


def share_outside_the_step(shape: Shape, precision: str, scratch: Path) -> float:
    """Of a run's time from step to step, what is not forward, backward or update. On a GPU the two overlap."""
    from llmtrain.training import loop

    real, spans = loop.train_step, []

    def timed(*arguments: Any) -> Any:
        start, result = time.perf_counter(), real(*arguments)
        spans.append((start, time.perf_counter()))
        return result

    words = command("llmtrain", shape, precision, scratch / "timed", scratch / "data")[3:]
    with mock.patch.object(loop, "train_step", timed), redirect_stdout(StringIO()):
        llmtrain.train([*words, "train.steps=21"])
    between = sum(after[0] - before[1] for before, after in pairwise(spans))
    return between / (spans[-1][0] - spans[0][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--races", nargs="+", choices=RACES, default=USUAL_RACES)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16" if ON_GPU else "fp32")
    parser.add_argument("--without", nargs="+", choices=PEERS, default=[], help="peers to leave out")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5 if ON_GPU else 2, help="timed steps in each turn")
    options = parser.parse_args()

    device = device_name(DEVICE) if ON_GPU else processor_name()
    print(f"{device}, {os.cpu_count()} cores, torch {torch.__version__}, {options.precision}\n")
    print("| Race | Trainer | Tokens/s | Against the fastest rival | Of the limit | Peak memory |")
    print("|---|---|--:|--:|--:|--:|")
    notes = []
    for title in options.races:
        shape, rivals, ours = SHAPES[RACES[title][0]], *RACES[title][1:]
        rivals = [name for name in rivals if name not in options.without]
        if any("litgpt" in name for name in rivals) and not (LITGPT_FOLDER / "litgpt").exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(LITGPT_FOLDER)]
            subprocess.run([*pip, *LITGPT_PACKAGES.split()], check=True)
        with tempfile.TemporaryDirectory() as scratch:
            results, limit = race(shape, rivals + ours, options, Path(scratch))
            if title == "s":
                share = share_outside_the_step(shape, options.precision, Path(scratch))
                notes.append(f"At s, {share:.2%} of llmtrain's time lies outside the step.")
        for name, (speed, peak) in results.items():
            ratio = speed / max(results[rival][0] for rival in rivals)
            used = f"{speed * flops_per_token(name, shape) / limit:.0%} of {limit / 1e9:,.0f} GFLOP/s"
            print(f"| {title} | {name} | {speed:,.0f} | {ratio:.2f} | {used} | {peak / 2**30:.2f} GiB |", flush=True)
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
