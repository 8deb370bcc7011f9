import json
from pathlib import Path

from llmtrain.commands.arguments import Parser
from llmtrain.system.console import format_bytes, table


def main(arguments: list[str]) -> int:
    parser = Parser(
        "inspect",
        "List a run's checkpoints, verify their files, and say which can resume. It changes nothing.",
        "llmtrain inspect runs/llama2_tiny",
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's or a checkpoint's folder")
    parser.add_argument("--json", action="store_true", help="print only a JSON object")
    options = parser.parse_args(arguments)

    from llmtrain.tools.inspect import inspect_run

    entries = inspect_run(options.run.expanduser())
    resumes_from = next((entry.step for entry in reversed(entries) if entry.can_resume), None)
    if options.json:
        print(json.dumps({"checkpoints": [vars(entry) for entry in entries], "resumes_from": resumes_from}))
        return 0
    rows = [["Step", "Folder", "Saved for", "Size", "State", "Can resume"]]
    for entry in entries:
        name, can_resume = Path(entry.folder).name, "yes" if entry.can_resume else "no"
        rows.append([str(entry.step), name, entry.reason or "", format_bytes(entry.bytes), entry.state, can_resume])
    print(table(rows) if entries else "No checkpoint yet.")
    for entry in entries:
        if entry.problem:
            print(f"Step {entry.step}: {entry.problem}.")
    if resumes_from is not None:
        print(f"The newest that can resume is step {resumes_from}.")
    return 0
