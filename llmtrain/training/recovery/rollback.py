"""A rollback moves the bad checkpoints aside and records which batches to skip. An ordinary resume does the rest.

The steps between the checkpoint and the skip are repeated exactly, so any earlier checkpoint gives the same result.
"""

from dataclasses import replace
from pathlib import Path

from llmtrain.checkpoint.load import checkpoints_in, read_train_state
from llmtrain.checkpoint.retention import move_steps_aside
from llmtrain.config.schema import Config
from llmtrain.data.order import Order
from llmtrain.errors import Failure
from llmtrain.monitor.events import log_event
from llmtrain.run_dir.files import writing_to
from llmtrain.run_dir.state import RunState
from llmtrain.system.console import format_count, logger
from llmtrain.training.recovery.divergence import Diverged


def roll_back(diverged: Diverged, run_config: Config, order: Order, state: RunState) -> None:
    """Call this on rank 0. It raises a `Failure` if the run may not roll back."""
    config, run_dir = run_config.divergence, Path(run_config.run.dir)
    checkpoints = checkpoints_in(run_dir)[0]
    resumable = [one for one in checkpoints if one.has_optimizer and diverged.baseline_step <= one.step < diverged.step]
    problem = f"The run has diverged: steps {diverged.onset} to {diverged.step} had {diverged.symptom}."
    if not config.rollback or len(state.rollbacks) >= config.max_rollbacks:
        why = (
            f"It has rolled back {format_count(len(state.rollbacks), 'time')} (divergence.max_rollbacks)"
            if config.rollback
            else "Rollback is off"
        )
        # A step's loss reflects the update of the step before it.
        first_bad = max(diverged.onset - 1, diverged.baseline_step + 1)
        if good := [one for one in resumable if one.step < first_bad]:
            remedy = f"Resume from checkpoint.resume={good[0].folder}"
        else:
            remedy = "Run it again" if state.fork else "Start again with checkpoint.resume=never"
        with writing_to(run_dir):  # Otherwise a resume, an export or a fork would use the diverged model.
            move_steps_aside(run_dir, [one.step for one in checkpoints if one.step >= first_bad])
        raise Failure(f"{problem} {why}. {remedy}, with a lower optimizer.lr; in fp16, try bf16.")

    # The cause tends to come some steps before the first symptom, and may outlast the last that was seen.
    first = max(diverged.onset - config.patience, diverged.baseline_step + 1)
    # If retention has removed all earlier checkpoints, skip less rather than restart. The oldest one was healthy.
    if resumable and resumable[-1].step >= first and read_train_state(resumable[-1]).first_save < first:
        first = resumable[-1].step + 1
    skipped = order.batch_of(first), order.batch_of(diverged.step + config.patience)
    message = f"{problem} It rolls back, and from step {first} on skips batches {skipped[0]} to {skipped[1]}."
    logger.warning(message)
    with writing_to(run_dir):
        move_steps_aside(run_dir, [one.step for one in checkpoints if one.step >= first])
        replace(state, rollbacks=[*state.rollbacks, skipped]).write(run_dir)
    log_event(run_dir, "rollback", diverged.step, onset=diverged.onset, skipped=skipped, message=message)
