"""The one train loop."""

import itertools
import math

import torch
from torch import Tensor

from llmtrain.monitor.profiling import profiling
from llmtrain.result import TrainResult
from llmtrain.system.log import logger
from llmtrain.training.run import Run
from llmtrain.training.seeds import seed_step


def train(run: Run) -> TrainResult:
    """Train from the checkpoint that was loaded to the last step, or until asked to stop. May raise `Diverged`."""
    timeline = run.setup.timeline
    probe_if_due(run, run.setup.steps_done)
    for step in itertools.count(run.setup.steps_done + 1):
        with profiling(step, timeline.config, run.world):
            loss, grad_norm = train_step(run, step)
        run.detector.note(step, loss, grad_norm)

        asked = run.agree_on_requests(step)
        is_last = timeline.stops_at(step) or asked.ends_the_run
        reason = timeline.reason_to_save(step) or asked.reason_to_save
        if timeline.logs_at(step) or timeline.evaluates_at(step) or reason or run.detector.must_read(step):
            log_and_judge(run)
        if timeline.evaluates_at(step) and run.setup.corpus.validation:
            run.monitor.record_validation(step, *evaluate(run))
        if reason:
            checkpoint = run.save(step, loss.item(), reason, is_last=is_last)
        if is_last:
            break

    if asked.has_stop_file:
        run.interruptions.remove_stop_file()
    elif asked.has_bad_data:
        logger.info(f"Saved step {step} in {checkpoint}, since the next step's data is bad.")
        run.raise_bad_data(step + 1)
    is_interrupted = not (timeline.stops_at(step) or asked.has_stop_file)
    return TrainResult(step, loss.item(), checkpoint, step == timeline.steps, is_interrupted)


def train_step(run: Run, step: int) -> tuple[Tensor, Tensor]:
    """Make one update from the global batch of `step`. The loss and gradient norm stay on the device."""
    batches = [batch.to(run.world.device) for batch in run.batches.training(step)]
    total_weight = run.world.all_reduce(torch.stack([batch.weights.sum() for batch in batches]).sum())
    while True:
        seed_step(run.setup.config.run.seed, step, run.world)
        scale = run.loss_scale.value
        loss = run.world.all_reduce(run.engine.backward(batches, total_weight, scale)) / total_weight
        grad_norm = run.engine.update(run.setup.timeline.learning_rate(step), scale)
        if not run.loss_scale.wants_retry(loss, grad_norm):
            return loss, grad_norm


def log_and_judge(run: Run) -> None:
    """The one wait for the device, for all the steps since the last."""
    steps = run.detector.read()
    run.monitor.note_tokens(run.setup.timeline.tokens_through(steps[-1][0]))
    for step, loss, grad_norm in steps:
        if is_skipped := not math.isfinite(grad_norm):
            logger.warning(f"Step {step} was skipped: its gradient is not finite.")
        if is_skipped or run.setup.timeline.logs_at(step):
            run.log_step(step, loss, grad_norm)
        run.detector.judge(step, loss, grad_norm)
    probe_if_due(run, steps[-1][0])
    run.saves.tend()


def probe_if_due(run: Run, step: int) -> None:
    is_final = step == run.setup.timeline.steps
    if run.detector.wants_probe(step) or (is_final and run.detector.uses_probes):
        run.detector.judge_probe(step, run.probe.loss_after(step), is_final=is_final)


def evaluate(run: Run) -> tuple[float, dict[str, float]]:
    """The loss per token of the validation samples, and of each source's."""
    sources = dict(run.batches.validation(run.setup.config.eval.max_tokens))
    totals = torch.zeros(len(sources), 2, dtype=torch.float64, device=run.world.device)
    for total, batches in zip(totals, sources.values(), strict=True):
        for on_host in batches:
            batch = on_host.to(run.world.device)
            total += torch.stack([run.engine.weighted_loss(batch), batch.weights.sum()])
            run.watchdog.note_progress()
    losses, weights = run.world.all_reduce(totals).unbind(1)
    by_source = dict(zip(sources, (losses / weights).tolist(), strict=True))
    return (losses.sum() / weights.sum()).item(), by_source if run.setup.corpus.is_validated_by_source else {}
