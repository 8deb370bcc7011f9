"""The train loop. It is the same for every model family, data format and engine.

The host reads a step's loss only after it has queued the next step, so that the device never runs out of work. It
catches up before anything that depends on the current step: a probe, a rollback, a validation, a save or a stop.
"""

import itertools
import math
from collections import deque
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor

from llmtrain.checkpoint.layout import Reason
from llmtrain.checkpoint.state import TrainState
from llmtrain.config.schema import Config
from llmtrain.data.batches import Batches
from llmtrain.distributed.world import World
from llmtrain.engine.base import Engine
from llmtrain.engine.loss_scale import LossScale
from llmtrain.errors import Failure
from llmtrain.monitor.monitor import Monitor, StepMetrics, expert_metrics
from llmtrain.monitor.profiling import profiling
from llmtrain.result import TrainResult
from llmtrain.system.console import logger
from llmtrain.system.process import on_abrupt_exit
from llmtrain.system.transfers import Download
from llmtrain.training.benchmarks import Scorer
from llmtrain.training.checkpoints import CheckpointManager
from llmtrain.training.recovery.divergence import DivergenceDetector
from llmtrain.training.recovery.probe import Probe
from llmtrain.training.recovery.watchdog import Watchdog
from llmtrain.training.seeds import seed_dropout
from llmtrain.training.stopping import Requests, StopConditions
from llmtrain.training.timeline import Timeline

_LINES_PER_EXPERT_TABLE = 100  # A large mixture has thousands of experts, too many for every line of the metrics.


