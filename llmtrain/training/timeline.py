"""How long the run is, and what happens at which step."""

import math
from dataclasses import dataclass
from functools import cached_property

from llmtrain.checkpoint.layout import Reason
from llmtrain.checkpoint.state import TrainState
from llmtrain.config.schema import Config, TrainConfig
from llmtrain.config.validation import parse_config
from llmtrain.data.order import Order
from llmtrain.errors import InputError
from llmtrain.optim.schedules import Schedule

DEFAULT_STEPS = 200


@dataclass(frozen=True)
class Timeline:
    config: Config
    order: Order
    steps: int
    limit: str
    """The key that sets the run's length."""
    samples: int | None
    """The length in samples, if it was given in tokens or epochs. The schedule then follows samples, not steps."""
    finished_warmup: int | None = None
    """The length of a warm-up that has ended, which must not grow when the run is extended."""

    @staticmethod
    def of(config: Config, order: Order, finished_warmup: int | None = None) -> "Timeline":
        train, samples = config.train, {}
        if train.tokens:
            samples["train.tokens"] = -(-train.tokens // config.data.seq_len)
        if train.epochs:
            samples["train.epochs"] = order.samples_for_epochs(train.epochs)
        limits = {"train.steps": train.steps} if train.steps else {}
        limits |= {key: order.steps_for_samples(count) for key, count in samples.items()}
        limits = limits or {"the default length": DEFAULT_STEPS}
        limit = min(limits, key=lambda key: limits[key])
        return Timeline(config, order, limits[limit], limit, samples.get(limit), finished_warmup)

    @staticmethod
    def saved_in(state: TrainState) -> "Timeline":
        config = parse_config(state.config)
        return Timeline.of(config, Order(config.order_seed, state.phases, state.skipped), state.warmup_steps)

    @cached_property
    def schedule(self) -> Schedule:
        """If the length is in samples, one scheduler step is one batch of the run's initial batch size."""
        steps = -(-self.samples // self.order.phases[0].batch_size) if self.samples else self.steps
        return Schedule(self.config.scheduler, self.config.optimizer.lr or 0.0, steps, self.finished_warmup)

    def scheduler_steps_through(self, step: int) -> float:
        return self.order.samples_through(step) / self.order.phases[0].batch_size if self.samples else step

    def learning_rate(self, step: int) -> float:
        return self.schedule(self.scheduler_steps_through(step - 1) + 1)

    def relative_lr(self, step: int) -> float:
        """The learning rate as a fraction of the peak; 0 before step 1."""
        return self.learning_rate(step) / self.schedule.peak if step and self.schedule.peak else 0.0

    def check_warmup(self) -> None:
        if self.schedule.warmup > self.schedule.steps:
            raise InputError(
                f"scheduler.warmup_steps={self.schedule.warmup} is longer than the run, which has "
                f"{self.schedule.steps} steps ({self.limit}), so the learning rate would never reach optimizer.lr. "
                "Lower it, or lengthen the run. To try the first steps of a long run, use train.stop_at."
            )

    @cached_property
    def milestones(self) -> set[int]:
        """The steps whose checkpoints always stay. WSD adds the start of its decay, where an extended run resumes."""
        steps = set(self.config.checkpoint.milestones)
        if self.config.scheduler.name == "wsd":
            start, first_batch = self.schedule.decay_start, self.order.phases[0].batch_size
            steps.add(self.order.steps_for_samples(start * first_batch) if self.samples else start)
        return steps

    @property
    def total_tokens(self) -> int:
        return self.tokens_through(self.steps)

    def tokens_through(self, step: int) -> int:
        return self.order.samples_through(step) * self.config.data.seq_len

    def logs_at(self, step: int) -> bool:
        return step % self.config.log.every == 0 or step == self.steps

    def evaluates_at(self, step: int) -> bool:
        every = self.config.eval.every
        return every > 0 and (step % every == 0 or step == self.steps)

    def stops_at(self, step: int) -> bool:
        return step in (self.steps, self.config.train.stop_at)

    def reason_to_save(self, step: int) -> Reason | None:
        every = self.config.checkpoint.every
        if step in self.milestones:
            return Reason.MILESTONE
        if step == self.steps:
            return Reason.FINAL
        if self.stops_at(step) or (every and step % every == 0):
            return Reason.STEPS
        return None

    def saves_optimizer(self, step: int) -> bool:
        asked_for = self.config.checkpoint.final_optimizer or step in self.milestones
        return step < self.steps or asked_for or step == self.config.train.stop_at


def has_decayed_too_early(saved: TrainState, config: Config) -> bool:
    """Whether a checkpoint lies in the WSD decay of a shorter run than `config` describes."""
    if not saved.config["scheduler"]["name"] == config.scheduler.name == "wsd":
        return False
    earlier = Timeline.saved_in(saved)
    is_longer = any(new > old for old, new in zip(_limits(earlier.config.train), _limits(config.train), strict=True))
    return is_longer and earlier.scheduler_steps_through(saved.step - 1) > earlier.schedule.decay_start


def finished_warmup(saved: TrainState, config: Config) -> int | None:
    """The length of WSD's warm-up, if it has ended. If it grew with an extended run, the learning rate would drop."""
    before, now = saved.config["scheduler"], config.scheduler
    is_same = (before["warmup_steps"], before["warmup_ratio"]) == (now.warmup_steps, now.warmup_ratio)
    if not (is_same and before["name"] == now.name == "wsd"):
        return None
    earlier = Timeline.saved_in(saved)
    return earlier.schedule.warmup if earlier.scheduler_steps_through(saved.step) >= earlier.schedule.warmup else None


def _limits(train: TrainConfig) -> list[float]:
    limits = [train.steps, train.tokens, train.epochs]
    return [limit or math.inf for limit in limits] if any(limits) else [DEFAULT_STEPS, math.inf, math.inf]
