import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llmtrain.commands.arguments import Parser, count, open_model, positive
from llmtrain.config.data import DataConfig
from llmtrain.config.validation import check_data, parse_config
from llmtrain.system.console import progress_logger, table

if TYPE_CHECKING:
    from llmtrain.data.sources.paths import SourceFiles
    from llmtrain.inference.pretrained import Pretrained
    from llmtrain.tokenizers import Tokenizer

Models = list[tuple["Pretrained", "Tokenizer | None"]]
Results = tuple[list[dict[str, Any]], str]
"""Each model's JSON object, and the same as a table."""

_READING_KEYS = ("text_field", "encoding", "text_split", "skip_bad", "cache_dir")
_OPTIONS_OF = {
    "data": (*_READING_KEYS, "format", "data_dtype", "field", "ignore_fields"),
    "tasks": ("task_dir", "limit", "num_fewshot", "allow_code_execution"),
}


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    reading, source = _reading_config(options), None
    if options.data:
        from llmtrain.data.sources.paths import find_source

        source = find_source(options.data, options.format or "auto", "--data", reading)
    needs_tokenizer = bool(options.tasks or (source and source.is_text))
    models = [open_model(name, options, needs_tokenizer=needs_tokenizer) for name in options.models]
    results = [_on_tasks(models, options)] if options.tasks else []
    shared = {}
    if source:
        shared["seq_len"] = options.seq_len or min(pretrained.default_seq_len() for pretrained, _ in models)
        results.insert(0, _on_data(models, source, replace(reading, seq_len=shared["seq_len"]), options))

    by_model = zip(*(objects for objects, _ in results), strict=True)
    merged = [{key: value for part in parts for key, value in part.items()} for parts in by_model]
    if not options.json:
        print("\n\n".join(text for _, text in results))
    elif len(models) == 1:
        print(json.dumps(merged[0]))
    else:
        rows = [{"model": name} | scores for name, scores in zip(options.models, merged, strict=True)]
        print(json.dumps(shared | {"models": rows}))
    return 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "eval",
        "Score one or more models on benchmarks, or print their loss, perplexity and bits per byte on a whole dataset.",
        "llmtrain eval runs/base runs/tuned --tasks hellaswag,arc_easy --data held-out.jsonl",
    )
    add = parser.add_argument
    parser.add_model_arguments(several=True)
    add("--tasks", type=_names, action="extend", metavar="A,B", help="tasks, groups or tags of lm-eval")
    add("--task-dir", metavar="DIR", help="a folder with your own tasks, as lm-eval's YAML files")
    add("--limit", type=positive, metavar="N", help="score only the first N examples of each task")
    add("--num-fewshot", type=count, metavar="K", help="solved examples before each question; by default the task's")
    add("--allow-code-execution", action="store_true", help="allow tasks that execute the code that the model writes")
    add("--data", metavar="PATH", help="text, jsonl, CSV, token ids or fine-tuning examples")
    add("--format", choices=["binidx", "jsonl", "sft"], help="detected from the data by default")
    add(
        "--seq-len", type=positive, metavar="N", help="by default the models' context, or for --data their eval.seq_len"
    )
    add("--batch-size", type=positive, metavar="N", help="sequences per forward pass; it does not affect the scores")
    parser.add_reading_arguments()
    add("--data-dtype", metavar="TYPE", help="the integer type of a flat .bin file, such as uint16")
    add("--field", action="append", default=[], metavar="PART=NAME", help="your name for a field, as in prompt=Frage")
    add("--ignore-fields", metavar="A,B", help="fields of the examples to leave out")
    add("--cache-dir", metavar="DIR", help="where tokenised text is cached")
    add("--json", action="store_true", help="print only a JSON object")
    options = parser.parse_intermixed_args(arguments)
    if not (options.data or options.tasks):
        parser.error("Name benchmarks with --tasks, or a dataset with --data")
    for needed, keys in _OPTIONS_OF.items():
        for key in () if getattr(options, needed) else keys:
            if getattr(options, key) != parser.get_default(key):
                parser.error(f"--{key.replace('_', '-')} has no effect without --{needed}")
    return options


