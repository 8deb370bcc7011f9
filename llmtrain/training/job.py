"""One rank's whole job, from its config to its result."""

import gc
import math
from dataclasses import replace
from pathlib import Path

import torch

from llmtrain.config.compose import Job
from llmtrain.console import say
from llmtrain.errors import Failure, first_line
from llmtrain.ranks import Ranks
from llmtrain.result import TrainResult
from llmtrain.training import loop, memory, run_dir, summary
from llmtrain.training.assembly import assembled
from llmtrain.training.divergence import Diverged
from llmtrain.training.lock import FolderLock
from llmtrain.training.rollback import roll_back
from llmtrain.training.setup import NothingToDo, set_up


def run_job(job: Job, ranks: Ranks) -> TrainResult:
    with run_dir.claimed(Path(job.config.run.dir), ranks) as lock:
        while isinstance(outcome := _attempt(job, ranks, lock), Job):
            job = outcome
            gc.collect()  # An engine's hooks form cycles, and the next one needs the memory.
    return outcome


def _attempt(job: Job, ranks: Ranks, lock: FolderLock | None) -> TrainResult | Job:
    """The result, or after a divergence the job that goes on."""
    setup = set_up(job, ranks)
    if isinstance(setup, NothingToDo):
        summary.announce_nothing_to_do(setup)
        state, folder = setup.saved.state, setup.saved.checkpoint.folder
        return TrainResult(state.step, math.nan if state.loss is None else state.loss, folder, setup.is_finished)
    summary.announce(job, setup, ranks)
    try:
        with assembled(job, setup, ranks, lock) as run:
            result = loop.train(run)
    except Diverged as diverged:
        verdict = diverged
        resume = ranks.from_first(lambda: roll_back(setup, verdict))
        going_on = replace(job.config.checkpoint, resume=resume, new_data=True)
        return replace(job, config=replace(job.config, checkpoint=going_on), repeats=None)
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)):
            raise
        gist = ". ".join(first_line(error).rpartition("Allocator: ")[2].split(". ")[:2])
        advice = memory.advice_after_running_out(setup.model, setup.config, setup.layout, setup.devices)
        raise Failure(f"The run is out of memory ({gist}). {advice}") from None

    if result.finished:
        say(f"Finished at step {result.step}. The model is in {result.checkpoint}")
    else:
        in_the_way = ["train.stop_at"] * (result.step == job.config.train.stop_at)
        in_the_way += ["checkpoint.resume=never"] * (job.config.checkpoint.resume == "never")
        without = f" without {' and '.join(in_the_way)}" if in_the_way else ""
        say(f"Stopped at step {result.step}, saved in {result.checkpoint}. To go on, run the same command{without}.")
    return result
