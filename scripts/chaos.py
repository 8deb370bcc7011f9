"""Inject random faults into runs on several ranks, and check that each matches an undisturbed run bit for bit.

    .venv/bin/python scripts/chaos.py [--faults 100] [--seed 0] [--layout 'run.devices=2 parallel.tensor=2']

Each round takes the next layout: a ZeRO stage, or axes of the mesh. It trains a main run (the trunk), a LoRA on it and
a fork of it. The trunk then deletes the checkpoint that the other two started from, and the fork and the trunk are
extended. A huge update at a fixed batch makes both roll back.

The faults are SIGKILL of one rank or of all, SIGTERM, a full disk, and a truncated or bit-flipped file. After each stop
the same command is run again. If the script may mount a tmpfs, it really fills that disk. Otherwise it simulates a full
disk with a limit on file size. It runs only on Linux.
"""

import argparse
import hashlib
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from itertools import cycle
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from llmtrain.monitor.events import read_events, read_lines
from llmtrain.run_dir.lock import wait_until
from scripts.support import warm_launch

STOPS = ("kill one rank", "kill all", "terminate", "full disk")
DAMAGES = ("truncate", "flip a bit")
MAX_STEPS_BETWEEN_FAULTS = 5
MAX_FAULTS_PER_COMMAND = 12
SETTINGS = (
    "+debug=tiny data.seq_len=32 model.hidden_dropout=0.1 eval.every=10 eval.max_tokens=256 "
    "optimizer.lr=3e-3 divergence.patience=3 checkpoint.background=true checkpoint.keep=4 checkpoint.keep_optimizer=6"
)
LAYOUTS = (
    "run.devices=2 zero=stage2",
    "run.devices=4 parallel.shard=2 parallel.tensor=2 checkpoint.shard_gb=0",
    "run.devices=2 zero=stage3 checkpoint.shard_gb=0",
    "run.devices=4 parallel.pipeline=2 parallel.context=2",
    "run.devices=2 zero=stage1",
    "run.devices=2 parallel.pipeline=2 parallel.virtual_stages=2 model.num_layers=4",
)
TRUNK = "scheduler=wsd scheduler.decay_steps=6 scheduler.warmup_steps=2 checkpoint.every=3"
LORA = "model.init_from=trunk lora.rank=2 train.steps=12 checkpoint.every=3"
FORK = "scheduler=constant data.path=other.txt checkpoint.new_data=true"
# Each command's run and its settings.
COMMANDS = (
    ("trunk", f"{TRUNK} train.steps=44 train.stop_at=24"),
    ("lora", f"{LORA} train.stop_at=6"),
    ("fork", f"{FORK} train.steps=38 checkpoint.resume=trunk"),
    ("trunk", f"{TRUNK} train.steps=44"),
    ("lora", LORA),
    ("fork", f"{FORK} train.steps=44"),
    ("trunk", f"{TRUNK} train.steps=54"),
)
HUGE_UPDATE_AT = {"trunk": 18, "fork": 32}


def shuffled_forever(items: tuple[str, ...], rng: random.Random) -> Iterator[str]:
    """Yield every item once before repeating any, so that even a short run sees them all."""
    while True:
        yield from rng.sample(items, len(items))


@contextmanager
def small_disk() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        mount = ["mount", "-t", "tmpfs", "-o", "size=192m", "llmtrain-chaos", folder]
        is_mounted = subprocess.run(mount, capture_output=True).returncode == 0
        try:
            yield Path(folder)
        finally:
            if is_mounted:
                subprocess.run(["umount", "--lazy", folder], check=True)


def inject_divergence() -> None:
    from llmtrain.training.loop import Trainer

    real = Trainer.train_step

    def train_step(run: Any, step: int) -> Any:
        update = run.engine.update
        if run.timeline.order.batch_of(step) == HUGE_UPDATE_AT.get(run.config.run.dir):
            run.engine.update = lambda _, scale: update(3.0, scale)
        try:
            return real(run, step)
        finally:
            run.engine.update = update

    Trainer.train_step = train_step  # type: ignore[method-assign,assignment]


