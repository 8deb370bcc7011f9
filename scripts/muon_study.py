"""How many tokens Muon needs to reach AdamW's final validation loss, each at its best rate.

    .venv/bin/python scripts/muon_study.py [--data TEXT]

A byte-level LLaMA of width 128 and 4 layers trains on batches of 16 x 128 under a cosine schedule. Muon's runs are
whole runs of a smaller length, so their schedule ends too. Rates are chosen on seed 0, and the best is run on 3 seeds.
"""

import argparse
import json
import statistics
import tempfile
from contextlib import redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path

import llmtrain


@cache
def final_loss(data: str | None, optimizer: str, steps: int, rate: float, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        settings = [f"optimizer={optimizer}", f"optimizer.lr={rate}", f"train.steps={steps}", f"run.seed={seed}"]
        validation = ["data.val_fraction=0.05", f"eval.every={steps}", "eval.max_tokens=65536"]
        llmtrain.train([*settings, *validation, f"run.dir={folder}", f"data.path={data or 'null'}"])
        return json.loads((Path(folder) / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="text; by default the embedded corpus")
    parser.add_argument("--steps", type=int, default=400, help="of AdamW's runs")
    parser.add_argument("--share", type=float, default=0.75, help="of those steps that Muon gets")
    options = parser.parse_args()

    print("| Optimizer | Steps | Seed 0 by rate | Best rate, seeds 0 to 2 | Mean |\n|---|--:|---|---|--:|")
    for name, steps in (("adamw", options.steps), ("muon", round(options.steps * options.share))):
        rates = [2e-3, 4e-3, 8e-3]
        while True:  # Widen the search until the best rate has a worse one on each side.
            losses = {rate: final_loss(options.data, name, steps, rate, 0) for rate in rates}
            best = min(losses, key=lambda rate: losses[rate])
            if rates[0] < best < rates[-1]:
                break
            rates = sorted({*rates, best / 2, best * 2})
        seeds = [final_loss(options.data, name, steps, best, seed) for seed in range(3)]
        by_rate = ", ".join(f"{rate:g}: {loss:.3f}" for rate, loss in losses.items())
        by_seed = ", ".join(f"{loss:.3f}" for loss in seeds)
        print(f"| {name} | {steps} | {by_rate} | {by_seed} | {statistics.mean(seeds):.3f} |", flush=True)


if __name__ == "__main__":
    main()
