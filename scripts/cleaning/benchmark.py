"""Compare the speed of `llmtrain clean` with datatrove used directly, and show how it scales.

    .venv/bin/python -m scripts.cleaning.benchmark [FILE...] [--megabytes 20] [--only speed|scale]

The documents are random lines of the files, or of Python's standard library, about 3 KB each. A tenth are exact copies,
a tenth near copies and a tenth junk. Each run is a whole command on two workers. Its time is the CPU time of all its
processes, and its memory the peak of the largest one.

Both baselines are datatrove's usual pipeline of its own readers, writers, exact and MinHash stages, with llmtrain's
filters. One has datatrove's default shingles and buckets, and one llmtrain's. They get the input as one file per task.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scripts.cleaning.planting import JUNK_KINDS, junk, near_copy, paragraphs, write_jsonl

_WORKERS, _BASELINE_TASKS = 2, 4


def documents(files: list[Path], size: float) -> Iterator[str]:
    rng, recent = random.Random(0), deque[str](maxlen=1000)
    pools = [[line for part in paragraphs(file) for line in part.split("\n")] for file in [*files, None]]
    counts = [3000 * len(lines) // len("\n".join(lines).encode()) for lines in pools]
    while size > 0:
        if (draw := rng.random()) < 0.7 or not recent:
            source = rng.randrange(len(pools))
            recent.append(text := "\n".join(rng.choices(pools[source], k=counts[source])))
        elif draw < 0.9:
            text = rng.choice(recent) if draw < 0.8 else near_copy(rng.choice(recent), rng)
        else:
            text = junk(rng.choice(JUNK_KINDS), rng)
        size -= len(text.encode())
        yield text


def run_datatrove(source: str, folder: str, *, has_own_shingles: bool) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline import dedup
    from datatrove.pipeline.filters import LambdaFilter
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    from llmtrain.cleaning.stages.duplicates import CONFIGS
    from llmtrain.cleaning.stages.quality import QualityFilter
    from llmtrain.cleaning.stages.shingles import shingles
    from llmtrain.cleaning.stages.text import Splitter, words

    def text_of(document: Any) -> str:
        return document.text

    def run(name: str, tasks: int, *steps: Any) -> None:
        LocalPipelineExecutor(list(steps), tasks, _WORKERS, f"{folder}/logs/{name}", start_method="fork").run()

    def writer(name: str) -> Any:
        return JsonlWriter(f"{folder}/{name}", compression="gzip" if name == "output" else None)

    exact, near = dedup.ExactDedupConfig(text_of), dedup.MinhashConfig() if has_own_shingles else CONFIGS["near"]
    signature = dedup.MinhashDedupSignature(f"{folder}/near", near, Splitter(words))
    if not has_own_shingles:
        signature.get_shingles = lambda text: shingles(text).short.reshape(-1, 1)
    judge, tasks = QualityFilter("basic").reason_to_remove, _BASELINE_TASKS
    quality = LambdaFilter(lambda document: not judge(document.text), writer("junk"))
    run("1", tasks, JsonlReader(source), quality, writer("passed"), dedup.ExactDedupSignature(f"{folder}/exact", exact))
    run("2", 1, dedup.ExactFindDedups(f"{folder}/exact", f"{folder}/exact_copies", exact))
    unique = dedup.ExactDedupFilter(f"{folder}/exact_copies", exact, writer("exact_removed"))
    run("3", tasks, JsonlReader(f"{folder}/passed"), unique, writer("unique"), signature)
    run("4", near.num_buckets, dedup.MinhashDedupBuckets(f"{folder}/near", f"{folder}/pairs", config=near))
    run("5", 1, dedup.MinhashDedupCluster(f"{folder}/pairs", f"{folder}/near_copies", near))
    last = dedup.MinhashDedupFilter(f"{folder}/near_copies", writer("near_removed"))
    run("6", tasks, JsonlReader(f"{folder}/unique"), last, writer("output"))


def measure(name: str, size: int, *arguments: object) -> None:
    start = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=quiet, stderr=quiet)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, arguments
    cpu, wall = usage.ru_utime + usage.ru_stime, time.perf_counter() - start
    cells = f"{size / 1e6:.0f} | {cpu:.1f} | {wall:.1f} | {size / 1e6 / cpu:.2f} | {usage.ru_maxrss / 1024:.0f}"
    print(f"| {name} | {cells} |", flush=True)


def measure_clean(name: str, source: Path) -> None:
    with tempfile.TemporaryDirectory() as output:
        measure(name, source.stat().st_size, "llmtrain", "clean", source, "--output", output, "--workers", _WORKERS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="more text to draw lines from")
    parser.add_argument("--megabytes", type=float, default=20, help="the size of the smaller input")
    parser.add_argument("--only", choices=["speed", "scale"])
    parser.add_argument("--baseline", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.baseline:
        return run_datatrove(*options.baseline[:2], has_own_shingles=options.baseline[2] == "its own")

    print("| Run | MB | CPU seconds | Seconds | MB/s per core | Peak MiB |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        folder, texts = Path(name), list(documents(options.files, options.megabytes * 1e6))
        measure_clean("llmtrain clean", source := write_jsonl(folder / "small.jsonl", texts))
        if options.only != "scale":
            (folder / "parts").mkdir()
            for task in range(_BASELINE_TASKS):
                write_jsonl(folder / f"parts/{task}.jsonl", texts[task::_BASELINE_TASKS])
            for number, kind in enumerate(("its own", "llmtrain's")):
                arguments = (__spec__.name, "--baseline", folder / "parts", folder / str(number), kind)
                measure(f"datatrove, with {kind} shingles", source.stat().st_size, *arguments)
        if options.only != "speed":
            source = write_jsonl(folder / "large.jsonl", documents(options.files, options.megabytes * 1e7))
            measure_clean("llmtrain clean, ten times the input", source)
    return None


if __name__ == "__main__":
    main()
