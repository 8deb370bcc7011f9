"""The entry point: dispatches to a command, and turns a failure into a message and an exit status."""

import argparse
import io
import os
import re
import sys
import time
from importlib import import_module

from llmtrain import __version__
from llmtrain.errors import Aborted, Failure, InputError, did_you_mean
from llmtrain.system.console import logger
from llmtrain.system.process import collect_garbage_rarely
from llmtrain.system.rank_info import RankInfo

# Maps each command to its package under `commands/`.
COMMANDS = {
    **dict.fromkeys(("train", "check", "plan", "trace", "inspect", "report", "repeat"), "runs"),
    "clean": "data",
    "prepare": "data",
    "tokenizer": "data",
    **dict.fromkeys(("eval", "generate", "average", "export"), "models"),
}


def main(arguments: list[str] | None = None) -> int:
    if arguments is None:  # Started from the shell, so this process is ours to tune.
        collect_garbage_rarely()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A Chinese path must not end a run in an ASCII locale.
    try:
        return _dispatch(arguments)
    except Failure as failure:
        if RankInfo.from_environment().local_rank == 0:
            logger.error(failure)
        else:
            time.sleep(2)  # Let local rank 0 print the error first: a launcher kills all ranks once one exits.
        return failure.status
    except KeyboardInterrupt:
        return Aborted.status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Otherwise Python fails again at exit.
        return 1


def _dispatch(command_line: list[str] | None) -> int:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--local_rank", "--local-rank", nargs="?")  # Launchers add it, but the environment has it too.
    arguments = parser.parse_known_args(command_line)[1]
    if arguments == ["--version"]:
        print(f"llmtrain {__version__}")
        return 0
    command = "train"
    if arguments and re.fullmatch(r"\w[\w-]*", arguments[0]):
        command, *arguments = arguments
    if command not in COMMANDS:
        raise InputError(
            f"There is no command {command}.{did_you_mean(command, COMMANDS)} The commands are {', '.join(COMMANDS)}; "
            "an override looks like train.steps=100."
        )
    try:
        return import_module(f"llmtrain.commands.{COMMANDS[command]}.{command}").main(arguments)
    except InputError as error:
        raise error if COMMANDS[command] == "runs" else InputError(_with_flags(str(error))) from None


def _with_flags(message: str) -> str:
    """Replace the config keys in an error message with the flags of `prepare`, `eval`, `generate` and `export`."""
    keys = "text_field|encoding|text_split|skip_bad|subset|split|workers|seq_len|cache_dir|tokenizer|eod_token"
    keys += "|split_pattern|ignore_fields"
    flagged = re.sub(
        rf"(?<![\w/.-])data\.({keys})\b(=?)", lambda key: f"--{key[1].replace('_', '-')}{' ' * len(key[2])}", message
    )
    flagged = flagged.replace("eval.task_dir=", "--task-dir ").replace("eval.task_dir", "--task-dir")
    flagged = flagged.replace("data.fields.", "--field ").replace("data.dtype=", "--data-dtype ")
    return flagged.replace("set --skip-bad true", "add --skip-bad").replace("INPUT=", "")
