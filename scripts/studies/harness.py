"""Time `llmtrain eval --tasks` beside lm-eval's own command, and compare their scores.

    .venv/bin/python -m scripts.studies.harness [MODEL]

The three tasks are made from the paragraphs of Python's built-in manual. The times include start-up.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import yaml

TASKS: dict[str, dict] = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "endings", "doc_to_target": 0},
    "text": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "{{endings[0].split()[0]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 16},
        "filter_list": [
            {"name": "none", "filter": [{"function": "regex", "regex_pattern": r"\S+"}, {"function": "take_first"}]}
        ],
    },
}
EXAMPLES = 32


def write_tasks(folder: Path) -> None:
    paragraphs = [part.split() for topic in topics.values() for part in topic.split("\n\n")]
    chosen = [words for words in paragraphs if 25 < len(words) < 90][::20][:EXAMPLES]
    endings = [" ".join(words[-6:]) for words in chosen]
    with (data := folder / "data.jsonl").open("w") as file:
        for number, words in enumerate(chosen):
            record = {"text": " ".join(words), "start": " ".join(words[:-6])}
            print(json.dumps(record | {"endings": (2 * endings)[number : number + 4]}), file=file)
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    for name, settings in TASKS.items():
        (folder / f"{name}.yaml").write_text(
            yaml.safe_dump({"task": name, "doc_to_text": "start", **source, **settings})
        )


def timed(module: str, arguments: str) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", module, *arguments.split()], check=True, capture_output=True, text=True
    )
    return time.perf_counter() - start, done.stdout


def main() -> None:
    model, names = next(iter(sys.argv[1:]), "HuggingFaceTB/SmolLM2-135M"), ",".join(TASKS)
    with tempfile.TemporaryDirectory() as folder:
        write_tasks(Path(folder))
        seconds, output = timed("llmtrain", f"eval {model} --tasks {names} --task-dir {folder} --device cpu --json")
        ours = json.loads(output)["tasks"]
        print(f"{ours}\n| Command | Seconds | Largest relative difference of a score |\n|---|--:|--:|")
        print(f"| `llmtrain eval` | {seconds:.0f} | |", flush=True)
        for size in (1, 16):
            options = f"--tasks {names} --include_path {folder} --batch_size {size} --output_path {folder}/{size}"
            seconds, _ = timed("lm_eval", f"--model_args pretrained={model},dtype=float32 --device cpu {options}")
            theirs = json.loads(next(Path(folder, str(size)).rglob("results*.json")).read_text())["results"]
            scores = ((theirs[task][f"{key},none"], value) for task in ours for key, value in ours[task].items())
            gap = max(abs(one - other) / (abs(one) or 1) for one, other in scores if other is not None)
            print(f"| `lm-eval --batch_size {size}` | {seconds:.0f} | {gap:.0e} |", flush=True)


if __name__ == "__main__":
    main()
