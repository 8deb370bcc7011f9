"""Put random faults into two-rank ZeRO runs, and check that each ends as the undisturbed run does, bit for bit.

    .venv/bin/python scripts/chaos.py [--faults 100] [--seed 0]

The faults are SIGKILL of one rank or of all, SIGTERM, a full disk, and a truncated or bit-flipped checkpoint file.
After each stop the same command is run again. The disk is a small tmpfs where we may mount one, and is filled for real;
elsewhere a limit on the size of files stands in. Linux only.
"""

import argparse
import hashlib
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil

from llmtrain.monitor.events import read_lines
from llmtrain.training.lock import soon

STOPS = ("kill one rank", "kill all", "terminate", "full disk")
DAMAGES = ("truncate", "flip a bit")
FAULTS_A_RUN = 17
MOST_STEPS_BETWEEN_FAULTS = 6


def shuffled_for_ever(items: tuple[str, ...], chance: random.Random) -> Iterator[str]:
    """Every kind comes once before any comes again, so a short trial has them all."""
    while True:
        yield from chance.sample(items, len(items))


@contextmanager
def small_disk() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        mount = ["mount", "-t", "tmpfs", "-o", "size=256m", "llmtrain-chaos", folder]
        is_mounted = subprocess.run(mount, capture_output=True).returncode == 0
        try:
            yield Path(folder)
        finally:
            if is_mounted:
                subprocess.run(["umount", "--lazy", folder], check=True)


class Run:
    def __init__(self, folder: Path, stage: int, steps: int, chance: random.Random) -> None:
        self.folder, self._chance = folder, chance
        settings = (
            f"+debug=tiny run.devices=2 zero=stage{stage} train.steps={steps} model.hidden_dropout=0.1 eval.every=10"
        )
        saving = "checkpoint.every=3 checkpoint.keep=6 checkpoint.background=true"
        self._command = [sys.executable, "-m", "llmtrain", *settings.split(), *saving.split(), f"run.dir={folder}"]

    def finish(self) -> tuple[str, list[tuple]]:
        """The checksum of the final weights, and the curve."""
        done = subprocess.run(self._command, capture_output=True, text=True, timeout=600)
        expect(done.returncode == 0, f"the run did not finish:\n{done.stdout}{done.stderr}")
        weights = max(self.folder.glob("job_*[0-9]/*.pt"), key=step_of).read_bytes()
        curve = [tuple(map(line.get, ("step", "loss", "grad_norm", "lr", "val_loss"))) for line in self._lines()]
        return hashlib.sha256(weights).hexdigest(), curve

    def stop_with(self, fault: str) -> bool:
        """Start the run and hit it, mostly while it trains or saves. False if it had finished by then."""
        starts = len(self._starts())
        with subprocess.Popen(self._command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as launcher:
            if fault != "full disk" and self._chance.random() < 0.15:
                time.sleep(self._chance.uniform(2, 8))
            else:
                wait(lambda: len(self._starts()) > starts, launcher)
                step = self._starts()[-1]["step"] + self._chance.randint(1, MOST_STEPS_BETWEEN_FAULTS)
                wait(lambda: self._has_reached(step), launcher)
                time.sleep(self._chance.uniform(0, 0.05))
            ranks = psutil.Process(launcher.pid).children() if launcher.poll() is None else []
            with suppress(psutil.NoSuchProcess):
                self._hit(fault, launcher, ranks)
            output = launcher.communicate(timeout=120)[0]
        (self.folder.parent / "ballast").unlink(missing_ok=True)
        expect("Traceback" not in output, f"{fault} gave a traceback:\n{output}")
        expect(soon(lambda: not any(map(is_alive, ranks)), 5), f"{fault} left a rank running")
        if launcher.returncode and fault == "terminate":
            expect(launcher.returncode == 143, f"SIGTERM gave status {launcher.returncode}:\n{output}")
        if launcher.returncode and fault == "full disk":
            expect("Make room" in output, f"a full disk gave no advice:\n{output}")
        return launcher.returncode != 0

    def damage(self, fault: str) -> bool:
        """One file of the newest checkpoint, which is the one that a resume will want."""
        markers = [path for path in self.folder.glob("job_*/*.success") if "_bak_" not in path.parent.name]
        if not markers:
            return False
        newest = max(markers, key=step_of)
        files = [*newest.parent.rglob("*.*"), *self.folder.glob(f"{newest.stem}.rank-?.opt")]
        victim = self._chance.choice(sorted(file for file in files if file.stat().st_size))
        content = bytearray(victim.read_bytes())
        place = self._chance.randrange(len(content))
        content[place] ^= 1 << self._chance.randrange(8)
        victim.write_bytes(content[:place] if fault == "truncate" else content)
        return True

    def _hit(self, fault: str, launcher: subprocess.Popen, ranks: list[psutil.Process]) -> None:
        if fault == "terminate":
            self._chance.choice([psutil.Process(launcher.pid), *ranks]).terminate()
        elif fault == "kill one rank" and ranks:
            self._chance.choice(ranks).kill()
        elif fault != "full disk":
            for process in (psutil.Process(launcher.pid), *ranks):
                process.kill()
        elif self.folder.parent.is_mount():
            with suppress(OSError), (self.folder.parent / "ballast").open("wb", buffering=0) as ballast:
                while ballast.write(bytes(1 << 20)):
                    pass
            os.truncate(ballast.name, max(Path(ballast.name).stat().st_size - self._chance.randrange(1 << 19), 0))
        else:
            for rank in ranks:
                rank.rlimit(resource.RLIMIT_FSIZE, (1 << 18, 1 << 18))

    def _has_reached(self, step: int) -> bool:
        """In this start: until it has rewound the metrics, they hold the lines of the one before."""
        is_late = any(line["step"] >= step for line in self._lines())
        return (
            is_late and (self.folder / "metrics.jsonl").stat().st_mtime > (self.folder / "config.yaml").stat().st_mtime
        )

    def _starts(self) -> list[dict]:
        return [event for event in read_lines(self.folder / "events.jsonl") if event["event"] == "start"]

    def _lines(self) -> list[dict]:
        with suppress(FileNotFoundError):
            return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().split("\n")[:-1]]
        return []


