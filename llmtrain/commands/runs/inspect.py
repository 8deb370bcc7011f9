"""`llmtrain inspect`."""

import json
from pathlib import Path

from llmtrain.commands.arguments import Parser
from llmtrain.system.formatting import format_bytes, table
from llmtrain.system.log import logger, progress_logger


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

    found = inspect_run(options.run.expanduser())
    resumes_from = next((one.step for one in reversed(found) if one.can_resume), None)
    if options.json:
        print(json.dumps({"checkpoints": [vars(one) for one in found], "resumes_from": resumes_from}))
        return 0
    rows = [
        (
            str(one.step),
            Path(one.folder).name,
            one.reason or "",
            format_bytes(one.bytes),
            one.state,
            "yes" if one.can_resume else "no",
        )
        for one in found
    ]
    print(
        table([("Step", "Folder", "Saved for", "Size", "State", "Can resume"), *rows]) if rows else "No checkpoint yet."
    )
    for one in found:
        if one.problem:
            print(f"Step {one.step}: {one.problem}.")
    if resumes_from is not None:
        print(f"The newest that can resume is step {resumes_from}.")
    return 0
