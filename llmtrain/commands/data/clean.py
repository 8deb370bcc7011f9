"""`llmtrain clean`."""

import argparse
import json
import re
import shlex
import shutil
import signal
from dataclasses import asdict, fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from llmtrain.commands.arguments import Parser, positive
from llmtrain.commands.data.corpus_options import find_inputs, reading_config
from llmtrain.errors import InputError, Interrupted, missing_extra
from llmtrain.system.console import format_count, logger, progress_logger
from llmtrain.system.process import handling_stop_signals, usable_cores

_EXTRA = ("datatrove", "regex", "trafilatura", "w3lib", "warcio")
_LISTED_FILES = 20


def main(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise missing_extra("`llmtrain clean`", "clean", missing[0])
    if options.sbatch and not options.slurm:
        raise InputError("--sbatch applies only on Slurm. Add --slurm PARTITION.")
    if options.slurm and not shutil.which("sbatch"):
        raise InputError("--slurm needs sbatch, which is not on PATH. Run the command on the cluster's login node.")
    options.output = options.output.expanduser()
    with handling_stop_signals(_stop):
        summary = _clean(options)
    if summary:
        _report(summary, options)
    return 0


def _parser() -> Parser:
    parser = Parser(
        "clean",
        "Remove junk, copies and benchmark leaks from a corpus, on every core. After an interruption, run it again to "
        "resume.",
        "llmtrain clean crawl/ --against gsm8k-test.jsonl --output data/cleaned",
    )
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="whatever `prepare` reads as text, and WARC and WET files")
    add("--output", required=True, metavar="DIR", type=Path, help="a new or empty folder for the shards and the report")
    filters = "basic, the default, removes junk in any language; fineweb adds FineWeb's rules for English prose"
    add("--filters", choices=["basic", "fineweb", "none"], default="basic", help=filters)
    add("--no-exact-dedup", dest="exact_dedup", action="store_false", help="turn off exact deduplication")
    add("--no-near-dedup", dest="near_dedup", action="store_false", help="turn off near-deduplication")
    against = "remove the documents that share 13 consecutive words with a record of these files"
    add("--against", nargs="+", action="extend", default=[], metavar="FILE", help=against)
    add("--mask-pii", action="store_true", help="replace the e-mail and IP addresses in the text")
    parser.add_reading_arguments()
    parser.add_dataset_arguments()
    add("--workers", type=positive, metavar="N", help="tasks at a time, one per core by default; output is the same")
    add("--slurm", metavar="PARTITION", help="submit the work to this Slurm partition, and return")
    add("--sbatch", type=_setting, action="append", default=[], metavar="KEY=VALUE", help="such as account=lab")
    add("--overwrite", action="store_true", help="replace an output that was made from other inputs or options")
    add("--json", action="store_true", help="print only a JSON object")
    return parser


def _setting(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"(?:--)?([a-z][a-z-]+)(?:=(.*))?", text)):
        raise argparse.ArgumentTypeError(f"{text} is not a long option of sbatch, as in time=2:00:00")
    return found[1], found[2] or ""


def _stop(number: int) -> None:
    raise Interrupted(f"Stopped by {signal.Signals(number).name}. Run the same command again to resume.")


def _clean(options: argparse.Namespace) -> dict[str, Any] | None:
    from llmtrain.cleaning.folder import Request, refuse_overlap
    from llmtrain.cleaning.job import Job, Options, log_folder
    from llmtrain.cleaning.local import run_locally
    from llmtrain.cleaning.run import clean
    from llmtrain.cleaning.warc import WARC_ENDINGS
    from llmtrain.data.sources.paths import find_source

    def execute(job: Job) -> None:
        if not options.slurm:
            return run_locally(job, options.workers or usable_cores())
        from llmtrain.cleaning.slurm import submit

        ids = submit(job, options.slurm, dict(options.sbatch), options.workers)
        return progress_logger.info(
            f"Submitted the Slurm jobs {', '.join(ids)}, whose logs are in {log_folder(job.output)}.\n"
            "When they have ended, run the same command again. It prints the report, or resumes after a failure."
        )

    config = reading_config(options)
    refuse_overlap(options.output, [*options.inputs, *options.against])
    # With a text field named, finding the files reads none of them, so a broken one cannot stop the others.
    config = replace(config, text_field="text")
    files = find_inputs(options, config, WARC_ENDINGS)[1]
    benchmarks = [file for name in options.against for file in find_source(name, "jsonl", "--against", config).files]
    chosen = Options(**{key.name: vars(options)[key.name] for key in fields(Options)})
    settings = asdict(chosen) | {"subset": config.subset, "split": config.split}
    request = Request.of(options.inputs, options.against, settings, [*files, *benchmarks])
    return clean(files, benchmarks, options.output, chosen, request, execute, overwrite=options.overwrite)


def _report(summary: dict[str, Any], options: argparse.Namespace) -> None:
    from llmtrain.cleaning import report
    from llmtrain.cleaning.job import REMOVED
    from llmtrain.data.sources.cleaned import REPORT

    output, kept = options.output, summary["documents_out"]
    if options.json:
        print(json.dumps(summary))
    else:
        aside = f", and what was removed is in {output / REMOVED}" if kept < summary["documents_in"] else ""
        logger.info(f"{report.text(summary)}\nThe report is {output / REPORT}{aside}.")
        if kept:
            logger.info(f"Next: llmtrain prepare {shlex.quote(str(output))} --tokenizer T --output PREFIX")
    if not kept:
        logger.warning("No document is left. The report says why; --filters none turns the quality filters off.")
    if broken := summary["broken"]:
        message = "\n  ".join(
            [
                f"{format_count(len(broken), 'file')} could not be read in full. Everything else was cleaned, and "
                f"{output / report.BROKEN_LOG} lists every problem.",
                *report.problems(summary)[:_LISTED_FILES],
            ]
        )
        if any(entry["failure"] for entry in broken):
            raise InputError(message)
        if not options.skip_bad:
            raise InputError(f"{message}\nTo accept the output without the broken records, add --skip-bad.")
        logger.warning(message)
