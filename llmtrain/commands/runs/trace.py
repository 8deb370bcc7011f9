"""`llmtrain trace`."""

import json
from itertools import islice

from llmtrain.commands.arguments import Parser, positive
from llmtrain.system.formatting import counted
from llmtrain.system.log import logger, progress_logger
from llmtrain.monitor.events import run_folder

_SHOWN_TOKENS = 40


def main(arguments: list[str]) -> int:
    parser = Parser(
        "trace",
        "Print what a step trained on: each sample's tokens, and the files and documents that they came from.\n"
        "Documents and offsets count from 0.",
        "llmtrain trace runs/llama2_tiny --step 120",
    )
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    parser.add_argument("--step", type=positive, required=True, metavar="N", help="as in metrics.jsonl")
    parser.add_argument("--abandoned", type=positive, metavar="K", help="the step as it was before the K-th rollback")
    parser.add_argument("--data", nargs="+", metavar="PATH", help="where the sources are, if they have moved")
    parser.add_argument("--full", action="store_true", help=f"show all of each document, not {_SHOWN_TOKENS} tokens")
    parser.add_argument("--json", action="store_true", help="print only a JSON list of the samples")
    options = parser.parse_args(arguments)
    run_dir = run_folder(options.run)

    from llmtrain.tools.trace import trace

    found = trace(run_dir, options.step, abandoned=options.abandoned, data_path=options.data)
    if options.json:
        print(json.dumps(found.samples))
        return 0
    print(f"Step {options.step} is batch {found.batch}, of {counted(len(found.samples), 'sample')}.")
    for row, sample in enumerate(found.samples):
        print(f"\nSample {row}")
        tokens = iter(sample["tokens"])
        for place in sample["sources"]:
            ids = list(islice(tokens, place["length"]))
            shown = ids if options.full else ids[:_SHOWN_TOKENS]
            origin = (
                " (from {file}, document {document})".format(**place["prepared_from"])
                if "prepared_from" in place
                else ""
            )
            print(f"  {place['file']}, document {place['document']}{origin}: {len(ids)} tokens from {place['offset']}")
            # As a literal, so that a document's control characters cannot steer the terminal.
            text = repr(found.tokenizer.decode(shown) if found.tokenizer else shown)
            print(f"    {text}{' ...' * (len(shown) < len(ids))}")
    return 0
