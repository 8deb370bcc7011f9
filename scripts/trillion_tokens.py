"""Measure start-up time and memory on 10^12 tokens in 2,000 shards, for a new run and a resume at step 1,000,000.

    .venv/bin/python scripts/trillion_tokens.py

The files are sparse, so they take almost no disk space. The run may open at most 1,024 files. Imports are not timed.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from llmtrain.checkpoint.layout import Checkpoint, FileRecord
from llmtrain.data.binidx.reader import HEADER, MAGIC

SHARDS, DOCUMENTS, LENGTH = 2000, 500, 1_000_000


def make_corpus(folder: Path) -> None:
    columns = np.full(DOCUMENTS, LENGTH, "<i4"), 2 * LENGTH * np.arange(DOCUMENTS), np.arange(DOCUMENTS + 1)
    index = HEADER.pack(MAGIC, 1, 8, DOCUMENTS, DOCUMENTS + 1) + b"".join(column.tobytes() for column in columns)
    folder.mkdir()
    for number in range(SHARDS):
        (folder / f"{number:04}.idx").write_bytes(index)
        (folder / f"{number:04}.bin").touch()
        os.truncate(folder / f"{number:04}.bin", 2 * DOCUMENTS * LENGTH)


def move_to_step(run_dir: Path, step: int) -> None:
    """Rewrite the run's only checkpoint so that it appears to have been saved at `step`."""
    (folder,) = run_dir.glob("job_*")
    old = Checkpoint.read(folder)
    assert old is not None
    new = Checkpoint(folder.with_name(f"job_0_ckpt_{step}"), replace(old.manifest, step=step, files={}))
    state = json.loads(old.file(".data.json").read_text()) | {"step": step}
    old.file(".data.json").write_text(json.dumps(state))
    for ending in (".pt", ".data", ".data.json"):
        old.file(ending).rename(folder / new.file(ending).name)
    old.file(".success").unlink()
    folder.rename(new.folder)
    new.manifest.files.update({file.name: FileRecord.of(file.read_bytes()) for file in new.folder.glob("*.*")})
    new.file(".success").write_bytes(new.manifest.to_bytes())


def first_step(corpus: Path, run_dir: Path, stop_at: int) -> dict[str, Any]:
    settings = (
        f"model.vocab_size=32000 data.seq_len=512 train.global_batch_size=4 train.steps=2000000 train.stop_at={stop_at}"
    )
    command = [
        sys.executable,
        __file__,
        f"data.path={corpus}",
        f"run.dir={run_dir}",
        "train.compile=false",
        "eval.max_tokens=1",
        *settings.split(),
    ]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def train_and_time(overrides: list[str]) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    import torch._dynamo  # The optimizer imports it.

    import llmtrain
    from llmtrain.system.hardware import peak_memory
    from llmtrain.training.loop import Trainer

    real, start, seen = Trainer.train_step, time.perf_counter(), []

    def timed(run: Any, step: int) -> Any:
        seen.append({"step": step, "seconds": time.perf_counter() - start})
        return real(run, step)

    Trainer.train_step = timed  # type: ignore[method-assign,assignment]
    llmtrain.train(overrides)
    print(json.dumps(seen[0] | {"peak_bytes": peak_memory(torch.device("cpu"))}))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        corpus, run_dir = Path(scratch, "corpus"), Path(scratch, "run")
        make_corpus(corpus)
        fresh = first_step(corpus, run_dir, 1)
        move_to_step(run_dir, 999_999)
        for one in (fresh, first_step(corpus, run_dir, 1_000_000)):
            print(f"Step {one['step']:,} starts after {one['seconds']:.1f} s; peak {one['peak_bytes'] / 1e6:.0f} MB.")


if __name__ == "__main__":
    train_and_time(sys.argv[1:]) if sys.argv[1:] else main()