@dataclass
class Trainer:
    config: Config
    world: World
    engine: Engine
    loss_scale: LossScale
    batches: Batches
    timeline: Timeline
    monitor: Monitor
    checkpoints: CheckpointManager
    detector: DivergenceDetector
    probe: Probe
    stop_conditions: StopConditions
    watchdog: Watchdog
    scorer: Scorer | None
    _unread: deque[StepMetrics] = field(default_factory=deque)
    """The steps that are queued on the device and not logged yet: at most the current one and the one before."""

    def train(self, initial: TrainState) -> TrainResult:
        """Train from `initial` to the last step, or until asked to stop. May raise `Diverged`."""
        try:
            with on_abrupt_exit(self._log_after_failure):
                return self._run_steps(initial)
        except Exception:
            self._log_after_failure()
            raise

    def _run_steps(self, initial: TrainState) -> TrainResult:
        config, timeline = self.config, self.timeline
        self._probe_if_due(initial.step)
        for step in itertools.count(initial.step + 1):
            with profiling(step, config.run.dir, self.world) if step in config.log.profile else nullcontext():
                self._queue_metrics(step, *self.train_step(step))
            if len(self._unread) > 1:
                self._check_oldest_step()
            requests = self._agree_on_requests(step)
            is_last = timeline.stops_at(step) or requests.ends_the_run
            save_reason = timeline.reason_to_save(step) or requests.reason_to_save
            if timeline.evaluates_at(step) or save_reason or self.detector.may_act_at(step):
                loss = self._check_oldest_step()
                self._probe_if_due(step)
            self.checkpoints.prune_if_healthy()
            if timeline.evaluates_at(step) and self.batches.has_validation:
                self.validate(step)
            if timeline.evaluates_at(step) and self.scorer:
                self.monitor.record_benchmarks(step, self.scorer.metrics(self.watchdog))
            if save_reason:
                checkpoint = self.save(self._state_after(step, loss, initial), save_reason, is_last=is_last)
            if is_last:
                break
        if requests.has_stop_file:
            self.stop_conditions.remove_stop_file()
        elif requests.has_bad_data:
            logger.info(f"Saved step {step} in {checkpoint}, since the next step's data is bad.")
            with self.world.fail_together():
                self.batches.training(step + 1)  # This raises the error.
        is_interrupted = not (timeline.stops_at(step) or requests.has_stop_file)
        return TrainResult(step, loss, checkpoint, step == timeline.steps, is_interrupted)

    def train_step(self, step: int) -> tuple[Tensor, Tensor]:
        """Make one update from the global batch of `step`. The loss and gradient norm stay on the device."""
        micro_batches = self.batches.training(step)
        while True:
            seed_dropout(self.config.run.seed, step, self.world)
            loss = self.engine.forward_backward(micro_batches, self.loss_scale.value)
            grad_norm = self.engine.update(self.timeline.learning_rate(step), self.loss_scale.value)
            if not self.loss_scale.should_retry(loss, grad_norm):
                return loss, grad_norm

    def validate(self, step: int) -> None:
        """Log the loss per token of the validation samples, overall and for each source."""
        sources = dict(self.batches.validation(self.config.eval.max_tokens))
        sums = [self.engine.evaluate(self.watchdog.tracking(batches)) for batches in sources.values()]
        overall = _per_token(sum(loss for loss, _ in sums), sum(weight for _, weight in sums))
        by_source = {name: _per_token(*totals) for name, totals in zip(sources, sums, strict=True)}
        self.monitor.record_validation(step, overall, by_source if self.batches.has_per_source_validation else {})

    def save(self, state: TrainState, reason: Reason, *, is_last: bool) -> Path:
        with_optimizer = self.timeline.saves_optimizer(state.step)
        folder = self.checkpoints.save(state, reason, with_optimizer=with_optimizer, is_last=is_last)
        self.stop_conditions.restart_save_timer()
        return folder

    def _agree_on_requests(self, step: int) -> Requests:
        """The ranks decide together, since one that saves or stops alone would hang the others."""
        has_bad_data = not self.timeline.stops_at(step) and self.batches.is_unreadable(step + 1)
        mine = self.stop_conditions.poll(self.checkpoints.expected_seconds, has_bad_data=has_bad_data)
        save_has_failed, *agreed = self.world.any(self.checkpoints.has_failed, *mine)
        self.watchdog.step_finished()
        if save_has_failed:
            self.checkpoints.wait()  # This raises the error.
        return Requests(*agreed)

    def _queue_metrics(self, step: int, loss: Tensor, grad_norm: Tensor) -> None:
        metrics = StepMetrics(
            step=step,
            from_device=Download({"loss": loss, "grad_norm": grad_norm} | self._expert_metrics(step)),
            lr=self.timeline.learning_rate(step),
            tokens=self.timeline.tokens_through(step),
            loss_scale=self.loss_scale.value if self.loss_scale.enabled else None,
            data_wait_s=self.batches.pop_wait_seconds(),
            save_s=self.checkpoints.pop_blocked_seconds(),
        )
        self._unread.append(metrics)

    def _expert_metrics(self, step: int) -> dict[str, Tensor]:
        if self.engine.expert_load is None:
            return {}
        in_full = step % (_LINES_PER_EXPERT_TABLE * self.config.log.every) == 0 or step == self.timeline.steps
        return expert_metrics(self.engine.expert_load, self.config.model.expert_layers if in_full else [])

    def _log_oldest_step(self) -> tuple[int, float, float]:
        """Wait until the device has finished the oldest unread step. Return it, its loss and its gradient norm."""
        metrics = self._unread.popleft()
        step, values = metrics.step, metrics.from_device.result()
        if is_skipped := not math.isfinite(values["grad_norm"]):
            logger.warning(f"Step {step} was skipped: its gradient is not finite.")
        self.monitor.record_step(metrics, values, is_logged=is_skipped or self.timeline.logs_at(step))
        return step, values["loss"], values["grad_norm"]

    def _log_after_failure(self) -> None:
        """The device or the disk may be what has failed, and another thread may be emptying the queue too."""
        with suppress(RuntimeError, Failure, IndexError):
            while self._unread:
                self._log_oldest_step()

    def _check_oldest_step(self) -> float:
        """Log the oldest unread step, check it for divergence and return its loss."""
        step, loss, grad_norm = self._log_oldest_step()
        self.detector.check_step(step, loss, grad_norm)
        return loss

    def _probe_if_due(self, step: int) -> None:
        is_final = step == self.timeline.steps
        if self.detector.wants_probe(step) or (is_final and self.detector.uses_probes):
            self.detector.check_probe(step, self.probe.loss_after(step), is_final=is_final)

    def _state_after(self, step: int, loss: float, initial: TrainState) -> TrainState:
        order = self.timeline.order
        return replace(
            initial,
            step=step,
            tokens=self.timeline.tokens_through(step),
            loss=loss if math.isfinite(loss) else None,
            loss_scale=self.loss_scale.state(),
            skipped=[span for span in order.skipped if span[0] <= order.batch_of(step)],
            divergence=self.detector.state(),
            is_worse=self.detector.uses_probes and self.detector.is_worse(step, self.probe.loss_after(step)),
        )


def _per_token(loss_sum: float, weight_sum: float) -> float:
    return loss_sum / weight_sum if weight_sum else math.nan
