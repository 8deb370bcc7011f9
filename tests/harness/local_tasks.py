"""Tasks of every kind, as lm-eval's YAML files, with datasets on disk."""

import json
import random
from pathlib import Path

import yaml

_WORDS = "def return self import value the of if else None for in class name 清晨 é".split(" ")  # noqa: SIM905
LIKELIHOOD = "choice,letter,cloze,text"
ALL = f"{LIKELIHOOD},writing"


def _metrics(*names, **settings):
    return [{"metric": name} | settings for name in names]


def write_task(folder, name, records, **settings):
    (folder := Path(folder).resolve()).mkdir(exist_ok=True)
    (data := folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | source | settings))


def write_tasks(folder="tasks", count=12):
    """`logged.py` makes the log-likelihoods and the generated texts visible as metrics."""
    rng = random.Random(0)

    def words(most):
        return " ".join(rng.choices(_WORDS, k=rng.randint(1, most)))

    questions = [{"q": words(12), "choices": [words(3) for _ in range(3)], "gold": n % 3} for n in range(count)]
    questions[1]["q"], questions[2]["q"] = "", "a <|endoftext|> b "
    asked = {"output_type": "multiple_choice", "doc_to_text": "{{q}}", "doc_to_target": "gold"}
    write_task(folder, "choice", questions, **asked, doc_to_choice="choices", metric_list=_metrics("acc", "acc_norm"))
    write_task(folder, "letter", questions, **asked, doc_to_choice=list("ABC"), metric_list=_metrics("acc"))
    answered = {"doc_to_text": "{{q}}", "doc_to_target": "{{choices[0]}}"}
    own = _metrics("likelihood", "acc", aggregation="mean", higher_is_better=True)
    write_task(folder, "cloze", questions, **answered, output_type="loglikelihood", metric_list=own)
    texts = [{"text": words(60)} for _ in range(4)]
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"}
    write_task(folder, "text", texts, **rolling, metric_list=_metrics("byte_perplexity", "bits_per_byte"))
    writing = {"output_type": "generate_until", "generation_kwargs": {"until": ["\n", "ee"], "max_gen_toks": 9}}
    own = _metrics("checksum", aggregation="mean", higher_is_better=True)
    write_task(folder, "writing", questions[2:], **answered, **writing, metric_list=own)
    Path(folder, "logged.py").write_text(
        "import zlib\n"
        "cloze = lambda doc, results: {'likelihood': results[0][0], 'acc': results[0][1]}\n"
        "writing = lambda doc, results: {'checksum': zlib.crc32((doc['q'] + results[0]).encode())}\n"
    )
    for name in ("cloze", "writing"):
        with Path(folder, f"{name}.yaml").open("a") as file:
            file.write(f"process_results: !function logged.{name}\n")
    return str(Path(folder).resolve())
