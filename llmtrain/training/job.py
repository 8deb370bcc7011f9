"""One rank's whole job, from its config to its result."""

import math
from pathlib import Path

import torch

from llmtrain.config.compose import Job
from llmtrain.console import say
from llmtrain.errors import Failure, first_line
from llmtrain.ranks import Ranks
from llmtrain.result import TrainResult
from llmtrain.training import loop, run_dir, summary
from llmtrain.training.run import assembled
from llmtrain.training.setup import NothingToDo, set_up


def run_job(job: Job, ranks: Ranks) -> TrainResult:
    with run_dir.claimed(Path(job.config.run.dir), ranks):
        setup = set_up(job, ranks)
        if isinstance(setup, NothingToDo):
            summary.announce_nothing_to_do(setup)
            state, folder = setup.saved.state, setup.saved.checkpoint.folder
            return TrainResult(state.step, math.nan if state.loss is None else state.loss, folder, setup.is_finished)
        summary.announce(job, setup, ranks)
        try:
            with assembled(setup, ranks) as run:
                result = loop.train(run)
        except torch.OutOfMemoryError as error:
            raise Failure(
                f"{'. '.join(first_line(error).split('. ')[:2])}. Lower train.micro_batch_size (now "
                f"{setup.layout.rows}), set train.gradient_checkpointing=true, or take a higher zero= stage."
            ) from None
    if result.finished:
        say(f"Finished at step {result.step}. The model is in {result.checkpoint}")
    else:
        in_the_way = ["train.stop_at"] * (not result.interrupted)
        in_the_way += ["checkpoint.resume=never"] * (job.config.checkpoint.resume == "never")
        without = f" without {' and '.join(in_the_way)}" if in_the_way else ""
        say(f"Stopped at step {result.step}, saved in {result.checkpoint}. To go on, run the same command{without}.")
    return result
