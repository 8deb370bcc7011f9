"""Argument parsing that the commands share."""

import argparse
import math
from typing import TYPE_CHECKING, NoReturn

from llmtrain.errors import InputError

if TYPE_CHECKING:
    from llmtrain.config.compose import Job
    from llmtrain.inference.pretrained import Pretrained
    from llmtrain.tokenizers import Tokenizer


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, example: str, *, add_help: bool = True) -> None:
        super().__init__(
            f"llmtrain {command}",
            description=description,
            epilog=f"example:\n  {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            add_help=add_help,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def add_run_arguments(self) -> None:
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="a config override, as in Hydra")
        self.add_argument("-cd", "--config-dir", metavar="DIR", help="your own configs, such as DIR/experiment/x.yaml")

    def add_reading_arguments(self) -> None:
        splits = ["none", "paragraphs", "lines"]
        self.add_argument("--text-field", metavar="NAME", help="the field with the text; by default text or content")
        self.add_argument("--encoding", help="the encoding of text files without a byte order mark; by default UTF-8")
        self.add_argument("--text-split", choices=splits, default="none", help="how to split plain text into documents")
        self.add_argument("--skip-bad", action="store_true", help="skip broken records, and report them")

    def add_dataset_arguments(self) -> None:
        add = self.add_argument
        add("--subset", metavar="NAME", help="a dataset's configuration")
        add("--split", metavar="NAME", help="a dataset's split; train by default")
        add("--revision", metavar="COMMIT", help="a hub dataset's commit, branch or tag; by default the newest")

    def add_model_arguments(self, *, several: bool = False, runs: bool = True) -> None:
        """`runs` adds the options of a command that runs the model."""
        kinds = "a run, a checkpoint, a Hugging Face folder or name, or a .pth"
        self.add_argument("models" if several else "model", nargs="+" if several else None, metavar="MODEL", help=kinds)
        self.add_argument("--tokenizer", help="the tokenizer, as in data.tokenizer, for a model that has none")
        self.add_argument("--eod-token", help="the end-of-document token, if the tokenizer does not define one")
        self.add_argument("--split-pattern", metavar="REGEX", help="a .tiktoken file's regex, or a name such as gpt2")
        if runs:
            self.add_argument("--dtype", help="fp32, bf16 or fp16; fp32 by default")
            self.add_argument("--device", help="such as cpu or cuda:1, or for --tasks a list; by default any GPUs")
        self.add_argument("--base", metavar="MODEL", help="a LoRA's base model, if it has moved")


def job_from_options(options: argparse.Namespace) -> "Job":
    """Compose and validate the job from the options of `add_run_arguments`."""
    from llmtrain.config.compose import Composer

    (job,) = Composer(options.config_dir).jobs(options.overrides)
    job.check()
    return job


def open_model(
    model: str, options: argparse.Namespace, *, needs_tokenizer: bool
) -> tuple["Pretrained", "Tokenizer | None"]:
    """Open the model and its tokenizer from the options of `add_model_arguments`."""
    from llmtrain.inference.pretrained import open_pretrained
    from llmtrain.tokenizers import load_tokenizer

    pretrained = open_pretrained(model, base=options.base)
    name, eod_token = options.tokenizer, options.eod_token
    tokenizer = load_tokenizer(name, eod_token, options.split_pattern) if name else pretrained.tokenizer(eod_token)
    if tokenizer is None and needs_tokenizer:
        raise InputError(f"{model} has no tokenizer. Name one with --tokenizer.")
    return pretrained, tokenizer


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise argparse.ArgumentTypeError(f"{text} is not a non-negative whole number")
    return int(text)


def positive(text: str) -> int:
    if not count(text):
        raise argparse.ArgumentTypeError("0 is too small; the minimum is 1")
    return int(text)


def real(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a non-negative number")
    return float(text)
