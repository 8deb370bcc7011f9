"""The measurements of `scripts/gpu_report`. Each runs in a process of its own, through the real command."""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from llmtrain.monitor.events import read_lines
from llmtrain.system.hardware import device_name, peak_flops
from scripts import benchmark
from scripts.benchmark import DEVICE, Shape
from scripts.support.gpu_packages import ROOT, is_installed
from scripts.support.gpu_results import Report, Result

_TINY = Shape(512, 64, 2, 2, 128, 2, 64)
_TEST_SELECTIONS = {
    "tests": ([], "not stage and not fla_kernels"),
    "tests-deepspeed": (["deepspeed"], "stage"),
    "tests-fla": (["fla"], "fla_kernels"),
}
# Each has a shape, a trainer as benchmark.py names it, and the modules that it needs.
_MEMORY_RUNS = [
    ("1.3b", "llmtrain", []),
    ("1.3b", "llmtrain train.gradient_checkpointing=true", []),
    ("1.3b", "llmtrain optimizer=muon train.micro_batch_size=1", []),
    ("1.3b", "llmtrain lora.rank=16", ["peft"]),
    ("370m", "llmtrain data.mask_documents=true", []),
    ("1.3b", "llmtrain zero=stage2", ["deepspeed"]),
    ("370m", "rwkv7: llmtrain train.micro_batch_size=2", []),
    ("1.3b", "llmtrain compiled", []),
]


def describe_machine(*, is_rehearsal: bool) -> str:
    if is_rehearsal:
        return f"A rehearsal on the CPU, with torch {torch.__version__}: tiny models, no compilation, no real figures."
    if not benchmark.ON_GPU:
        sys.exit(f"The torch of {sys.executable} sees no GPU. To try the script on the CPU, add --rehearse.")
    return f"{device_name(DEVICE)}, torch {torch.__version__}, CUDA {torch.version.cuda}."


@dataclass(frozen=True)
class Parts:
    report: Report
    scratch: Path
    is_rehearsal: bool

    def run(self, part: str) -> None:
        measure, trainers = self.report.measure, [*benchmark.OURS, *benchmark.BASELINES]
        if part in _TEST_SELECTIONS:
            needs, selection = _TEST_SELECTIONS[part]
            measure(part, ["pytest", "hypothesis", *needs], partial(self._tests, part, selection))
        elif part == "memory":
            for shape, trainer, needs in _MEMORY_RUNS:
                measure(f"{shape} {trainer}", needs, partial(self._memory, shape, trainer))
        elif part == "fp8":
            measure("bf16", [], partial(self._speed_and_loss, "bf16"))
            measure("fp8", ["torchao"], partial(self._speed_and_loss, "fp8"))
        elif part == "uncompiled":
            self._compare(["1.3b", "370m"], [name for name in trainers if not name.endswith("compiled")])
        else:
            self._compare([part], [name for name in trainers if name.endswith("compiled")])

    def _compare(self, shapes: list[str], trainers: list[str]) -> None:
        for shape in shapes:
            for trainer in trainers:
                needs = [trainer.split()[0], *["accelerate"] * trainer.endswith("Trainer")]
                if "litgpt" in needs and (benchmark.LITGPT_FOLDER / "litgpt").exists():
                    needs.remove("litgpt")
                self.report.measure(f"{shape} {trainer}", needs, partial(self._speed, shape, trainer))

    def _speed(self, shape: str, trainer: str) -> Result:
        result = self._train(*self._command(shape, trainer, "bf16"), steps=30)
        flops = result["tokens_per_s"] * benchmark.flops_per_token(trainer, self._shape(shape))
        mfu = flops / peak_flops(torch.bfloat16, DEVICE)
        return result | {"mfu": mfu, "shape": shape, "is_peer": trainer in benchmark.BASELINES}

    def _speed_and_loss(self, precision: str) -> Result:
        """Train on the embedded corpus, since random tokens have one loss in any precision. No sample is repeated."""
        steps = 12 if self.is_rehearsal else 300
        command, folder = self._command("1.3b", "llmtrain compiled", precision)
        command += ["data.path=null", "data.tokenizer=bytes", "divergence.rollback=false", "scheduler.name=cosine"]
        command += [f"scheduler.warmup_steps={steps // 6}", f"scheduler.decay_steps={steps}"]
        result = self._train(command, folder, steps=steps)
        losses = [line["loss"] for line in read_lines(folder / "metrics.jsonl")]
        return result | {"loss": statistics.mean(losses[steps - steps // 6 : steps])}

    def _memory(self, shape: str, trainer: str) -> Result:
        command, folder = self._command(shape, trainer, "bf16")
        plan = subprocess.run([*command[:3], "plan", *command[3:], "--json"], capture_output=True, text=True)
        if plan.returncode:
            raise RuntimeError(plan.stderr)
        planned = json.loads(plan.stdout)["peak_bytes_per_device"]
        return {"planned_bytes": planned, "bytes": self._train(command, folder, steps=1)["bytes"]}

    def _tests(self, part: str, selection: str) -> Result:
        """Name only the files with GPU tests, since other files import packages that this machine may lack."""
        files = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
        command = [sys.executable, "-m", "pytest", "-v", "-rs", "--tb=short", "-k", selection, *files]
        if self.is_rehearsal:  # This collects and skips the GPU tests, and runs the quick ones beside them.
            command += ["-m", "gpu or not slow"]
        else:
            command += ["--gpu", *["-n", "6"] * is_installed("xdist")]
        log, status = self.report.folder / f"{part}.log", None
        with log.open("w") as output:
            tests = subprocess.Popen(command, stdout=output, stderr=output, cwd=ROOT, start_new_session=True)
            try:
                with suppress(TimeoutError):
                    status = tests.wait()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(tests.pid, signal.SIGKILL)
                tests.wait()
        counts = Counter(re.findall(r"^(?:\[gw.*\]|\S+::.*) (PASSED|FAILED|ERROR|SKIPPED)\b", log.read_text(), re.M))
        result: Result = {"passed": counts["PASSED"], "failed": counts["FAILED"] + counts["ERROR"]}
        problem = "not finished within the part's time" if status is None else f"pytest exited with status {status}"
        return (
            result | {"skipped": counts["SKIPPED"]} | ({} if status == 0 else {"problem": f"{problem}, see {log.name}"})
        )

    def _shape(self, name: str) -> Shape:
        return _TINY if self.is_rehearsal else benchmark.SHAPES[name]

    def _command(self, shape: str, trainer: str, precision: str) -> tuple[list[str], Path]:
        """Return the command, and the folder that it logs to."""
        home, sizes = Path(tempfile.mkdtemp(dir=self.scratch)), self._shape(shape)
        benchmark.write_random_tokens(home / "data", sizes)
        return benchmark.command(trainer, sizes, precision, home / "run", home / "data"), home / "run"

    @staticmethod
    def _train(command: list[str], folder: Path, steps: int) -> Result:
        process = benchmark.TrainerProcess(command, folder)
        try:
            process.run_steps(2)  # Warm up: compile and allocate.
            return {"tokens_per_s": statistics.median(process.run_steps(steps)), "bytes": process.peak_bytes()}
        finally:
            process.end()
