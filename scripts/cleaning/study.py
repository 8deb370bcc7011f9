"""Compare a model trained on a noisy corpus with one trained on its cleaned copy, at equal tokens.

    .venv/bin/python -m scripts.cleaning.study [FILE] [--steps 300] [--seeds 0 1]

The text is FILE, or Python's standard library, in documents of about 1,000 characters. Every tenth run of 20 documents
is held out. The rest is mixed with as many junk documents, and with as many copies of a twentieth of it, half of them
edited. A byte-level LLaMA of width 128 and 4 layers trains on batches of 16 x 128 under a cosine schedule.
"""

import argparse
import json
import random
import statistics
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import llmtrain
from llmtrain.cli import main as command
from scripts.cleaning.planting import JUNK_KINDS, joined, junk, near_copy, paragraphs, write_jsonl


def final_loss(data: Path, held_out: Path, steps: int, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        settings = [f"data.path={data}", "data.tokenizer=bytes", f"train.steps={steps}", f"run.seed={seed}"]
        validation = [f"data.val_path={held_out}", f"eval.every={steps}", "eval.max_tokens=65536"]
        llmtrain.train([*settings, *validation, f"run.dir={folder}/run", f"data.cache_dir={folder}/cache"])
        return json.loads(Path(folder, "run/metrics.jsonl").read_text().splitlines()[-1])["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="clean text, as jsonl or plain text")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    options = parser.parse_args()

    rng, documents = random.Random(0), joined(paragraphs(options.file), 1000)
    good = [text for number, text in enumerate(documents) if number // 20 % 10]
    copies = rng.choices(rng.sample(good, len(good) // 20), k=len(good))
    noisy = good + [near_copy(text, rng) if number % 2 else text for number, text in enumerate(copies)]
    noisy += [junk(rng.choice(JUNK_KINDS), rng) for _ in good]
    rng.shuffle(noisy)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        held_out = [text for number, text in enumerate(documents) if not number // 20 % 10]
        raw, validation = write_jsonl(folder / "raw.jsonl", noisy), write_jsonl(folder / "held_out.jsonl", held_out)
        print(f"The noisy corpus has {len(good):,} real documents.")
        assert command(["clean", str(raw), "--output", f"{folder}/cleaned"]) == 0
        print("\n| Corpus | Held-out loss, by seed | Mean |\n|---|---|--:|")
        for data in (raw, folder / "cleaned"):
            losses = [final_loss(data, validation, options.steps, seed) for seed in options.seeds]
            by_seed = ", ".join(f"{loss:.3f}" for loss in losses)
            print(f"| {data.stem} | {by_seed} | {statistics.mean(losses):.3f} |", flush=True)


if __name__ == "__main__":
    main()