class Command:
    """One llmtrain command, which runs in the working directory."""

    def __init__(self, run: str, settings: str, layout: str, rng: random.Random, output: Path) -> None:
        self.folder, self._rng, self._output = Path(run).absolute(), rng, output
        self._arguments = f"{SETTINGS} {layout} {settings} run.dir={run}".split()

    def finish(self) -> None:
        status, output = self._outcome(warm_launch.start(self._arguments, self._output, inject_divergence))
        expect(status == 0, f"{' '.join(self._arguments)} did not finish:\n{output}")

    def stop_with(self, fault: str) -> bool:
        """Start the run and inject the fault, usually while it trains or saves. Return False if it finished first."""
        starts = len(self._starts())
        launcher = warm_launch.start(self._arguments, self._output, inject_divergence)
        if fault != "full disk" and self._rng.random() < 0.15:
            time.sleep(self._rng.uniform(0.1, 1))
        else:
            wait(lambda: len(self._starts()) > starts, launcher)
            step = self._starts()[-1]["step"] + self._rng.randint(1, MAX_STEPS_BETWEEN_FAULTS)
            wait(lambda: self._has_reached(step), launcher)
            time.sleep(self._rng.uniform(0, 0.05))
        ranks = []
        if launcher.is_alive():
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(launcher.pid)
                self._inject(fault, process, ranks := process.children())
        status, output = self._outcome(launcher)
        (self.folder.parent / "ballast").unlink(missing_ok=True)
        expect("Traceback" not in output, f"{fault} gave a traceback:\n{output}")
        expect(wait_until(lambda: not any(map(is_alive, ranks)), 5), f"{fault} left a rank running")
        if status and fault == "terminate":
            expect(status in (143, -15), f"SIGTERM gave status {status}:\n{output}")
        if status and fault == "full disk":
            expect("Make room" in output, f"a full disk gave no advice:\n{output}")
        return status != 0

    def damage(self, fault: str) -> bool:
        """Corrupt `run_state.json` or one file of the newest checkpoint, which is the one that a resume reads."""
        markers = [path for path in self.folder.glob("job_*/*.success") if "_bak_" not in path.parent.name]
        if not markers:
            return False
        newest = max(markers, key=step_of)
        files = [*newest.parent.rglob("*.*"), *self.folder.glob(f"{newest.stem}.rank-?.opt")]
        files += self.folder.glob("run_state.json") if len(markers) > 1 else []
        victim = self._rng.choice(sorted(file for file in files if file.stat().st_size))
        content = bytearray(victim.read_bytes())
        place = self._rng.randrange(len(content))
        content[place] ^= 1 << self._rng.randrange(8)
        victim.unlink()  # Keep another run's hard link to this file intact.
        victim.write_bytes(content[:place] if fault == "truncate" else content)
        return True

    def _outcome(self, launcher: BaseProcess) -> tuple[int | None, str]:
        expect(wait_until(lambda: not launcher.is_alive(), 300), f"a command hangs:\n{self._output.read_text()}")
        return launcher.exitcode, self._output.read_text()

    def _inject(self, fault: str, launcher: psutil.Process, ranks: list[psutil.Process]) -> None:
        if fault == "terminate":
            self._rng.choice([launcher, *ranks]).terminate()
        elif fault == "kill one rank" and ranks:
            self._rng.choice(ranks).kill()
        elif fault != "full disk":
            for process in (launcher, *ranks):
                process.kill()
        elif self.folder.parent.is_mount():
            with suppress(OSError), (self.folder.parent / "ballast").open("wb", buffering=0) as ballast:
                while ballast.write(bytes(1 << 20)):
                    pass
            os.truncate(ballast.name, max(Path(ballast.name).stat().st_size - self._rng.randrange(1 << 19), 0))
        else:
            for rank in ranks:
                rank.rlimit(resource.RLIMIT_FSIZE, (1 << 18, 1 << 18))

    def _has_reached(self, step: int) -> bool:
        """Whether this attempt has reached `step`. Until it rewinds the metrics, they are the previous attempt's."""
        metrics = self.folder / "metrics.jsonl"
        is_late = any(line["step"] >= step for line in read_lines(metrics))
        return is_late and metrics.stat().st_mtime > (self.folder / "config.yaml").stat().st_mtime

    def _starts(self) -> list[dict]:
        return read_events(self.folder, "start")


