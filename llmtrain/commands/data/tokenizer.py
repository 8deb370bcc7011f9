"""`llmtrain tokenizer`."""

import argparse
import json
import os
import shlex
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from llmtrain.commands.arguments import Parser, positive
from llmtrain.commands.data.corpus_options import find_inputs, reading_config
from llmtrain.errors import InputError
from llmtrain.storage.files import reporting_read_errors, reporting_write_errors, write_synced
from llmtrain.system.console import format_bytes, format_count, logger, progress_logger

if TYPE_CHECKING:
    from llmtrain.data.prepare.text_sample import TextSample
    from llmtrain.tokenizers import Tokenizer

_LARGEST_VOCABULARY = 1_000_000


def main(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)

    from llmtrain.data.prepare.text_sample import sample_text
    from llmtrain.tokenizers import load_tokenizer, stored_files
    from llmtrain.tokenizers.training import as_bpe, train_tokenizer, untrained_tokenizer

    output, config = options.output.expanduser(), reading_config(options)
    _check_output(output)
    _refuse_token_ids(name for name in options.inputs if name.endswith((".bin", ".idx", ".npy")))
    sources, files = find_inputs(options, config)
    _refuse_token_ids(source.name for source in sources if not source.is_text)
    if options.extend is not None:
        start = as_bpe(load_tokenizer(options.extend, options.eod_token, options.split_pattern), options.extend)
    elif options.eod_token:
        raise InputError("--eod-token names the end token of the tokenizer of --extend. Add that, or leave it out.")
    else:
        start = untrained_tokenizer(options.split_pattern)
    _check_vocab_size(options, start.vocab_size)

    sample = sample_text(files, config, options.sample_mib << 20, start.token_strings()[start.eod_id])
    _announce(sample)
    tokenizer = train_tokenizer(start, sample.training, options.vocab_size)
    if tokenizer.vocab_size < options.vocab_size:
        more = "raise --sample-mib" if sample.size < sample.corpus_size else "give more text"
        remedy = f"Use --vocab-size {tokenizer.vocab_size}, or" if tokenizer.vocab_size > start.vocab_size else "Please"
        raise InputError(
            f"The text yields only {format_count(tokenizer.vocab_size - start.vocab_size, 'new token')}, since no "
            f"other pair of tokens occurs twice in it. {remedy} {more}."
        )
    _write(output, stored_files(tokenizer))
    _report(options, output, sample, start, tokenizer)
    return 0


def _parser() -> Parser:
    parser = Parser(
        "tokenizer",
        "Train a byte-level BPE tokenizer with a chat template, or add tokens to an existing tokenizer.",
        "llmtrain tokenizer 'corpus/*.jsonl.zst' --vocab-size 32768 --output tokenizers/mine",
    )
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a jsonl, text, CSV or Parquet file, a glob, folder or hub dataset")
    add("--vocab-size", required=True, type=positive, metavar="N", help="the final size, old and special tokens too")
    add("--output", required=True, metavar="DIR", type=Path, help="a new or empty folder")
    add("--extend", metavar="TOKENIZER", help="keep this tokenizer's ids: bytes, a hub name, a folder or a file")
    add("--sample-mib", type=positive, default=32, metavar="N", help="the most text to train on; by default 32 MiB")
    parser.add_reading_arguments()
    add("--eod-token", metavar="TOKEN", help="the end token of the tokenizer to extend, if it does not define one")
    add("--split-pattern", metavar="PATTERN", help="for a new tokenizer or a .tiktoken file: a regex, or a name")
    parser.add_dataset_arguments()
    add("--json", action="store_true", help="print only a JSON object")
    return parser


def _refuse_token_ids(names: Iterable[str]) -> None:
    for name in names:
        raise InputError(f"{name} holds token ids, but a tokenizer is trained on text. Name the original text.")


def _check_vocab_size(options: argparse.Namespace, taken: int) -> None:
    if options.vocab_size <= taken:
        owner = options.extend or "the bytes and the special tokens"
        raise InputError(
            f"--vocab-size {options.vocab_size} leaves no room for new tokens: it is the total, and includes the "
            f"{taken:,} of {owner}. To add {options.vocab_size:,}, use --vocab-size {taken + options.vocab_size}."
        )
    if options.vocab_size > _LARGEST_VOCABULARY:
        raise InputError(f"--vocab-size {options.vocab_size} is too large. The maximum is {_LARGEST_VOCABULARY}.")


def _check_output(output: Path) -> None:
    with reporting_read_errors(output):
        nearest = next(path for path in (output, *output.absolute().parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise InputError(f"Cannot write to --output {output}: {nearest} is not a writable folder. Choose another.")
        if nearest == output and any(output.iterdir()):
            raise InputError(f"--output {output} is not empty. Choose a new folder, or empty it.")


def _write(output: Path, files: dict[str, bytes]) -> None:
    """Write all of the files or none. The folder itself stays, since it may be a mount point or a link."""
    _check_output(output)  # Training may have taken long.
    with reporting_write_errors(output), ExitStack() as undo:
        for name in sorted(files, key=lambda name: name == "tokenizer.json"):  # It loads only once it is complete.
            (output / name).parent.mkdir(parents=True, exist_ok=True)
            undo.callback((output / name).unlink, missing_ok=True)
            write_synced(output / name, files[name])
        undo.pop_all()


def _announce(sample: "TextSample") -> None:
    counts, firsts = sample.notes.counts, sample.notes.firsts
    if counts["skipped"]:
        logger.warning(f"Skipped {format_count(counts['skipped'], 'record')}. The first: {firsts['skipped']}")
    if counts["surrogates"]:
        records = format_count(counts["surrogates"], "record")
        logger.warning(f"Lone surrogates became U+FFFD in {records}, first in {firsts['surrogates']}.")
    part = f"a random sample of {format_bytes(sample.size)} from " if sample.size < sample.corpus_size else ""
    progress_logger.info(f"Training on {part}{format_bytes(sample.corpus_size)} of text")


def _report(
    options: argparse.Namespace, output: Path, sample: "TextSample", old: "Tokenizer", new: "Tokenizer"
) -> None:
    from llmtrain.data.binidx.sidecar import format_field_names
    from llmtrain.data.readers.documents import IGNORED

    counts, texts = sample.notes.counts, sample.held_out or sample.training
    size = sum(len(text.encode()) for text in texts)
    before, after = (size / max(sum(map(len, tokenizer.encode_batch(texts))), 1) for tokenizer in (old, new))
    ignored = sorted(what.removeprefix(IGNORED) for what in counts if what.startswith(IGNORED))
    added = new.vocab_size - old.vocab_size
    if options.json:
        result = {
            "output": str(output),
            "vocab_size": new.vocab_size,
            "new_tokens": added,
            "bytes_per_token_before": before,
            "bytes_per_token_after": after,
            "held_out_bytes": size if sample.held_out else 0,
            "sample_bytes": sample.size,
            "corpus_bytes": sample.corpus_size,
            "skipped": counts["skipped"],
            "ignored": ignored,
        }
        print(json.dumps(result))
        return
    if ignored:
        logger.info(f"Ignored: {format_field_names(ignored)}")
    measured_on = "held-out text" if sample.held_out else "the training text, which is too short to hold any out"
    logger.info(
        f"Wrote {output}, with {format_count(new.vocab_size, 'token')}, {added:,} of them learned from the text.\n"
        f"Bytes per token: {before:.2f} before, {after:.2f} after, on {measured_on}.\n"
        f"To train with it, add {shlex.quote(f'data.tokenizer={output.absolute()}')}"
    )
