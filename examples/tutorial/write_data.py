"""Write the tutorial's data into the working directory, from the docstrings of the Python that runs this."""

import ast
import json
import random
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

QUESTIONS = 300
NOT_LIBRARY = {"site-packages", "dist-packages", "test", "idlelib", "lib2to3", "encodings"}
TASK = """\
task: docstrings
dataset_path: json
dataset_kwargs: {data_files: {test: tasks/docstrings.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{name}}:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - {metric: acc_norm, aggregation: mean, higher_is_better: true}
"""


def docstrings() -> Iterator[tuple[str, str]]:
    root = Path(sysconfig.get_path("stdlib"))
    for path in sorted(root.rglob("*.py")):
        parts = path.relative_to(root).with_suffix("").parts
        if NOT_LIBRARY.isdisjoint(parts):
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(path.read_bytes())
            for node in ast.walk(tree):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                    yield f"{parts[0]}.{node.name}", text


def write(name: str, records: Iterable[dict]) -> None:
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def main() -> None:
    documents, rng = list(docstrings()), random.Random(0)
    first_lines = {name: text.partition("\n")[0] for name, text in documents if "._" not in name}
    summaries = [(name, line) for name, line in first_lines.items() if line.endswith(".") and len(line) > 20]
    rng.shuffle(summaries)
    asked, taught = summaries[:QUESTIONS], summaries[QUESTIONS:]
    held_out = dict(asked)

    write("raw.jsonl", ({"text": f"{name}: {text}"} for name, text in documents if name not in held_out))
    write("summaries.jsonl", ({"text": f"{name}: {line}"} for name, line in taught))
    write("chat.jsonl", ({"prompt": f"What does {name} do?", "response": line} for name, line in taught))
    questions = []
    for name, line in asked:
        choices = rng.sample([other for _, other in asked if other != line], 3)
        choices.insert(answer := rng.randrange(4), line)
        questions.append({"name": name, "choices": choices, "answer": answer})
    write("tasks/docstrings.jsonl", questions)
    Path("tasks/docstrings.yaml").write_text(TASK)
    print(f"Wrote {len(documents):,} docstrings, {len(taught):,} chats and {len(asked)} benchmark questions.")


if __name__ == "__main__":
    main()
