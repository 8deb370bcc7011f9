"""One rank's job, from its config to its result: it resolves, builds and trains, and again after a rollback."""

import gc
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from llmtrain.config.compose import Job
from llmtrain.config.validation import flatten, to_plain
from llmtrain.data.corpus import Corpus
from llmtrain.distributed.world import World
from llmtrain.errors import Failure, first_line
from llmtrain.result import TrainResult
from llmtrain.run_dir import files as run_files
from llmtrain.run_dir.lock import FolderLock
from llmtrain.sizing.advice import Advisor
from llmtrain.training import summary
from llmtrain.training.benchmarks import Benchmarks
from llmtrain.training.build import build_trainer, initial_train_state
from llmtrain.training.recovery.divergence import Diverged
from llmtrain.training.recovery.rollback import roll_back
from llmtrain.training.resolve.run import NothingToDo, ResolvedRun, resolve
from llmtrain.training.stopping import StopSignals


class _RolledBack(NamedTuple):
    job: Job
    corpus: Corpus
    benchmarks: Benchmarks | None


def run_job(job: Job, world: World, signals: StopSignals) -> TrainResult:
    with run_files.claim_run_dir(Path(job.config.run.dir), world) as lock:
        outcome = _attempt(job, world, lock, signals)
        while isinstance(outcome, _RolledBack):
            gc.collect()  # An engine's hooks form cycles, and the next engine needs the memory.
            outcome = _attempt(outcome.job, world, lock, signals, outcome)
    if isinstance(outcome, NothingToDo):
        summary.announce_nothing_to_do(outcome)
        state, checkpoint = outcome.newest.state, outcome.newest.checkpoint
        loss = math.nan if state.loss is None else state.loss
        return TrainResult(state.step, loss, checkpoint.folder, outcome.is_finished)
    summary.announce_result(outcome, job.config)
    return outcome


def _resuming_after_rollback(job: Job, run: ResolvedRun) -> Job:
    """A rollback may return to the step at which the data or the context was changed, so it makes that change again."""
    if run.start.resumed and job.config.model.init_from:  # The command need not name the context that the run has.
        keys = list(flatten({"model": to_plain(run.config.model)}))
        job = replace(job, config=replace(job.config, model=run.config.model), recipe_keys=keys)
    checkpoint = job.config.checkpoint
    resume = "auto" if checkpoint.resume == "never" else checkpoint.resume
    return replace(job, config=replace(job.config, checkpoint=replace(checkpoint, resume=resume, new_data=True)))


def _attempt(
    job: Job, world: World, lock: FolderLock | None, signals: StopSignals, earlier: _RolledBack | None = None
) -> TrainResult | NothingToDo | _RolledBack:
    run = resolve(job, world, earlier.corpus, earlier.benchmarks) if earlier else resolve(job, world)
    if isinstance(run, NothingToDo):
        return run
    summary.announce(job, run, world)
    try:
        with build_trainer(job, run, world, lock, signals) as trainer:
            return trainer.train(initial_train_state(run))
    except Diverged as diverged:
        world.run_on_rank0(partial(roll_back, diverged, run.config, run.timeline.order, run.run_state))
        return _RolledBack(_resuming_after_rollback(job, run), run.corpus, run.benchmarks)
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)):
            raise
        cause = ". ".join(first_line(error).rpartition("Allocator: ")[2].split(". ")[:2])
        advice = Advisor(run.spec.model, run.config, run.cluster, job.overridden_keys).advice_after_oom(run.layout)
        raise Failure(f"The run is out of memory ({cause}). {advice}") from None
