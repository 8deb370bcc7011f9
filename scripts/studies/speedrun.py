"""Measure the speedrun recipe: against tuned AdamW, without each of its settings, and across widths.

    .venv/bin/python -m scripts.studies.speedrun [--data TEXT ...] [--only tokens ablations widths]

The baseline is a byte-level LLaMA of width 128 and 4 layers, which AdamW trains for 1,200 steps of 16 x 128 tokens
under a cosine schedule, at its best learning rate for seed 0. The recipe gets a quarter of those tokens.
"""

import argparse
import statistics
from functools import partial

from scripts.studies.runs import Result, measure, parser_for, search

RECIPE = ["+experiment=speedrun", f"train.tokens={1200 * 16 * 128 // 4}"]
ABLATIONS = {
    "The recipe": [],
    "AdamW instead of Muon, at a quarter of the learning rate": ["optimizer=adamw", "optimizer.lr=4e-3"],
    "No QK-norm": ["model.qk_norm=none"],
    "An embedding like the other weights": ["model.embedding_init_std=0.044", "optimizer.embedding_lr_factor=1"],
    "No batch-size ramp": ["train.batch_ramp=[]"],
    "A momentum of 0.95": ["optimizer.momentum=0.95"],
}
WIDTHS = (64, 128, 256)
# Short runs, since a learning rate is usually tuned on those.
WIDTH_SETTINGS = ["+experiment=speedrun", "train.tokens=100000", "eval.max_tokens=16384", "model.num_layers=2"]


def against_adamw(options: argparse.Namespace) -> None:
    def baseline(data: str, lr: float, seed: int = 0) -> Result:
        return measure(
            options.results, f"data.path={data}", "train.steps=1200", f"optimizer.lr={lr:g}", f"run.seed={seed}"
        )

    print("| Data | Run | Validation loss, by seed | Mean | Seconds |\n|---|---|---|--:|--:|")
    for data in options.data:
        losses = search(lambda lr: baseline(data, lr)["val_loss"], 2e-3)  # noqa: B023
        best, seeds = min(losses, key=lambda lr: losses[lr]), range(options.seeds)
        recipe = [measure(options.results, *RECIPE, f"data.path={data}", f"run.seed={seed}") for seed in seeds]
        for name, runs in {f"AdamW at {best:g}": [baseline(data, best, n) for n in seeds], "speedrun": recipe}.items():
            each = ", ".join(f"{run['val_loss']:.3f}" for run in runs)
            loss, seconds = (statistics.mean(run[key] for run in runs) for key in ("val_loss", "seconds"))
            print(f"| {data} | {name} | {each} | {loss:.3f} | {seconds:.0f} |", flush=True)


def ablations(options: argparse.Namespace) -> None:
    print("| Run | Validation loss |\n|---|--:|")
    for name, changes in ABLATIONS.items():
        run = measure(options.results, *RECIPE, f"data.path={options.data[0]}", "run.seed=0", *changes)
        print(f"| {name} | {run['val_loss']:.3f} |", flush=True)


def widths(options: argparse.Namespace) -> None:
    def loss_at(width: int, lr: float) -> float:
        settings = f"data.path={options.data[0]}", f"model.hidden_size={width}", f"optimizer.lr={lr:g}"
        seeds = ([f"run.seed={seed}"] * bool(seed) for seed in range(options.seeds))
        return statistics.mean(
            measure(options.results, *WIDTH_SETTINGS, *settings, *seed)["val_loss"] for seed in seeds
        )

    print("| Width | Mean validation loss, by learning rate |\n|--:|---|")
    for width in WIDTHS:
        losses = search(partial(loss_at, width), 1.6e-2)
        print(f"| {width} | {', '.join(f'{lr:g}: {loss:.3f}' for lr, loss in losses.items())} |", flush=True)


def main() -> None:
    studies = {"tokens": against_adamw, "ablations": ablations, "widths": widths}
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", choices=studies, default=list(studies))
    options = parser.parse_args()
    for name in options.only:
        studies[name](options)
        print()


if __name__ == "__main__":
    main()
