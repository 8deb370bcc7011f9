"""`llmtrain [train]`, and `llmtrain.train`."""

import argparse
import gc
import shlex
from collections.abc import Sequence
from pathlib import Path

import yaml

from llmtrain import launch
from llmtrain.commands.arguments import Parser
from llmtrain.config.compose import OVERLAYS, Composer, Job
from llmtrain.config.reference import describe_all
from llmtrain.config.validation import to_plain
from llmtrain.errors import Failure, InputError, Interrupted, did_you_mean
from llmtrain.monitor.events import run_folders
from llmtrain.monitor.metrics import METRICS_FILE
from llmtrain.monitor.ranking import Ranking
from llmtrain.result import TrainResult
from llmtrain.system.console import logger
from llmtrain.system.rank_info import RankInfo

_MAX_SAMPLED_MODEL_BYTES = 200 << 20
_DESCRIPTION = """Train a language model, or resume: running the same command again continues from the last checkpoint.
With no arguments, a small LLaMA learns from the embedded corpus.

other commands, each with its own --help:
  clean       filter, deduplicate and decontaminate a corpus
  prepare     tokenise a corpus ahead of training
  tokenizer   train a tokenizer, or add tokens to one
  plan        print a run's size and memory, and what fits
  check       test a run: a few steps, a save and a resume
  inspect     verify a run's checkpoints
  trace       print what a step trained on
  report      write a run's curves, or a sweep's ranking, to an HTML page
  repeat      reproduce a run from its events.jsonl
  eval        score models on benchmarks, or print their loss on some data
  generate    print a model's continuation of a prompt
  average     write the mean of several checkpoints' weights
  export      write a model for transformers, RWKV's tools or llama.cpp"""


def train(overrides: Sequence[str] = ()) -> TrainResult:
    """Train or resume, as `llmtrain train OVERRIDES` does. Bad configuration or input raises `InputError`."""
    if isinstance(overrides, str):
        raise InputError(f"train takes a list of overrides, such as {overrides.split()}.")
    (job,) = Composer().jobs(overrides)
    job.check()
    return launch.run(job, owns_process=False)


def main(arguments: list[str]) -> int:
    example = "llmtrain +experiment=llama2_7b data.path=corpus/ data.tokenizer=tokenizer.model"
    parser = Parser("[train]", _DESCRIPTION, example, add_help=False)
    parser.add_run_arguments()
    parser.add_argument("-h", "--help", action="store_true", help="show this help, with any overrides applied")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the composed config instead of training")
    parser.add_argument("-p", "--package", metavar="SECTION", help="with --cfg, print only this section")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values, as in optimizer.lr=1e-4,3e-4")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # --cfg always resolves.
    options = parser.parse_intermixed_args(arguments)
    if (options.package or options.resolve) and not options.cfg:
        parser.error("--package and --resolve print the config, so they need --cfg job")
    composer = Composer(options.config_dir)
    jobs = composer.jobs(options.overrides, sweep=options.multirun)
    if options.help:
        choices = {f"+{name}" if name in OVERLAYS else name: names for name, names in composer.groups().items()}
        groups = [f"  {name}= {', '.join(names)}" for name, names in choices.items()]
        keys = [f"  {f'{key.name}={key.default}':<38} {key.description}" for key in describe_all(jobs[0].config)]
        print(parser.format_help(), "groups:", *groups, "\nkeys:", *keys, sep="\n")
        return 0
    if options.cfg:
        print("---\n".join(_as_yaml(job, options.package) for job in jobs), end="")
        return 0
    for job in jobs:
        job.check()
    if len(jobs) > 1:
        return _sweep(jobs)

    result, data = launch.run(jobs[0], owns_process=True), jobs[0].config.data
    if result.finished and data.path is None and data.format == "auto" and not jobs[0].is_trial:
        _show_sample(result)
    return Interrupted.status if result.interrupted else 0


def _as_yaml(job: Job, section: str | None) -> str:
    tree = to_plain(job.config)
    if section and section not in tree:
        raise InputError(f"The config has no section {section}.{did_you_mean(section, tree)}")
    return yaml.safe_dump(tree[section] if section else tree, sort_keys=False, allow_unicode=True)


def _sweep(jobs: list[Job]) -> int:
    """Run the jobs in turn. A job that fails, for example from too high a learning rate, does not stop the others."""
    failures = {}
    for number, job in enumerate(jobs, start=1):
        logger.info(f"\nJob {number} of {len(jobs)}: {job.config.run.dir}")
        try:
            if launch.run(job, owns_process=True).interrupted:
                return Interrupted.status
        except Interrupted:
            raise
        except Failure as failure:
            logger.info(f"This job failed: {failure}")
            failures[job.config.run.dir] = type(failure)(str(failure))  # Its traceback would keep the model alive.
        gc.collect()  # An engine's hooks form cycles, and the next job needs the memory.
    _show_ranking([Path(job.config.run.dir) for job in jobs])
    if failures:
        first = next(iter(failures.values()))
        raise type(first)(f"{len(failures)} of {len(jobs)} jobs failed: {', '.join(failures)}. The first: {first}")
    return 0


def _show_ranking(folders: list[Path]) -> None:
    if not (started := [folder for folder in folders if (folder / METRICS_FILE).is_file()]):
        return
    home = started[0].parent
    is_whole_folder = set(run_folders(str(home))) == set(started)
    command = shlex.join(["llmtrain", "report", *map(str, [home] if is_whole_folder else started)])
    logger.info(f"\n{Ranking(started).as_text()}\nTo plot these runs: {command}")


def _show_sample(result: TrainResult) -> None:
    size = sum(file.stat().st_size for file in result.checkpoint.glob("*.*"))
    if RankInfo.from_environment().rank != 0 or size > _MAX_SAMPLED_MODEL_BYTES:
        return
    from llmtrain.data.sources.embedded import PROMPT
    from llmtrain.inference.generation import generate_text
    from llmtrain.inference.pretrained import open_pretrained

    pretrained = open_pretrained(str(result.checkpoint))
    model, tokenizer = pretrained.load(), pretrained.tokenizer()
    prompt = tokenizer.encode(PROMPT) if tokenizer else []
    if tokenizer and max(prompt) < model.config.vocab_size:
        pieces = generate_text(model, tokenizer, prompt, count=120, temperature=0.7, seed=0)
        text = "".join(character for character in "".join(pieces) if character.isprintable() or character in "\n\t")
        logger.info(f"\nA sample from the model:\n{PROMPT}{text}")
