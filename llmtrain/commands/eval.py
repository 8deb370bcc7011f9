"""`llmtrain eval`."""

import argparse
import json
import math
from dataclasses import replace
from typing import TYPE_CHECKING

from llmtrain.commands.arguments import Parser, open_model, positive
from llmtrain.config.schema import Config, DataConfig
from llmtrain.config.validation import check_data

if TYPE_CHECKING:
    from llmtrain.inference.evaluation import Scores

_TOKENS_A_BATCH = 4096
_READING_KEYS = ("text_field", "encoding", "text_split", "skip_bad", "cache_dir")


def main(arguments: list[str]) -> int:
    parser = Parser(
        "eval",
        "Print a model's loss, perplexity and bits per byte on all of some data.",
        "llmtrain eval runs/llama2_tiny --data held-out.jsonl --json",
    )
    parser.add_model_arguments()
    parser.add_argument("--data", required=True, metavar="PATH", help="text, jsonl, binidx or fine-tuning examples")
    parser.add_argument("--format", choices=["binidx", "jsonl", "sft"], help="by default, what the data looks like")
    parser.add_argument("--seq-len", type=positive, metavar="N", help="by default the run's, else 1024")
    parser.add_argument("--batch-size", type=positive, metavar="N", help="sequences a pass; it changes no result")
    parser.add_reading_arguments()
    parser.add_argument("--cache-dir", metavar="DIR", help="where tokenised text is kept")
    parser.add_argument("--json", action="store_true", help="print only a JSON object")
    options = parser.parse_args(arguments)
    scores = _scores(options)

    if options.json:
        print(
            json.dumps(
                {key: value if value is None or math.isfinite(value) else None for key, value in vars(scores).items()}
            )
        )
    else:
        bits = "unknown without a tokenizer" if scores.bits_per_byte is None else f"{scores.bits_per_byte:.4f}"
        print(
            f"{scores.tokens:,} tokens: loss {scores.loss:.4f}, perplexity {scores.perplexity:,.2f}, "
            f"bits per byte {bits}"
        )
    return 0


def _scores(options: argparse.Namespace) -> "Scores":
    from llmtrain.data.batches import Collator
    from llmtrain.data.corpus import open_stream, whole_stream
    from llmtrain.data.paths import find_source
    from llmtrain.data.readers.chunks import first_record
    from llmtrain.data.readers.documents import is_example
    from llmtrain.inference.evaluation import evaluate
    from llmtrain.inference.habits import Habits

    reading = DataConfig(**{key: getattr(options, key) for key in _READING_KEYS})
    check_data(reading)
    source = find_source(options.data, options.format or "auto", "--data")
    pretrained, tokenizer = open_model(options, needs_tokenizer=source.is_text)
    habits = pretrained.habits or Habits.of_published(tokenizer)
    config = replace(habits.applied_to(reading), seq_len=options.seq_len or habits.seq_len)
    guesses = source.is_text and not options.format and not options.text_field
    if tokenizer and (
        options.format == "sft"
        or (guesses and is_example(first_record(source.files[0], replace(config, format="sft"))))
    ):
        config = replace(config, format="sft", pack=False, template=pretrained.template(tokenizer))

    samples = whole_stream(open_stream(source, config, tokenizer), config)
    samples.stream.check(pretrained.weights.config.vocab_size)
    model = pretrained.load(options.dtype or "fp32", options.device)
    model.check_run(Config(data=config))
    collator = Collator(config.seq_len, model.config.vocab_size, masked=False, pads=False)
    return evaluate(
        model, samples, collator, options.batch_size or max(_TOKENS_A_BATCH // config.seq_len, 1), tokenizer
    )
