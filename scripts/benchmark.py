"""Compare the training speed of llmtrain, transformers and litgpt with each other and with the machine's peak FLOP/s.

    .venv/bin/python scripts/benchmark.py [--benchmarks s m] [--precision bf16]

Each trainer runs in its own process. llmtrain runs as the real command, including data loading and logging.
A shared CPU's speed drifts, so on a CPU the trainers take turns of a few steps while the others are suspended.
litgpt's requirements conflict with ours, so it is installed on first use into a separate folder, without them.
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
from contextlib import ExitStack, closing, redirect_stdout, suppress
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
from llmtrain.data.binidx.writer import BinIdxWriter
from llmtrain.models import build_model
from llmtrain.models.layers.cpu import avx2, onednn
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

    @property
    def experts(self) -> dict[str, int]:
        """A mixture in which a token's experts add up to the dense feed-forward layer."""
        return {"num_experts": 16, "experts_per_token": 4, "expert_size": self.intermediate_size // 4}


SHAPES = {
    "s": Shape(8192, 256, 4, 4, 704, 8, 256),
    "m": Shape(32000, 512, 4, 8, 1408, 4, 512),
    "long": Shape(32000, 256, 4, 4, 704, 4, 2048),
    "s8k": Shape(8192, 256, 4, 4, 704, 1, 8192),
    "370m": Shape(32000, 1024, 24, 16, 2816, 8, 2048),
    "1.3b": Shape(32000, 2048, 24, 16, 5632, 4, 2048),
}
BASELINES = ["transformers", "transformers compiled", "transformers Trainer", "litgpt", "litgpt compiled"]
# transformers' third way to run experts, `batched_mm`, is for generation: it copies their weights for each token.
MIXTURE_BASELINES = [f"transformers {way}{mode}" for way in ("eager", "grouped_mm") for mode in ("", " compiled")]
OURS = ["llmtrain", "llmtrain compiled"]
# Each benchmark has a shape, baselines, and the trainers to compare with the fastest baseline.
# A trainer is named `trainer` or `family: trainer`.
BENCHMARKS: dict[str, tuple[str, list[str], list[str]]] = {
    "s": ("s", BASELINES, OURS),
    "m": ("m", BASELINES, OURS),
    "long": ("long", ["transformers"], OURS),
    "qwen3": ("s", [f"qwen3: {name}" for name in BASELINES[:2]], [f"qwen3: {name}" for name in OURS]),
    "mixture": ("s", [f"qwen3_moe: {name}" for name in MIXTURE_BASELINES], [f"qwen3_moe: {name}" for name in OURS]),
    "rwkv4": ("s", ["rwkv4: transformers"], [f"rwkv4: {name}" for name in OURS]),
    "rwkv7": ("s", ["llmtrain compiled"], [f"rwkv7: {name}" for name in OURS]),
    "rwkv7-8k": ("s8k", ["llmtrain compiled"], ["rwkv7: llmtrain compiled"]),
    "zero2": ("s", ["llmtrain"], ["llmtrain zero=stage2"]),
    "370m": ("370m", BASELINES, OURS),
    "1.3b": ("1.3b", ["transformers", "litgpt compiled"], OURS),
    "rwkv7-370m": ("370m", ["llmtrain compiled"], ["rwkv7: llmtrain compiled"]),
}
DEFAULT_BENCHMARKS = (
    ["370m"] if ON_GPU else ["s", "m", "long", "qwen3", "mixture", "rwkv4", "rwkv7", "rwkv7-8k", "zero2"]
)
LITGPT_FOLDER = Path(sys.prefix, "peers")
LITGPT_PACKAGES = "litgpt==0.5.13 lightning lightning-utilities torchmetrics jsonargparse<=4.41 docstring-parser"


def overrides(family: str, shape: Shape) -> list[str]:
    """Return the model's overrides. RWKV keeps its default number of heads and feed-forward width."""
    keys = ["vocab_size", "hidden_size", "num_layers", *["num_heads", "intermediate_size"] * ("rwkv" not in family)]
    sizes = {key: getattr(shape, key) for key in keys} | (shape.experts if family == "qwen3_moe" else {})
    return [f"model={family}_tiny", *(f"model.{key}={size}" for key, size in sizes.items())]


def command(trainer: str, shape: Shape, precision: str, folder: Path, data: Path) -> list[str]:
    family, _, name = trainer.rpartition(": ")
    if not name.startswith("llmtrain"):
        job = {"name": name, "family": family, "shape": asdict(shape) | shape.experts, "precision": precision}
        job |= {"data": f"{data}.bin", "folder": str(folder)}
        return [sys.executable, str(Path(__file__).with_name("baselines.py")), json.dumps(job)]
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


def flops_per_token(trainer: str, shape: Shape) -> float:
    (job,) = Composer().jobs(overrides(trainer.rpartition(": ")[0] or "llama2", shape))
    return build_model(job.config.model).flops_per_token(shape.seq_len)


class TrainerProcess:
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

    def run_steps(self, steps: int) -> list[float]:
        """Run `steps` more steps and return their tokens per second, leaving out the step that was suspended."""
        seen = len(self._lines()) + 1  # llmtrain logs a step late, so that is either of the next two lines.
        self._process.send_signal(signal.SIGCONT)
        while len(self._lines()) <= seen + steps:
            if self._process.poll() is not None:
                sys.exit(f"This command exited early: {self._process.args!r}\n{self._errors.read_text()}")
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


def measure_peak_flops(precision: str) -> float:
    """Time one large matrix multiplication. On a CPU, use the fastest of MKL, oneDNN and our own kernel."""
    size = 8192 if ON_GPU else 2048
    left, right = torch.randn(2, size, size, device=DEVICE, dtype=DTYPES[precision])
    products = [lambda: left @ right.T]
    if not ON_GPU and precision == "fp32" and torch.backends.mkldnn.is_available():
        products.append(lambda: onednn.matmul(left, right))
    if not ON_GPU and precision == "fp32" and avx2.is_preferred():
        products.append(lambda: avx2.matmul(left, right))
    times = []
    for product in products * 4:
        start = time.perf_counter()
        for _ in range(repeats := 20 if ON_GPU else 1):
            result = product()
        result[0, 0].item()
        times.append((time.perf_counter() - start) / repeats)
    return 2 * size**3 / min(times)


def write_random_tokens(data: Path, shape: Shape) -> None:
    with closing(BinIdxWriter(data, shape.vocab_size)) as writer:
        writer.append(np.random.default_rng(0).integers(shape.vocab_size, size=64 << 16), [1 << 16] * 64)
        writer.finish()


def run_benchmark(
    shape: Shape, names: list[str], options: argparse.Namespace, scratch: Path
) -> tuple[dict[str, tuple[float, int]], float]:
    """Return each trainer's median tokens per second and peak memory, and the machine's median peak FLOP/s."""
    data = scratch / "data"
    write_random_tokens(data, shape)
    results: dict[str, tuple[float, int]] = {}
    peak_flops = [measure_peak_flops(options.precision)]
    # On a GPU the trainers run one after another: its speed is steady, and they would not all fit at once.
    for group in [[name] for name in names] if ON_GPU else [names]:
        with ExitStack() as stack:
            running = {}
            for name in group:
                folder = scratch / str(names.index(name))
                running[name] = TrainerProcess(command(name, shape, options.precision, folder, data), folder)
                stack.callback(running[name].end)
                running[name].run_steps(2)  # Warm up: compile and allocate.
            for _ in range(options.rounds):
                for trainer in running.values():
                    trainer.speeds += trainer.run_steps(options.steps)
                peak_flops += [] if ON_GPU else [measure_peak_flops(options.precision)]
            results |= {name: (statistics.median(one.speeds), one.peak_bytes()) for name, one in running.items()}
    return results, statistics.median(peak_flops)


def share_outside_the_step(shape: Shape, precision: str, scratch: Path) -> float:
    """Return the share of time spent outside the forward pass, backward pass and update. On a GPU the two overlap."""
    from llmtrain.training.loop import Trainer

    real, spans = Trainer.train_step, []

    def timed(*arguments: Any) -> Any:
        start, result = time.perf_counter(), real(*arguments)
        spans.append((start, time.perf_counter()))
        return result

    words = command("llmtrain", shape, precision, scratch / "timed", scratch / "data")[3:]
    with mock.patch.object(Trainer, "train_step", timed), redirect_stdout(StringIO()):
        llmtrain.train([*words, "train.steps=21"])
    # The median leaves out the divergence probes, which are frequent only in a run's first steps.
    return statistics.median((after[0] - before[1]) / (after[0] - before[0]) for before, after in pairwise(spans))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--benchmarks", "--races", nargs="+", choices=BENCHMARKS, default=DEFAULT_BENCHMARKS)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16" if ON_GPU else "fp32")
    parser.add_argument("--without", nargs="+", choices=BASELINES, default=[], help="baselines to leave out")
    parser.add_argument("--rounds", type=int, default=5, help="the number of turns that each trainer gets")
    parser.add_argument("--steps", type=int, default=5 if ON_GPU else 2, help="the number of timed steps in a turn")
    options = parser.parse_args()

    device = device_name(DEVICE) if ON_GPU else processor_name()
    print(f"{device}, {os.cpu_count()} cores, torch {torch.__version__}, {options.precision}\n")
    print("| Benchmark | Trainer | Tokens/s | Speedup | Share of peak | Memory |")
    print("|---|---|--:|--:|--:|--:|")
    notes = []
    for title in options.benchmarks:
        shape, baselines, ours = SHAPES[BENCHMARKS[title][0]], *BENCHMARKS[title][1:]
        baselines = [name for name in baselines if name not in options.without]
        if any("litgpt" in name for name in baselines) and not (LITGPT_FOLDER / "litgpt").exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(LITGPT_FOLDER)]
            subprocess.run([*pip, *LITGPT_PACKAGES.split()], check=True)
        with tempfile.TemporaryDirectory() as scratch:
            results, peak_flops = run_benchmark(shape, baselines + ours, options, Path(scratch))
            if title == "s":
                share = share_outside_the_step(shape, options.precision, Path(scratch))
                notes.append(f"At shape s, llmtrain spends {share:.2%} of its time outside the step.")
        for name, (speed, peak) in results.items():
            ratio = speed / max(results[baseline][0] for baseline in baselines)
            used = f"{speed * flops_per_token(name, shape) / peak_flops:.0%} of {peak_flops / 1e9:,.0f} GFLOP/s"
            print(f"| {title} | {name} | {speed:,.0f} | {ratio:.2f} | {used} | {peak / 2**30:.2f} GiB |", flush=True)
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
