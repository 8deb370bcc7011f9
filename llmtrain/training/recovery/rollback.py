"""After a divergence: set the bad checkpoints aside and record what to skip. An ordinary resume then does the rest.

The steps between the checkpoint and the skip are redone as they were, so it does not matter which checkpoint it is.
"""

from dataclasses import replace
from pathlib import Path

from llmtrain.checkpoint.load import checkpoints_in, read_train_state
from llmtrain.checkpoint.retention import move_steps_aside
from llmtrain.errors import Failure
from llmtrain.monitor.events import log_event
from llmtrain.run_dir.files import writing_to
from llmtrain.system.formatting import counted
from llmtrain.system.log import logger
from llmtrain.training.recovery.divergence import Diverged
from llmtrain.training.resolve.run import ResolvedRun


def roll_back(setup: ResolvedRun, diverged: Diverged) -> None:
    """On the first rank. Fails if the run may not roll back."""
    config, run_dir, state = setup.config.divergence, Path(setup.config.run.dir), setup.run_state
    checkpoints = checkpoints_in(run_dir)[0]
    resumable = [one for one in checkpoints if one.has_optimizer and diverged.settled_at <= one.step < diverged.step]
    problem = f"The run has diverged: steps {diverged.onset} to {diverged.step} had {diverged.symptom}."
    if not config.rollback or len(state.rollbacks) >= config.max_rollbacks:
        why = (
            f"It has rolled back {counted(len(state.rollbacks), 'time')} (divergence.max_rollbacks)"
            if config.rollback
            else "Rollback is off"
        )
        # A loss shows what the update before it did.
        first_bad = max(diverged.onset - 1, diverged.settled_at + 1)
        if good := [one for one in resumable if one.step < first_bad]:
            way_back = f"Resume from checkpoint.resume={good[0].folder}"
        else:
            way_back = "Run it again" if state.fork else "Start again with checkpoint.resume=never"
        with writing_to(run_dir):  # Else a resume, an export or a fork would take a ruined model for the newest.
            move_steps_aside(run_dir, [one.step for one in checkpoints if one.step >= first_bad])
        raise Failure(f"{problem} {why}. {way_back}, with a lower optimizer.lr; in fp16, try bf16.")

    # The cause tends to come some steps before the first symptom, and may outlast the last that was seen.
    first = max(diverged.onset - config.patience, diverged.settled_at + 1)
    # If retention has left nothing that early, skip less rather than redo everything. It saw that the oldest was good.
    if resumable and resumable[-1].step >= first and read_train_state(resumable[-1]).first_save < first:
        first = resumable[-1].step + 1
    skipped = setup.timeline.order.batch_of(first), setup.timeline.order.batch_of(diverged.step + config.patience)
    message = f"{problem} It rolls back, and from step {first} on skips batches {skipped[0]} to {skipped[1]}."
    logger.warning(message)
    with writing_to(run_dir):
        move_steps_aside(run_dir, [one.step for one in checkpoints if one.step >= first])
        replace(state, rollbacks=[*state.rollbacks, skipped]).write(run_dir)
    log_event(run_dir, "rollback", diverged.step, onset=diverged.onset, skipped=skipped, message=message)
