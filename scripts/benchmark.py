"""Training speed of llmtrain and transformers on the same shapes, beside the machine's matrix-product limit.

    .venv/bin/python scripts/benchmark.py [--shapes s m] [--precision bf16]

Each contestant is a process of its own, and llmtrain's is the real command, with data loading and logging on.
A shared CPU's speed drifts, so there they take turns of a few steps while the others are suspended.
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
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from llmtrain.config.model import DecoderConfig
from llmtrain.data.binidx_writer import write_binidx
from llmtrain.hardware import DTYPES, device_name
from llmtrain.models import build_model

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

    @property
    def model(self) -> dict[str, int]:
        return {key: value for key, value in asdict(self).items() if key not in ("batch_size", "seq_len")}


SHAPES = {
    "s": Shape(8192, 256, 4, 4, 704, 8, 256),
    "m": Shape(32000, 512, 4, 8, 1408, 4, 512),
    "long": Shape(32000, 256, 4, 4, 704, 4, 2048),
    "370m": Shape(32000, 1024, 24, 16, 2816, 8, 2048),
    "1.3b": Shape(32000, 2048, 24, 16, 5632, 4, 2048),
}
CONTESTANTS = ("transformers", "transformers compiled", "llmtrain", "llmtrain compiled")


def command(name: str, shape: Shape, precision: str, folder: Path, data: Path) -> list[str]:
    compiled = name.endswith("compiled")
    if name.startswith("transformers"):
        job = {"shape": asdict(shape), "precision": precision, "compiled": compiled, "data": f"{data}.bin"}
        return [sys.executable, str(Path(__file__).with_name("transformers_loop.py")), json.dumps(job), str(folder)]
    settings = {f"model.{key}": value for key, value in shape.model.items()} | {
        "data.path": data,
        "data.seq_len": shape.seq_len,
        "train.global_batch_size": shape.batch_size,
        "train.micro_batch_size": shape.batch_size,
        "train.precision": precision,
        "train.compile": compiled,
        "train.steps": 10**6,
        "optimizer.lr": 3e-4,
        "scheduler": "constant",
        "eval.every": 0,
        "run.devices": 1,
        "run.dir": folder,
    }
    return [sys.executable, "-m", "llmtrain", *(f"{key}={value}" for key, value in settings.items())]


class Contestant:
    """A training process that runs only when it is its turn, and reports each step in `metrics.jsonl`."""

    def __init__(self, arguments: list[str], folder: Path) -> None:
        self._metrics = folder / "metrics.jsonl"
        self._gpu_free = torch.cuda.mem_get_info()[0] if ON_GPU else 0
        self._process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL)
        self.speeds: list[float] = []

    def turn(self, steps: int) -> list[float]:
        """Tokens a second of the next `steps`, after the one that was suspended."""
        seen = len(self._lines())
        self._process.send_signal(signal.SIGCONT)
        while len(self._lines()) <= seen + steps:
            if self._process.poll() is not None:
                sys.exit(f"This ended early: {self._process.args!r}")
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
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], ""))
    times = []
    for product in products * 4:
        start = time.perf_counter()
        for _ in range(repeats := 20 if ON_GPU else 1):
            result = product()
        result[0, 0].item()
        times.append((time.perf_counter() - start) / repeats)
    return 2 * size**3 / min(times)


def race(shape: Shape, options: argparse.Namespace, scratch: Path) -> tuple[dict[str, tuple[float, int]], float]:
    """Each contestant's median tokens a second and peak memory, and the median limit in FLOP/s."""
    data = scratch / "data"
    write_binidx(data, np.random.default_rng(0).integers(shape.vocab_size, size=(64, 1 << 16)), shape.vocab_size)
    results: dict[str, tuple[float, int]] = {}
    limits = [matrix_product_flops(options.precision)]
    # A GPU is not shared, and could not hold them all at once.
    for heat in [[name] for name in options.contestants] if ON_GPU else [options.contestants]:
        with ExitStack() as stack:
            racing = {}
            for name in heat:
                folder = scratch / name.replace(" ", "-")
                racing[name] = Contestant(command(name, shape, options.precision, folder, data), folder)
                stack.callback(racing[name].end)
                racing[name].turn(2)  # Compilation and first allocations.
            for _ in range(options.rounds):
                for contestant in racing.values():
                    contestant.speeds += contestant.turn(options.steps)
                limits += [] if ON_GPU else [matrix_product_flops(options.precision)]
            results |= {name: (statistics.median(one.speeds), one.peak_bytes()) for name, one in racing.items()}
    return results, statistics.median(limits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["370m", "1.3b"] if ON_GPU else ["s", "m"])
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16" if ON_GPU else "fp32")
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5 if ON_GPU else 2, help="timed steps in each turn")
    options = parser.parse_args()

    print(f"{device_name(DEVICE)}, {os.cpu_count()} cores, torch {torch.__version__}, {options.precision}\n")
    print(f"| Shape | Trainer | Tokens/s | Against {options.contestants[0]} | Of the limit | Peak memory |")
    print("|---|---|--:|--:|--:|--:|")
    for name in options.shapes:
        shape = SHAPES[name]
        with tempfile.TemporaryDirectory() as scratch:
            results, limit = race(shape, options, Path(scratch))
        flops = build_model(DecoderConfig(**shape.model)).flops_per_token(shape.seq_len)  # type: ignore[arg-type]
        for contestant, (speed, peak) in results.items():
            ratio = speed / results[options.contestants[0]][0]
            share = f"{speed * flops / limit:.0%} of {limit / 1e9:,.0f} GFLOP/s"
            print(
                f"| {name} | {contestant} | {speed:,.0f} | {ratio:.2f} | {share} | {peak / 2**30:.1f} GiB |", flush=True
            )


if __name__ == "__main__":
    main()
