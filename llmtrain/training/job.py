"""One rank's whole job, from its config to its result."""

import gc
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from llmtrain.config.compose import Job
from llmtrain.data.corpus import Corpus
from llmtrain.distributed.world import World
from llmtrain.errors import Failure, first_line
from llmtrain.result import TrainResult
from llmtrain.run_dir import files as run_files
from llmtrain.run_dir.lock import FolderLock
from llmtrain.sizing import memory
from llmtrain.training import loop, summary
from llmtrain.training.build import assembled
from llmtrain.training.recovery.divergence import Diverged
from llmtrain.training.recovery.rollback import roll_back
from llmtrain.training.resolve.run import NothingToDo, resolve
from llmtrain.training.stopping import StopSignals


class _RolledBack(NamedTuple):
    corpus: Corpus


def run_job(job: Job, world: World, signals: StopSignals) -> TrainResult:
    with run_files.claimed(Path(job.config.run.dir), world) as lock:
        outcome = _attempt(job, world, lock, signals)
        while isinstance(outcome, _RolledBack):
            gc.collect()  # An engine's hooks form cycles, and the next one needs the memory.
            outcome = _attempt(_going_on(job), world, lock, signals, outcome.corpus)
    if isinstance(outcome, NothingToDo):
        summary.announce_nothing_to_do(outcome)
        state, folder = outcome.saved.state, outcome.saved.checkpoint.folder
        return TrainResult(state.step, math.nan if state.loss is None else state.loss, folder, outcome.is_finished)
    summary.announce_result(outcome, job.config)
    return outcome


def _going_on(job: Job) -> Job:
    """After a rollback, which may go back to the very start of a phase."""
    checkpoint = job.config.checkpoint
    resume = "auto" if checkpoint.resume == "never" else checkpoint.resume
    return replace(job, config=replace(job.config, checkpoint=replace(checkpoint, resume=resume, new_data=True)))


def _attempt(
    job: Job, world: World, lock: FolderLock | None, signals: StopSignals, corpus: Corpus | None = None
) -> TrainResult | NothingToDo | _RolledBack:
    setup = resolve(job, world, corpus)
    if isinstance(setup, NothingToDo):
        return setup
    summary.announce(job, setup, world)
    try:
        with assembled(job, setup, world, lock, signals) as run:
            return loop.train(run)
    except Diverged as diverged:
        world.run_on_rank0(partial(roll_back, setup, diverged))
        return _RolledBack(setup.corpus)
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)):
            raise
        gist = ". ".join(first_line(error).rpartition("Allocator: ")[2].split(". ")[:2])
        advice = memory.advice_after_running_out(setup.model, setup.config, setup.layout, setup.devices)
        raise Failure(f"The run is out of memory ({gist}). {advice}") from None