def result_of(run: str) -> tuple[str, list[tuple]]:
    """Return the checksum of the final weights, and the loss curve."""
    folder = max(Path(run).glob("job_*[0-9]/*.success"), key=step_of).parent
    weights = b"".join(file.read_bytes() for file in sorted([*folder.glob("*.pt"), *folder.glob("*.safetensors")]))
    keys = ("step", "loss", "grad_norm", "lr", "val_loss")
    curve = [tuple(map(line.get, keys)) for line in read_lines(Path(run, "metrics.jsonl"))]
    return hashlib.sha256(weights).hexdigest(), curve


class Chaos:
    def __init__(self, seed: int, output: Path) -> None:
        self._rng, self._output = random.Random(seed), output
        self._stops, self._damages = (shuffled_forever(kinds, self._rng) for kinds in (STOPS, DAMAGES))
        self.faults: Counter[str] = Counter()

    def run_round(self, layout: str, total_faults: int) -> dict[str, tuple[str, list[tuple]]]:
        """Run one round, injecting faults until there have been `total_faults`, and return each run's result."""
        with small_disk() as disk, chdir(disk):
            Path("other.txt").write_text("".join(f"Ferry {number} leaves at dawn. " for number in range(999)))
            for number, (run, settings) in enumerate(COMMANDS):
                command = Command(run, settings, layout, self._rng, self._output)
                share = -(-(total_faults - self.faults.total()) // (len(COMMANDS) - number))
                self._disturb(command, self.faults.total() + min(share, MAX_FAULTS_PER_COMMAND))
                command.finish()
            expect(not Path("trunk/job_0_ckpt_24").exists(), "the trunk did not delete the others' start checkpoint")
            for run in HUGE_UPDATE_AT:
                expect(any(read_lines(Path(run, "metrics.abandoned.jsonl"))), f"the {run} repeated no step")
                expect(bool(read_events(Path(run), "start")[-1]["skipped"]), f"the {run} did not roll back")
            return {run: result_of(run) for run, _ in COMMANDS}

    def _disturb(self, command: Command, enough: int) -> None:
        while self.faults.total() < enough and command.stop_with(fault := next(self._stops)):
            self.faults[fault] += 1
            is_damaged = self.faults.total() < enough and self._rng.random() < 0.6
            if is_damaged and command.damage(fault := next(self._damages)):
                self.faults[fault] += 1


def step_of(file: Path) -> int:
    return -1 if "_bak_" in file.parent.name else int(file.stem.rpartition("-")[2])


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def wait(condition: Callable[[], bool], process: BaseProcess) -> None:
    while process.is_alive() and not condition():
        time.sleep(0.02)


def expect(holds: bool, problem: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {problem}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layout", action="append", help="overrides to use instead of the built-in layouts")
    options = parser.parse_args()
    warm_launch.import_libraries()
    undisturbed = {}
    with tempfile.NamedTemporaryFile() as output:
        chaos = Chaos(options.seed, Path(output.name))
        for number, layout in enumerate(cycle(options.layout or LAYOUTS), start=1):
            if layout not in undisturbed:
                undisturbed[layout] = chaos.run_round(layout, total_faults=0)
            for run, (weights, curve) in chaos.run_round(layout, options.faults).items():
                expect(
                    weights == undisturbed[layout][run][0], f"in round {number}, the {run} ended with different weights"
                )
                expect(curve == undisturbed[layout][run][1], f"in round {number}, the {run} has different metrics")
            print(f"Round {number}, {layout}: the results match. Faults: {dict(chaos.faults)}", flush=True)
            if chaos.faults.total() >= options.faults:
                break
    print(f"Survived {chaos.faults.total()} faults in {number} rounds.")


if __name__ == "__main__":
    main()
