"""`llmtrain eval`."""

import argparse
import json
import math
from dataclasses import replace
from typing import TYPE_CHECKING

from llmtrain.commands.arguments import Parser, open_model, positive
from llmtrain.config.schema import DataConfig
from llmtrain.config.validation import check_data, parse_config
from llmtrain.system.formatting import table
from llmtrain.system.log import progress_logger

if TYPE_CHECKING:
    from llmtrain.data.sources.paths import SourceFiles
    from llmtrain.inference.evaluation import Scores
    from llmtrain.inference.pretrained import Pretrained
    from llmtrain.tokenizers import Tokenizer

_TOKENS_A_BATCH = 4096
_READING_KEYS = ("text_field", "encoding", "text_split", "skip_bad", "cache_dir", "ignore_fields")


def main(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    reading = _reading_config(options)

    from llmtrain.data.sources.paths import find_source

    source = find_source(options.data, options.format or "auto", "--data", reading)
    models = [open_model(name, options, needs_tokenizer=source.is_text) for name in options.models]
    window = options.seq_len or min(pretrained.default_window() for pretrained, _ in models)
    progress_logger.info(f"Scoring in windows of {window:,} tokens.")
    scores = [_scores(*model, source, replace(reading, seq_len=window), options) for model in models]

    if options.json and len(scores) == 1:
        print(json.dumps(_as_json(scores[0])))
    elif options.json:
        rows = [{"model": name} | _as_json(one) for name, one in zip(options.models, scores, strict=True)]
        print(json.dumps({"seq_len": window, "models": rows}))
    else:
        cells = [(name, str(window), *_as_cells(one)) for name, one in zip(options.models, scores, strict=True)]
        print(table([("Model", "Window", "Tokens", "Loss", "Perplexity", "Bits per byte"), *cells]))
        if len({tuple(tokenizer.token_strings()) for _, tokenizer in models if tokenizer}) > 1:
            print("The models have different tokenizers, so only their bits per byte can be compared.")
    return 0


def _parser() -> Parser:
    parser = Parser(
        "eval",
        "Print the loss, perplexity and bits per byte of one or more models on all of some data.",
        "llmtrain eval runs/base runs/tuned --data held-out.jsonl",
    )
    add = parser.add_argument
    parser.add_model_arguments(several=True)
    add("--data", required=True, metavar="PATH", help="text, jsonl, CSV, token ids or fine-tuning examples")
    add("--format", choices=["binidx", "jsonl", "sft"], help="by default, what the data looks like")
    add("--seq-len", type=positive, metavar="N", help="the window; by default the shortest of the models' own")
    add("--batch-size", type=positive, metavar="N", help="sequences in one forward pass; it changes no result")
    parser.add_reading_arguments()
    add("--data-dtype", metavar="TYPE", help="the integer type of a flat .bin file, such as uint16")
    add("--field", action="append", default=[], metavar="PART=NAME", help="your name for a field, as in prompt=Frage")
    add("--ignore-fields", type=_names, default=[], metavar="A,B", help="fields of the examples to leave out")
    add("--cache-dir", metavar="DIR", help="where tokenised text is kept")
    add("--json", action="store_true", help="print only a JSON object")
    return parser


def _names(text: str) -> list[str]:
    return text.strip("[]").split(",")


def _reading_config(options: argparse.Namespace) -> DataConfig:
    keys = {key: getattr(options, key) for key in _READING_KEYS}
    keys |= {"dtype": options.data_dtype, "fields": dict(field.partition("=")[::2] for field in options.field)}
    is_sft = options.format == "sft" or options.field or options.ignore_fields
    reading = parse_config({"data": keys | {"format": "sft" if is_sft else "auto"}}).data
    check_data(reading)
    return reading


def _scores(
    pretrained: "Pretrained",
    tokenizer: "Tokenizer | None",
    source: "SourceFiles",
    reading: DataConfig,
    options: argparse.Namespace,
) -> "Scores":
    from llmtrain.data.batches import Collator
    from llmtrain.data.corpus import open_stream, whole_stream
    from llmtrain.data.readers.chunks import first_record
    from llmtrain.data.readers.documents import is_example
    from llmtrain.inference.defaults import InferenceDefaults
    from llmtrain.inference.evaluation import evaluate
    from llmtrain.models.options import RunOptions

    defaults = pretrained.defaults or InferenceDefaults.of_published(tokenizer)
    config = defaults.applied_to(reading)
    as_examples = replace(config, format="sft", pack=False)
    guesses = source.is_text and not options.format and not options.text_field
    if tokenizer and (config.format == "sft" or (guesses and is_example(first_record(source.files[0], as_examples)))):
        config = replace(as_examples, template=pretrained.template(tokenizer))

    samples = whole_stream(open_stream(source, config, tokenizer), config)
    samples.stream.check(pretrained.weights.config.vocab_size)
    model = pretrained.load(options.dtype or "fp32", options.device)
    model.check_run(RunOptions(next(model.parameters()).device, config.seq_len, config.needs_segments))
    collator = Collator(config.seq_len, model.config.vocab_size, masked=False, pads=False)
    batch_size = options.batch_size or max(_TOKENS_A_BATCH // config.seq_len, 1)
    return evaluate(model, samples, collator, batch_size, tokenizer)


def _as_json(scores: "Scores") -> dict[str, float | None]:
    return {key: value if value is None or math.isfinite(value) else None for key, value in vars(scores).items()}


def _as_cells(scores: "Scores") -> tuple[str, ...]:
    bits = "unknown without a tokenizer" if scores.bits_per_byte is None else f"{scores.bits_per_byte:.4f}"
    return f"{scores.tokens:,}", f"{scores.loss:.4f}", f"{scores.perplexity:,.2f}", bits
