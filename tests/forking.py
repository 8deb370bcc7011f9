"""Real processes that start at once: they are forked from a server that has imported the libraries and run nothing."""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import llmtrain
from llmtrain.cli import main

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        "llmtrain.commands.runs.train",
        "llmtrain.training.job",
        "llmtrain.models.decoder.model",
        "deepspeed",
        "peft",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
    ]
)


class Forked:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, process, stdout, stderr):
        self._process, self.stdout, self.stderr = process, stdout, stderr

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds):
        self._process.join(seconds)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self._process.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
        self._process.join()


@contextmanager
def forked(work, argument, env=None):
    """A process that calls `work(argument)`, and does not outlive the block."""
    with ExitStack() as stack:
        outputs = [stack.enter_context(tempfile.NamedTemporaryFile("r")) for _ in range(2)]
        details = (work, argument, os.environ | (env or {}), [output.name for output in outputs])
        process = _SERVER.Process(target=_as_a_new_process, args=details)
        process.start()
        child = Forked(process, *outputs)
        stack.callback(child.kill)
        yield child


def outcomes_of(work, argument, environments):
    """The status and the standard error of a process in each environment, all running at once."""
    with ExitStack() as stack:
        group = [stack.enter_context(forked(work, argument, env)) for env in environments]
        return [(one.wait(180), one.stderr.read()) for one in group]


def command_line(arguments):
    sys.argv[1:] = arguments
    sys.exit(main())


def command_line_killed_at(step, arguments):
    from llmtrain.training.loop import Trainer

    real = Trainer.train_step
    Trainer.train_step = lambda run, number: (
        signal.raise_signal(signal.SIGKILL) if number == step else real(run, number)
    )
    command_line(arguments)


def train_each(jobs):
    for overrides in jobs:
        llmtrain.train(overrides)
        gc.freeze()


def _as_a_new_process(work, argument, environment, output_paths):
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(output_paths, start=1):
        with Path(path).open("w") as file:
            os.dup2(file.fileno(), descriptor)
    gc.freeze()  # DeepSpeed collects all garbage at each start, and need not walk the libraries.
    work(argument)
