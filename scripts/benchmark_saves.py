"""Measure how long a blocking save and a background save pause training.

    .venv/bin/python scripts/benchmark_saves.py [OVERRIDES]

A 58M-parameter LLaMA saves five times, far enough apart that each save finishes before the next one starts.
"""

import statistics
import sys
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import llmtrain
from llmtrain.monitor.events import read_lines

SETTINGS = (
    "model.vocab_size=32000 model.hidden_size=512 model.num_layers=8 data.seq_len=128 train.global_batch_size=2 "
    "train.steps=26 eval.every=0 checkpoint.every=5 checkpoint.keep=1"
)


def pause_seconds(*, background: bool) -> list[float]:
    with tempfile.TemporaryDirectory(dir=".") as folder, redirect_stdout(StringIO()):
        llmtrain.train([*SETTINGS.split(), *sys.argv[1:], f"run.dir={folder}", f"checkpoint.background={background}"])
        return [line["save_s"] for line in read_lines(Path(folder, "metrics.jsonl")) if line["save_s"]]


if __name__ == "__main__":
    medians = []
    for title, background in (("Blocking", False), ("Background", True)):
        medians.append(statistics.median(seconds := pause_seconds(background=background)))
        print(f"{title}: {', '.join(f'{one:.2f}' for one in seconds)} s")
    print(f"The median background save pauses training {medians[1] / medians[0]:.0%} as long as a blocking one.")
