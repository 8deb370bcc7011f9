"""The one train loop."""

import itertools
import math

import torch
from torch import Tensor

from llmtrain.checkpoint.layout import Reason
from llmtrain.console import say, warn
from llmtrain.errors import Failure
from llmtrain.monitor.monitor import StepMetrics
from llmtrain.result import TrainResult
from llmtrain.training.run import Run
from llmtrain.training.seeds import seed_step

_MOST_SKIPPED_STEPS = 10


def train(run: Run) -> TrainResult:
    """Train from the checkpoint that was loaded to the last step, or until asked to stop."""
    plan = run.setup.plan
    skipped_in_a_row = torch.zeros((), device=run.ranks.device)
    for step in itertools.count(run.setup.steps_done + 1):
        loss, grad_norm = train_step(run, step)
        skipped_in_a_row = (skipped_in_a_row + 1) * ~grad_norm.isfinite()
        if plan.logs_at(step):
            log_step(run, step, loss, grad_norm)
            stop_if_diverged(step, skipped_in_a_row)
        if plan.evaluates_at(step) and run.setup.corpus.validation:
            run.monitor.record_validation(step, evaluate(run))

        # Ranks decide together: one that saves or leaves alone hangs the others.
        bad_data = None if plan.stops_at(step) else run.batches.failure(step + 1)
        asked = run.interruptions
        interrupted, is_due, cannot_go_on = run.ranks.any(asked.stop_requested, asked.save_is_due, bad_data is not None)
        reason = plan.reason_to_save(step) or (Reason.TIME if interrupted or is_due or cannot_go_on else None)
        if reason is None:
            continue
        stop_if_diverged(step, skipped_in_a_row)
        checkpoint = run.save(step, loss.item(), reason)
        if cannot_go_on:
            say(f"Saved step {step} in {checkpoint.folder}, since the next step's data is bad.")
            with run.ranks.together():
                run.batches.training(step + 1)
        if interrupted or plan.stops_at(step):
            break
    return TrainResult(step, loss.item(), checkpoint.folder, step == plan.steps, interrupted=not plan.stops_at(step))


def train_step(run: Run, step: int) -> tuple[Tensor, Tensor]:
    """Make one update from the global batch of `step`. The loss and gradient norm stay on the device."""
    batches = [batch.to(run.ranks.device) for batch in run.batches.training(step)]
    total_weight = run.ranks.sum(torch.stack([batch.weights.sum() for batch in batches]).sum())
    while True:
        seed_step(run.setup.config.run.seed, step, run.ranks)
        scale = run.loss_scale.value
        loss = run.ranks.sum(run.engine.backward(batches, total_weight, scale)) / total_weight
        grad_norm = run.engine.update(run.setup.schedule(step), scale)
        if not run.loss_scale.wants_retry(loss, grad_norm):
            return loss, grad_norm


def evaluate(run: Run) -> float:
    """The loss per token of the validation samples."""
    totals = torch.zeros(2, dtype=torch.float64, device=run.ranks.device)
    for on_host in run.batches.validation(run.setup.config.eval.max_tokens):
        batch = on_host.to(run.ranks.device)
        totals += torch.stack([run.engine.weighted_loss(batch), batch.weights.sum()])
    loss, weight = run.ranks.sum(totals).tolist()
    return loss / weight if weight else math.nan


def log_step(run: Run, step: int, loss: Tensor, grad_norm: Tensor) -> None:
    """The step's one wait for the device."""
    loss_value, norm_value = torch.stack([loss, grad_norm]).tolist()
    scale = run.loss_scale.value if run.loss_scale.enabled else None
    tokens = run.setup.plan.tokens_through(step)
    run.monitor.record_step(step, StepMetrics(loss_value, run.setup.schedule(step), norm_value, tokens, scale))
    if not math.isfinite(norm_value):
        warn(f"Step {step} was skipped: its gradient is not finite.")


def stop_if_diverged(step: int, skipped_in_a_row: Tensor) -> None:
    if (count := int(skipped_in_a_row)) >= _MOST_SKIPPED_STEPS:
        failure = Failure(
            f"The run has diverged: at step {step}, {count} steps in a row had no finite gradient. Go on from an "
            "earlier checkpoint (checkpoint.resume=FOLDER) with a lower optimizer.lr; in fp16, try bf16."
        )
        failure.is_agreed = True
        raise failure
