"""Count what `llmtrain clean` removes of real text, and of the copies, leaks and junk that are planted in it.

    .venv/bin/python -m scripts.cleaning.accuracy [FILE...]

Each file is measured by itself, and so is Python's standard library. The paragraphs or records are judged by the
filters as they are. For the rest they are joined into documents of 300 to 3,000 characters. A tenth of those become the
benchmark, and exactly 13 words of each are planted in another tenth, in capitals and on lines of their own.
"""

import argparse
import gzip
import json
import random
import re
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from llmtrain.cli import main as llmtrain
from llmtrain.data.sources import embedded
from scripts.cleaning.planting import JUNK_KINDS, joined, junk, near_copy, paragraphs, write_jsonl


def kept(files: dict[str, list[str]], benchmark: list[str], *flags: str) -> dict[str, int]:
    """Clean the files, and return how many documents of each are left."""
    with tempfile.TemporaryDirectory() as name, redirect_stdout(StringIO()):
        folder = Path(name)
        paths = [str(write_jsonl(folder / f"{key}.jsonl", texts)) for key, texts in files.items()]
        against = ["--against", str(write_jsonl(folder / "benchmark.jsonl", benchmark))] if benchmark else []
        assert llmtrain(["clean", *paths, "--output", f"{folder}/out", *against, *flags]) == 0
        lines = [line for shard in folder.glob("out/*.gz") for line in gzip.decompress(shard.read_bytes()).splitlines()]
    origins = [Path(json.loads(line)["llmtrain_origin"]["file"]).stem for line in lines]
    return {key: origins.count(key) for key in files}


def removed(files: dict[str, list[str]], left: dict[str, int]) -> dict[str, str]:
    return {key: f"{len(texts) - left[key]:,} of {len(texts):,}" for key, texts in files.items()}


def words(text: str) -> list[str]:
    return re.findall(r"[\u3400-\u9fff]|[^\W_\u3400-\u9fff]+", text.lower().replace("'", ""))


def runs_of_13(text: str) -> set[tuple[str, ...]]:
    found = words(text)
    return {tuple(found[start : start + 13]) for start in range(len(found) - 12)}


def measure(file: Path | None) -> dict[str, str]:
    rng, parts = random.Random(0), paragraphs(file)
    filtered = {"clean text": parts if file else embedded.documents()}
    filtered |= {kind: [junk(kind, rng) for _ in range(300)] for kind in JUNK_KINDS}
    result = removed(filtered, kept(filtered, [], "--no-exact-dedup", "--no-near-dedup"))

    documents = [one for third, size in enumerate((300, 1000, 3000)) for one in joined(parts[third::3], size)]
    rng.shuffle(documents)
    tenth = len(documents) // 10
    questions, hosts, distinct = documents[:tenth], documents[tenth : 2 * tenth], documents[2 * tenth :]
    copies = {"distinct": distinct, "exact copies": rng.sample(distinct, len(distinct))}
    copies["near copies"] = [near_copy(text, rng) for text in copies["exact copies"]]
    result |= removed(copies, kept(copies, [], "--filters=none"))

    passages = ["\n".join(some[5:18]).upper() for some in map(words, questions) if len(some) >= 18]
    leaks = {"leaks": [f"{host[:150]} {one} {host[150:]}" for host, one in zip(hosts, passages, strict=False)]}
    known = {run for text in questions for run in runs_of_13(text)}
    leaks["documents without a leak"] = [text for text in distinct if known.isdisjoint(runs_of_13(text))]
    return result | removed(leaks, kept(leaks, questions, "--filters=none", "--no-exact-dedup", "--no-near-dedup"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="clean text, as jsonl or plain text")
    results = {file.name if file else "Python": measure(file) for file in [*parser.parse_args().files, None]}
    print(f"| Removed | {' | '.join(results)} |\n|---|{'--:|' * len(results)}")
    for key in results["Python"]:
        print(f"| {key} | {' | '.join(result[key] for result in results.values())} |")


if __name__ == "__main__":
    main()
