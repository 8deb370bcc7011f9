"""Compare the throughput of `llmtrain prepare` with the bare tokenizer and `datasets.map`, and show how it scales.

    .venv/bin/python scripts/benchmark_prepare.py [--tokenizers rwkv_world tokenizer.json]

The text is the embedded corpus, repeated and cut into documents of 2,000 characters. `prepare` is timed as a whole
command, including start-up, reading and writing. The bare tokenizer is timed on texts in memory and writes nothing.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil

from llmtrain.data.sources import embedded
from llmtrain.storage import hub
from llmtrain.system.process import usable_cores

_DOCUMENT, _BATCH = 2000, 1000


def bare_tokenizer(name: str) -> Callable[[list[str]], Any]:
    """Return the tokenizer library's batch encode function, which uses the library's own threads."""
    if name == "rwkv_world":
        from pyrwkv_tokenizer import RWKVTokenizer

        return RWKVTokenizer().encode_batch
    if name.endswith(".model"):
        from sentencepiece import SentencePieceProcessor

        pieces = SentencePieceProcessor(name)
        return lambda texts: pieces.encode(texts, num_threads=usable_cores())
    from tokenizers import Tokenizer

    path = hub.locate(name, ["tokenizer.json"], "tokenizer")
    backend = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
    return lambda texts: [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]


def documents(count: int) -> list[str]:
    whole = "".join(embedded.documents())
    return list(islice(cycle([whole[start : start + _DOCUMENT] for start in range(0, len(whole), _DOCUMENT)]), count))


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def prepare(corpus: Path, name: str) -> tuple[float, int]:
    """Run `llmtrain prepare`, and return its duration in seconds and the summed peak memory of its processes."""
    command = [
        "-m",
        "llmtrain",
        "prepare",
        str(corpus),
        "--tokenizer",
        name,
        "--output",
        f"{corpus}-out",
        "--overwrite",
    ]
    start, peaks = time.perf_counter(), {}
    with psutil.Popen([sys.executable, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        members: list[psutil.Process] = []
        while process.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                if len(members) <= usable_cores():  # Listing the children scans /proc, which slows the benchmark.
                    members = [process, *process.children()]
                for member in members:
                    peaks[member.pid] = int(
                        Path(f"/proc/{member.pid}/status").read_text().split("VmHWM:")[1].split()[0]
                    )
            time.sleep(0.1)
    assert process.returncode == 0
    return time.perf_counter() - start, 1024 * sum(peaks.values())


def map_with_datasets(corpus: Path, name: str) -> float:
    """Time `map` alone, after the file is loaded. The tokenizer's own threads provide the parallelism."""
    import datasets

    datasets.disable_progress_bars()
    encode, cache = bare_tokenizer(name), corpus.with_name("datasets")
    dataset = datasets.Dataset.from_json(str(corpus), cache_dir=str(cache))
    options = {"batched": True, "batch_size": _BATCH, "remove_columns": ["text"], "new_fingerprint": "tokenised"}
    seconds = seconds_of(lambda: dataset.map(lambda batch: {"ids": encode(batch["text"])}, **options))
    shutil.rmtree(cache)
    return seconds


def measure(name: str, options: argparse.Namespace, scratch: Path) -> str:
    encode, sample = bare_tokenizer(name), documents(_BATCH)
    texts = documents(round(options.seconds / min(seconds_of(lambda: encode(sample)) for _ in range(2))) * _BATCH)
    tenth, corpus = scratch / "tenth.jsonl", scratch / "corpus.jsonl"
    for path, part in ((tenth, texts[: len(texts) // 10]), (corpus, texts)):
        with path.open("w") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in part)
    os.sync()

    def encode_all() -> None:
        for first in range(0, len(texts), _BATCH):
            encode(texts[first : first + _BATCH])

    rounds = [
        (seconds_of(encode_all), *prepare(corpus, name), map_with_datasets(corpus, name)) for _ in range(options.rounds)
    ]
    bare, ours, peak, mapped = map(statistics.median, zip(*rounds, strict=True))
    small_seconds, small_peak = prepare(tenth, name)
    size = sum(len(text.encode()) for text in texts) / 1e6
    speeds = " | ".join(f"{size / seconds:.1f}" for seconds in (bare, mapped, ours))
    scaling = f"{small_seconds:.1f} s, {small_peak / 1e6:.0f} MB | {ours:.1f} s, {peak / 1e6:.0f} MB"
    return f"| {Path(name).name} | {size:,.0f} MB | {speeds} | {bare / ours:.0%} | {scaling} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizers", nargs="+", default=["rwkv_world", "openai-community/gpt2"])
    parser.add_argument("--seconds", type=float, default=40, help="size the input to take the bare tokenizer this long")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{usable_cores()} cores; speeds in MB/s\n")
    print(
        "| Tokenizer | Text | Bare | `datasets.map` | `prepare` | `prepare` / bare | 10% of the text | All the text |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in options.tokenizers:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(name, options, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