def step_of(file: Path) -> int:
    return -1 if "_bak_" in file.parent.name else int(file.stem.rpartition("-")[2])


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def wait(condition: Callable[[], bool], process: subprocess.Popen) -> None:
    while process.poll() is None and not condition():
        time.sleep(0.02)


def expect(holds: bool, problem: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {problem}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    stops, damages = shuffled_for_ever(STOPS, chance), shuffled_for_ever(DAMAGES, chance)
    steps = MOST_STEPS_BETWEEN_FAULTS * min(options.faults, FAULTS_A_RUN) + 10
    dealt: Counter[str] = Counter()
    undisturbed = {}
    for number in count():
        stage = (2, 3, 1)[number % 3]
        with small_disk() as disk:
            if stage not in undisturbed:
                undisturbed[stage] = Run(disk / "undisturbed", stage, steps, chance).finish()
            run, enough = Run(disk / "run", stage, steps, chance), min(dealt.total() + FAULTS_A_RUN, options.faults)
            while dealt.total() < enough and run.stop_with(fault := next(stops)):
                dealt[fault] += 1
                if dealt.total() < enough and chance.random() < 0.6 and run.damage(fault := next(damages)):
                    dealt[fault] += 1
            weights, curve = run.finish()
        expect(weights == undisturbed[stage][0], f"run {number} ended with other weights")
        expect(curve == undisturbed[stage][1], f"run {number} has other lines in metrics.jsonl")
        expect([step for step, loss, *_ in curve if loss] == list(range(1, steps + 1)), "a step is missing or repeated")
        print(f"Run {number}, ZeRO stage {stage}: the same weights and curve. Faults so far: {dict(dealt)}", flush=True)
        if dealt.total() >= options.faults:
            break
    print(f"Survived {dealt.total()} faults in {number + 1} runs.")


if __name__ == "__main__":
    main()
