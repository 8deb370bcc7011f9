"""Runs the real command for a study, on one thread, and remembers each result so that a study can be resumed."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

Result = dict[str, float]
_VALIDATION = ["data.val_fraction=0.05", "eval.every=1000000", "eval.max_tokens=65536"]


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", nargs="+", default=["null"], help="text files; null is the embedded corpus")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path("runs/studies.jsonl"), help="delete it to start afresh")
    return parser


def measure(results: Path, *overrides: str) -> Result:
    """Return the run's final metrics, with its processor time in seconds, start-up included."""
    key = " ".join(overrides)
    for line in map(json.loads, results.read_text().splitlines() if results.exists() else []):
        if line["overrides"] == key:
            return line["result"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "llmtrain", *_VALIDATION, *overrides, f"run.dir={folder}"]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})
        result = {"seconds": sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before}
        for line in Path(folder, "metrics.jsonl").read_text().splitlines()[-2:]:
            result |= json.loads(line)
    results.parent.mkdir(parents=True, exist_ok=True)
    with results.open("a") as file:
        print(json.dumps({"overrides": key, "result": result}), file=file)
    return result


def search(loss_at: Callable[[float], float], first: float) -> dict[float, float]:
    """Try learning rates in steps of two, until the best has a worse one on each side."""
    losses = {lr: loss_at(lr) for lr in (first, 2 * first)}
    while (best := min(losses, key=lambda lr: losses[lr])) in (min(losses), max(losses)):
        further = best / 2 if best == min(losses) else best * 2
        losses[further] = loss_at(further)
    return dict(sorted(losses.items()))
