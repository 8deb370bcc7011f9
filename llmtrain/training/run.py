"""A run's live parts, and what the loop asks of several of them at once."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llmtrain.checkpoint.layout import Reason
from llmtrain.checkpoint.state import TrainState
from llmtrain.config.validation import to_plain
from llmtrain.data.batches import Batches
from llmtrain.distributed.world import World
from llmtrain.engine.base import Engine
from llmtrain.engine.loss_scale import LossScale
from llmtrain.monitor.monitor import Monitor, StepMetrics
from llmtrain.run_dir.lock import FolderLock
from llmtrain.system.hardware import peak_memory
from llmtrain.training.checkpoints import CheckpointManager
from llmtrain.training.recovery.divergence import DivergenceDetector
from llmtrain.training.recovery.probe import Probe
from llmtrain.training.recovery.watchdog import Watchdog
from llmtrain.training.resolve.run import ResolvedRun
from llmtrain.training.resume import changes
from llmtrain.training.stopping import StopConditions


class Requests(NamedTuple):
    """What some rank wants after a step."""

    must_pause: bool
    has_stop_file: bool
    has_bad_data: bool
    save_is_due: bool

    @property
    def ends_the_run(self) -> bool:
        return self.must_pause or self.has_stop_file or self.has_bad_data

    @property
    def reason_to_save(self) -> Reason | None:
        return Reason.STOP if self.ends_the_run else Reason.TIME if self.save_is_due else None


@dataclass(frozen=True)
class Run:
    setup: ResolvedRun
    world: World
    engine: Engine
    loss_scale: LossScale
    batches: Batches
    monitor: Monitor
    detector: DivergenceDetector
    probe: Probe
    interruptions: StopConditions
    watchdog: Watchdog
    saves: CheckpointManager
    lock: FolderLock | None
    """Only the first rank holds it."""

    def agree_on_requests(self, step: int) -> Requests:
        """Ranks decide together: one that saves or leaves alone hangs the others."""
        if self.lock and self.lock.is_lost:
            self.lock.confirm()
        asked = self.interruptions
        mine = Requests(
            must_pause=asked.must_pause(self.saves.expected_seconds),
            has_stop_file=asked.has_stop_file,
            has_bad_data=not self.setup.timeline.stops_at(step) and self.batches.failure(step + 1) is not None,
            save_is_due=asked.save_is_due,
        )
        save_has_failed, *agreed = self.world.any(self.saves.has_failed, *mine)
        self.watchdog.note_step()
        if save_has_failed:
            self.saves.wait()
        return Requests(*agreed)

    def raise_bad_data(self, step: int) -> None:
        """On every rank, whichever has met it."""
        with self.world.fail_together():
            self.batches.training(step)

    def log_step(self, step: int, loss: float, grad_norm: float) -> None:
        metrics = StepMetrics(
            loss=loss,
            lr=self.setup.timeline.learning_rate(step),
            grad_norm=grad_norm,
            tokens=self.setup.timeline.tokens_through(step),
            loss_scale=self.loss_scale.value if self.loss_scale.enabled else None,
            memory_bytes=peak_memory(self.world.device),
            data_wait_s=self.batches.take_waited_seconds(),
            save_s=self.saves.take_held_seconds(),
        )
        self.monitor.record_step(step, metrics)

    def save(self, step: int, loss: float, reason: Reason, *, is_last: bool) -> Path:
        setup, config, order = self.setup, self.setup.config, self.setup.timeline.order
        earlier = setup.history.newest.state if setup.history.newest else None
        keeps_init_from = earlier and not setup.lora_base
        state = TrainState(
            step=step,
            tokens=setup.timeline.tokens_through(step),
            loss=loss if math.isfinite(loss) else None,
            phases=order.phases,
            config=to_plain(config),
            device=self.world.device.type,
            tokenizer=setup.tokenizer.fingerprint if setup.tokenizer else None,
            init_from=earlier.init_from if earlier and keeps_init_from else changes.absolute(config.model.init_from),
            origin=setup.origin,
            loss_scale=self.loss_scale.state(),
            skipped=[span for span in order.skipped if span[0] <= order.batch_of(step)],
            divergence=self.detector.state(),
            is_worse=self.detector.uses_probes and self.detector.is_worse(step, self.probe.loss_after(step)),
            run_state=to_plain(setup.run_state),
            warmup_steps=setup.timeline.schedule.warmup,
            first_save=step if self.saves.first_step is None else self.saves.first_step,
        )
        with self.watchdog.allowing_slow_work(self.saves.expected_seconds):
            folder = self.saves.save(
                state, reason, with_optimizer=setup.timeline.saves_optimizer(step), is_last=is_last
            )
        self.interruptions.note_save()
        return folder
