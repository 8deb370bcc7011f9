"""Run llmtrain's command line in a forked process, so that starting a run takes a fraction of a second.

The launcher and its ranks are real processes running the real code. Only the imports are done in advance.
"""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_FORK = multiprocessing.get_context("fork")


def import_libraries() -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    ours = ("commands.runs.train", "launch.__main__", "training.job", "tools.check", "models.decoder.model")
    for module in (
        *(f"llmtrain.{name}" for name in ours),
        "deepspeed",
        "peft",
        "torch._dynamo",
        "torch.distributed.fsdp",
    ):
        import_module(module)
    gc.freeze()


def start(arguments: list[str], output: Path, in_each_rank: Callable[[], None]) -> BaseProcess:
    """Both output streams go to `output`."""

    def launch() -> None:
        from llmtrain.cli import main
        from llmtrain.launch import local

        with output.open("w") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
        in_each_rank()
        local.subprocess = SimpleNamespace(Popen=_ForkedRank, DEVNULL=subprocess.DEVNULL)  # type: ignore[assignment]
        sys.exit(main(arguments))

    process = _FORK.Process(target=launch)
    process.start()
    return process


class _ForkedRank:
    """The part of `subprocess.Popen` that the launcher uses."""

    def __init__(self, command: list[str], env: dict[str, str], **_: Any) -> None:
        self._process = _FORK.Process(target=_run_rank, args=(Path(command[-1]), env))
        self._process.start()

    @property
    def returncode(self) -> int | None:
        return self._process.exitcode

    def poll(self) -> int | None:
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.returncode is None and self._process.pid:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> None:
        self._process.join()


def _run_rank(folder: Path, environment: dict[str, str]) -> None:
    from llmtrain.launch.__main__ import main
    from llmtrain.system.process import STOP_SIGNALS

    for number in STOP_SIGNALS:  # Restore the handlers that a new process would have.
        signal.signal(number, signal.SIG_DFL)
    os.environ.update(environment)
    sys.exit(main(folder))
