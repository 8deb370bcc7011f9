"""How long the run is, and what happens at which step."""

import math
from bisect import bisect_right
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
    """The length in samples, if the schedule follows samples and not steps."""
    finished_warmup: float | None = None
    """The length of a warm-up that has ended, which must not grow when the run is extended."""

    @staticmethod
    def of(config: Config, order: Order, finished_warmup: float | None = None) -> "Timeline":
        train, samples = config.train, {}
        if train.tokens:
            samples["train.tokens"] = -(-train.tokens // config.data.seq_len)
        if train.epochs:
            samples["train.epochs"] = order.samples_for_epochs(train.epochs)
        limits = {"train.steps": train.steps} if train.steps else {}
        limits |= {key: order.steps_for_samples(count) for key, count in samples.items()}
        limits = limits or {"the default length": DEFAULT_STEPS}
        limit = min(limits, key=lambda key: limits[key])
        length, scheduler = samples.get(limit), config.scheduler
        if scheduler.warmup_tokens or scheduler.decay_tokens or any(phase.ramp for phase in order.phases):
            # Skips are left out, or a rollback would change the learning rate of the steps that it repeats.
            unskipped = Order(order.seed, order.phases)
            length = min(samples.get(key) or unskipped.samples_through(steps) for key, steps in limits.items())
        return Timeline(config, order, limits[limit], limit, length, finished_warmup)

    @staticmethod
    def saved_in(state: TrainState) -> "Timeline":
        config = parse_config(state.config)
        return Timeline.of(config, Order(config.order_seed, state.phases, state.skipped), state.warmup_steps)

    @cached_property
    def schedule(self) -> Schedule:
        """If the length is in samples, one scheduler step is one batch of the run's first `global_batch_size`."""
        config, batch_size = self.config, self.order.phases[0].batch_size
        steps = -(-self.samples // batch_size) if self.samples else self.steps
        step_tokens = batch_size * config.data.seq_len
        return Schedule(config.scheduler, config.optimizer.lr or 0.0, steps, self.finished_warmup, step_tokens)

    def scheduler_steps_through(self, step: int) -> float:
        return self.order.samples_through(step) / self.order.phases[0].batch_size if self.samples else step

    def learning_rate(self, step: int) -> float:
        return self.schedule(self.scheduler_steps_through(step - 1) + 1)

    def relative_lr(self, step: int) -> float:
        """The learning rate as a fraction of the peak; 0 before step 1."""
        return self.learning_rate(step) / self.schedule.peak if step and self.schedule.peak else 0.0

    def check_lengths(self) -> None:
        """Refuse a warm-up or a batch-size ramp that the run would never get out of."""
        run = f"the run, which has {self.steps} steps and {self.total_tokens:,} tokens ({self.limit})"
        remedy = "or lengthen the run. To try the first steps of a long run, use train.stop_at."
        if self.schedule.warmup > self.schedule.steps:
            tokens = self.config.scheduler.warmup_tokens
            warmup = f"warmup_tokens={tokens}" if tokens else f"warmup_steps={self.schedule.warmup}"
            raise InputError(
                f"scheduler.{warmup} is longer than {run}, so the learning rate would never reach optimizer.lr. "
                f"Lower it, {remedy}"
            )
        if self.order.batch_size(self.steps) < self.order.phases[-1].batch_size:
            raise InputError(
                f"train.batch_ramp outlasts {run}, so the batch would never reach train.global_batch_size. "
                f"Shorten it, {remedy}"
            )

    @cached_property
    def milestones(self) -> set[int]:
        """The steps whose checkpoints always stay. WSD adds the start of its decay, where an extended run resumes."""
        steps = set(self.config.checkpoint.milestones)
        if self.config.scheduler.name == "wsd":
            start, first_batch = self.schedule.decay_start, self.order.phases[0].batch_size
            samples = math.ceil(round(start * first_batch, 6))
            steps.add(self.order.steps_for_samples(samples) if self.samples else int(start))
        return steps

    @property
    def total_tokens(self) -> int:
        return self.tokens_through(self.steps)

    @property
    def stages(self) -> list[tuple[int, int]]:
        """The batch sizes of the last phase, each with its number of steps."""
        phase, stages = self.order.phases[-1], []
        step = phase.first_step - 1
        batch = self.order.batch_of(step)
        for size, count in phase.ramp:
            batch += count
            last = min(bisect_right(range(batch + 1), batch, key=self.order.batch_of) - 1, self.steps)
            stages.append((size, last - step))
            step = last
        return [(size, steps) for size, steps in [*stages, (phase.batch_size, self.steps - step)] if steps]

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


def finished_warmup(saved: TrainState, config: Config) -> float | None:
    """The length of WSD's warm-up, if it has ended. If it grew with an extended run, the learning rate would drop."""
    before, now = saved.config["scheduler"], config.scheduler
    is_same = all(before[key] == length for key, length in now.warmup_lengths.items())
    if not (is_same and before["name"] == now.name == "wsd"):
        return None
    earlier = Timeline.saved_in(saved)
    return earlier.schedule.warmup if earlier.scheduler_steps_through(saved.step) >= earlier.schedule.warmup else None


def _limits(train: TrainConfig) -> list[float]:
    limits = [train.steps, train.tokens, train.epochs]
    return [limit or math.inf for limit in limits] if any(limits) else [DEFAULT_STEPS, math.inf, math.inf]
