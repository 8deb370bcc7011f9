"""Compare mixtures of experts with a dense model of the same active size, by validation loss at equal tokens.

    .venv/bin/python -m scripts.studies.experts [--data TEXT ...] [--seeds 3]

A byte-level Qwen3 of width 64 and 2 layers trains for about 20 tokens per active parameter, with the default AdamW
settings. The mixtures have 8 experts, of which a token uses 2 that add up to the dense feed-forward layer.
"""

from scripts.studies.runs import measure, parser_for

SETTINGS = ["model.hidden_size=64", "model.num_layers=2", "train.steps=1400"]
MODELS = {
    "Dense": ["model=qwen3_tiny"],
    "Balanced by a loss": ["model=qwen3_moe_tiny"],
    "Balanced by a bias": ["model=qwen3_moe_tiny", "model.router=sigmoid"],
}


def main() -> None:
    options = parser_for(__doc__).parse_args()
    print("| Data | Model | Validation loss, by seed | Lowest load | Highest load |\n|---|---|---|--:|--:|")
    for data in options.data:
        for name, model in MODELS.items():
            settings = [*model, *SETTINGS, f"data.path={data}"]
            runs = [measure(options.results, *settings, f"run.seed={seed}") for seed in range(options.seeds)]
            losses = ", ".join(f"{run['val_loss']:.3f}" for run in runs)
            lowest = min(run.get("expert_load/min", 1) for run in runs)
            highest = max(run.get("expert_load/max", 1) for run in runs)
            print(f"| {data} | {name} | {losses} | {lowest:.2f} | {highest:.2f} |", flush=True)


if __name__ == "__main__":
    main()
