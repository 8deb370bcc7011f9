"""`llmtrain prepare`."""

import argparse
import json
import re
import shlex
import signal
from dataclasses import replace
from pathlib import Path

from llmtrain.commands.arguments import Parser, positive
from llmtrain.commands.data.corpus_options import find_inputs, reading_config
from llmtrain.errors import InputError, Interrupted
from llmtrain.system.console import format_count, logger
from llmtrain.system.process import handling_stop_signals


def main(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    with handling_stop_signals(_stop):
        _prepare(options)
    return 0


def _parser() -> Parser:
    parser = Parser(
        "prepare",
        "Tokenise text into PREFIX.bin and PREFIX.idx, on every core. After an interruption, run it again to resume.",
        "llmtrain prepare 'corpus/*.jsonl.zst' --tokenizer rwkv_world --output data/corpus",
    )
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a jsonl, text, CSV or Parquet file, a glob, folder or hub dataset")
    add("--tokenizer", required=True, metavar="T", help="bytes, rwkv_world, a hub name, a folder or a tokenizer file")
    add("--output", required=True, metavar="PREFIX", type=Path, help="the output files' path, without an extension")
    parser.add_reading_arguments()
    add("--eod-token", metavar="TOKEN", help="the end-of-document token, if the tokenizer does not define one")
    add("--split-pattern", metavar="PATTERN", help="for a .tiktoken file: a regular expression, or a name like gpt2")
    add("--special-tokens", action="store_true", help="encode a special token that occurs in a text as that token")
    parser.add_dataset_arguments()
    add("--workers", type=positive, metavar="N", help="worker processes, one per core by default; output is the same")
    add("--shard", type=_shard, metavar="I/N", help="run task I of N, counted from 0, and write PREFIX-0000I-of-0000N")
    add("--overwrite", action="store_true", help="replace an output that was made from other inputs")
    add("--json", action="store_true", help="print only a JSON object")
    return parser


def _shard(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([0-9]{1,5})/([0-9]{1,5})", text)) or int(found[1]) >= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text} is not I/N with I from 0 to N - 1, as in 0/8")
    return int(found[1]), int(found[2])


def _stop(number: int) -> None:
    raise Interrupted(f"Stopped by {signal.Signals(number).name}. Run the same command again to resume.")


def _prepare(options: argparse.Namespace) -> None:
    from llmtrain.data.binidx.sidecar import SKIPPED_ENDING, format_field_names, ignored_fields, warn_of_changed_records
    from llmtrain.data.binidx.writer import with_ending
    from llmtrain.data.prepare.encoders import TextEncoder, TokenIdEncoder
    from llmtrain.data.prepare.preparation import prepare
    from llmtrain.data.sources.paths import shard_prefix
    from llmtrain.tokenizers import absolute_name, load_tokenizer

    config = replace(reading_config(options), tokenizer=absolute_name(options.tokenizer))
    whole = options.output.expanduser()
    if whole.name in ("", ".."):
        raise InputError(f"--output {whole} is a folder. Give the start of the files' names, as in {whole / 'data'}.")
    whole = whole.with_suffix("") if whole.suffix in (".bin", ".idx") else whole

    sources, files = find_inputs(options, config)
    if len({source.kind for source in sources}) > 1:
        raise InputError("Some inputs hold text, and others token ids. Prepare them separately.")
    prefix = shard_prefix(whole, *options.shard) if options.shard else whole
    tokenizer = load_tokenizer(options.tokenizer, options.eod_token, options.split_pattern)
    encoder = TextEncoder(config, tokenizer) if sources[0].is_text else TokenIdEncoder(config, tokenizer)
    name = options.inputs[0] + " and others" * (len(options.inputs) > 1)
    sidecar, is_new = prepare(encoder, name, files, prefix, options.shard, overwrite=options.overwrite)
    warn_of_changed_records([sidecar], [with_ending(prefix, SKIPPED_ENDING)])

    ignored = ignored_fields([sidecar])
    if options.json:
        totals = {"documents": sidecar.documents, "tokens": sidecar.tokens, "skipped": sidecar.counts.get("skipped", 0)}
        print(json.dumps({"prefix": str(prefix)} | totals | {"ignored": ignored}))
        return
    if ignored:
        logger.info(f"Ignored: {format_field_names(ignored)}")
    logger.info(
        f"{'Wrote' if is_new else 'Already prepared:'} {prefix}.bin and .idx, {format_count(sidecar.tokens, 'token')} "
        f"in {format_count(sidecar.documents, 'document')} from {format_count(len(sidecar.sources), 'file')}.\n"
        f"To train on it: llmtrain data=binidx {shlex.quote(f'data.path={whole}')}"
    )
