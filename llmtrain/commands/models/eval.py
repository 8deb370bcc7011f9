import argparse
import json
from dataclasses import replace

from llmtrain.commands.arguments import Parser, open_model, positive
from llmtrain.config.data import DataConfig
from llmtrain.config.validation import check_data, parse_config
from llmtrain.system.console import progress_logger, table

_READING_KEYS = ("text_field", "encoding", "text_split", "skip_bad", "cache_dir")


def main(arguments: list[str]) -> int:
    parser = Parser(
        "eval",
        "Print the loss, perplexity and bits per byte of one or more models on a whole dataset.",
        "llmtrain eval runs/base runs/tuned --data held-out.jsonl",
    )
    add = parser.add_argument
    parser.add_model_arguments(several=True)
    add("--data", required=True, metavar="PATH", help="text, jsonl, CSV, token ids or fine-tuning examples")
    add("--format", choices=["binidx", "jsonl", "sft"], help="detected from the data by default")
    add("--seq-len", type=positive, metavar="N", help="by default the shortest eval.seq_len among the models")
    add("--batch-size", type=positive, metavar="N", help="sequences per forward pass; it does not affect the scores")
    parser.add_reading_arguments()
    add("--data-dtype", metavar="TYPE", help="the integer type of a flat .bin file, such as uint16")
    add("--field", action="append", default=[], metavar="PART=NAME", help="your name for a field, as in prompt=Frage")
    add("--ignore-fields", metavar="A,B", help="fields of the examples to leave out")
    add("--cache-dir", metavar="DIR", help="where tokenised text is cached")
    add("--json", action="store_true", help="print only a JSON object")
    options = parser.parse_intermixed_args(arguments)
    reading = _reading_config(options)

    from llmtrain.data.corpus import evaluation_samples, open_stream
    from llmtrain.data.sources.paths import find_source
    from llmtrain.inference.evaluation import data_config, evaluate

    source = find_source(options.data, options.format or "auto", "--data", reading)
    models = [open_model(name, options, needs_tokenizer=source.is_text) for name in options.models]
    window = options.seq_len or min(pretrained.default_seq_len() for pretrained, _ in models)
    progress_logger.info(f"Scoring in windows of {window:,} tokens.")
    reading = replace(reading, seq_len=window)
    may_be_examples = source.is_text and not options.format and not options.text_field
    scores = []
    for pretrained, tokenizer in models:
        data = data_config(pretrained, reading, tokenizer, source, may_be_examples)
        samples = evaluation_samples(open_stream(source, data, tokenizer), data)
        samples.stream.check(pretrained.weights.config.vocab_size)
        model = pretrained.load(options.dtype or "fp32", options.device)
        scores.append(evaluate(model, samples, data, options.batch_size, tokenizer))
        del model  # Hold only one model at a time.

    if options.json and len(scores) == 1:
        print(json.dumps(scores[0].as_json()))
    elif options.json:
        rows = [{"model": name} | one.as_json() for name, one in zip(options.models, scores, strict=True)]
        print(json.dumps({"seq_len": window, "models": rows}))
    else:
        cells = [(name, str(window), *one.as_cells()) for name, one in zip(options.models, scores, strict=True)]
        print(table([("Model", "Window", "Tokens", "Loss", "Perplexity", "Bits per byte"), *cells]))
        if len({tuple(tokenizer.token_strings()) for _, tokenizer in models if tokenizer}) > 1:
            print("The models have different tokenizers, so only their bits per byte can be compared.")
    return 0


def _reading_config(options: argparse.Namespace) -> DataConfig:
    keys = {key: getattr(options, key) for key in _READING_KEYS}
    keys |= {"dtype": options.data_dtype, "fields": dict(field.partition("=")[::2] for field in options.field)}
    keys["ignore_fields"] = [] if options.ignore_fields is None else options.ignore_fields.strip("[]").split(",")
    is_sft = options.format == "sft" or options.field or keys["ignore_fields"]
    reading = parse_config({"data": keys | {"format": "sft" if is_sft else "auto"}}).data
    check_data(reading)
    return reading