def _names(text: str) -> list[str]:
    return text.strip("[]").replace(",", " ").split()


def _on_tasks(models: Models, options: argparse.Namespace) -> Results:
    from llmtrain.harness import check_installed

    check_installed("--tasks")
    from llmtrain.harness.adapter import generation_settings
    from llmtrain.harness.replicas import score_on_tasks, window_of
    from llmtrain.harness.tasks import Tasks

    with redirect_stdout(sys.stderr):  # lm-eval prints its progress.
        may_run_code = options.allow_code_execution
        tasks = Tasks(options.tasks, options.task_dir, options.limit, options.num_fewshot, runs_code=may_run_code)
        windows = [window_of(pretrained, options.seq_len) for pretrained, _ in models]
        for name, settings in tasks.generating.items():  # Refuse now, not after hours of other tasks.
            generation_settings(name, settings, min(windows, key=lambda window: window.tokens))
        dtype, scores = options.dtype or "fp32", []
        for (model, tokenizer), window in zip(models, windows, strict=True):
            assert tokenizer is not None
            scores.append(score_on_tasks(model, tokenizer, tasks, dtype, options.device, window, options.batch_size))

    def cell(metrics: dict[str, float | None], name: str) -> str:
        metric, comma, answer_filter = name.partition(",")
        value, error = metrics[name], metrics.get(f"{metric}_stderr{comma}{answer_filter}")
        return "not finite" if value is None else f"{value:,.4f}" + ("" if error is None else f" ± {error:,.4f}")

    rows = [
        (task, name, *(cell(one[task], name) for one in scores))
        for task, metrics in scores[0].items()
        for name in metrics
        if not name.partition(",")[0].endswith("_stderr")
    ]
    return [{"tasks": one} for one in scores], table([("Task", "Metric", *options.models), *rows])


def _on_data(models: Models, source: "SourceFiles", reading: DataConfig, options: argparse.Namespace) -> Results:
    from llmtrain.data.corpus import evaluation_samples, open_stream
    from llmtrain.inference.evaluation import data_config, evaluate

    progress_logger.info(f"Scoring in windows of {reading.seq_len:,} tokens.")
    may_be_examples = source.is_text and not options.format and not options.text_field
    scores = []
    for pretrained, tokenizer in models:
        data = data_config(pretrained, reading, tokenizer, source, may_be_examples)
        samples = evaluation_samples(open_stream(source, data, tokenizer), data)
        samples.stream.check(pretrained.weights.config.vocab_size)
        model = pretrained.load(options.dtype or "fp32", options.device and options.device.partition(",")[0])
        scores.append(evaluate(model, samples, data, options.batch_size, tokenizer))
        del model  # Hold only one model at a time.

    cells = [(name, str(reading.seq_len), *one.as_cells()) for name, one in zip(options.models, scores, strict=True)]
    text = table([("Model", "Window", "Tokens", "Loss", "Perplexity", "Bits per byte"), *cells])
    if len({tuple(tokenizer.token_strings()) for _, tokenizer in models if tokenizer}) > 1:
        text += "\nThe models have different tokenizers, so only their bits per byte can be compared."
    return [dict(one.as_json()) for one in scores], text


def _reading_config(options: argparse.Namespace) -> DataConfig:
    keys = {key: getattr(options, key) for key in _READING_KEYS}
    keys |= {"dtype": options.data_dtype, "fields": dict(field.partition("=")[::2] for field in options.field)}
    keys["ignore_fields"] = [] if options.ignore_fields is None else options.ignore_fields.strip("[]").split(",")
    is_sft = options.format == "sft" or options.field or keys["ignore_fields"]
    reading = parse_config({"data": keys | {"format": "sft" if is_sft else "auto"}}).data
    check_data(reading)
    return reading
