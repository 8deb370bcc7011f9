import json
from itertools import islice

from llmtrain.commands.arguments import Parser, positive
from llmtrain.monitor.events import run_folder
from llmtrain.system.console import format_count

_SHOWN_TOKENS = 40


def main(arguments: list[str]) -> int:
    parser = Parser(
        "trace",
        "Print what a step trained on: each sample's tokens, and the files and documents that they came from.\n"
        "Documents and offsets count from 0, and lines from 1.",
        "llmtrain trace runs/llama2_tiny --step 120",
    )
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    parser.add_argument("--step", type=positive, required=True, metavar="N", help="the step, as in metrics.jsonl")
    parser.add_argument("--abandoned", type=positive, metavar="K", help="the step as it was before the K-th rollback")
    parser.add_argument("--data", nargs="+", metavar="PATH", help="where the sources are, if they have moved")
    parser.add_argument("--full", action="store_true", help=f"show all of each document, not {_SHOWN_TOKENS} tokens")
    parser.add_argument("--json", action="store_true", help="print only a JSON list of the samples")
    options = parser.parse_args(arguments)
    run_dir = run_folder(options.run)

    from llmtrain.data.sources.cleaned import format_origin
    from llmtrain.tools.trace import trace

    result = trace(run_dir, options.step, abandoned=options.abandoned, data_path=options.data)
    if options.json:
        print(json.dumps(result.samples))
        return 0
    print(f"Step {options.step} is batch {result.batch}, of {format_count(len(result.samples), 'sample')}.")
    for index, sample in enumerate(result.samples):
        print(f"\nSample {index}")
        tokens = iter(sample["tokens"])
        for source in sample["sources"]:
            ids = list(islice(tokens, source["length"]))
            shown = ids if options.full else ids[:_SHOWN_TOKENS]
            where = "{file}, document {document}".format(**source)
            if "prepared_from" in source:
                where += " (from {file}, document {document})".format(**source["prepared_from"])
            if "cleaned_from" in source:
                where += f" (cleaned from {format_origin(source['cleaned_from'])})"
            print(f"  {where}: {len(ids)} tokens from offset {source['offset']}")
            # repr keeps a document's control characters from affecting the terminal.
            text = repr(result.tokenizer.decode(shown) if result.tokenizer else shown)
            print(f"    {text} ..." if len(shown) < len(ids) else f"    {text}")
    return 0
