"""Compare Muon on fewer tokens with AdamW, by final validation loss, each at its best learning rate.

    .venv/bin/python scripts/muon_study.py [--data TEXT]

A byte-level LLaMA of width 128 and 4 layers trains on batches of 16 x 128 under a cosine schedule. Muon's runs are
shorter but complete their schedule. The best learning rate is chosen on seed 0 and then run on three seeds.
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
def final_loss(data: str | None, optimizer: str, steps: int, lr: float, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        settings = [f"optimizer={optimizer}", f"optimizer.lr={lr}", f"train.steps={steps}", f"run.seed={seed}"]
        validation = ["data.val_fraction=0.05", f"eval.every={steps}", "eval.max_tokens=65536"]
        llmtrain.train([*settings, *validation, f"run.dir={folder}", f"data.path={data or 'null'}"])
        return json.loads((Path(folder) / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="the text to train on; by default the embedded corpus")
    parser.add_argument("--steps", type=int, default=400, help="the length of AdamW's runs")
    parser.add_argument("--share", type=float, default=0.75, help="the fraction of those steps that Muon gets")
    options = parser.parse_args()

    print("| Optimizer | Steps | Seed 0, by learning rate | Seeds 0 to 2, at the best learning rate | Mean |")
    print("|---|--:|---|---|--:|")
    for name, steps in (("adamw", options.steps), ("muon", round(options.steps * options.share))):
        lrs = [2e-3, 4e-3, 8e-3]
        while True:  # Widen the search until the best learning rate has a worse one on each side.
            losses = {lr: final_loss(options.data, name, steps, lr, 0) for lr in lrs}
            best = min(losses, key=lambda lr: losses[lr])
            if lrs[0] < best < lrs[-1]:
                break
            lrs = sorted({*lrs, best / 2, best * 2})
        seeds = [final_loss(options.data, name, steps, best, seed) for seed in range(3)]
        by_lr = ", ".join(f"{lr:g}: {loss:.3f}" for lr, loss in losses.items())
        by_seed = ", ".join(f"{loss:.3f}" for loss in seeds)
        print(f"| {name} | {steps} | {by_lr} | {by_seed} | {statistics.mean(seeds):.3f} |", flush=True)


if __name__ == "__main__":
    main()
