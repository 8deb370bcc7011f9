"""How long the run is, and what happens at which step."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from llmtrain.checkpoint.layout import Reason
from llmtrain.checkpoint.state import TrainState
from llmtrain.config.schema import Config, TrainConfig
from llmtrain.config.validation import parse_config
from llmtrain.data.order import Order
from llmtrain.errors import InputError
from llmtrain.optim.schedules import Schedule

DEFAULT_STEPS = 200


class _Stretch(NamedTuple):
    unchanged: "Timeline"
    """The run as it would be without its last change of `data.seq_len`."""
    start: int
    pace: float
    """After `start` tokens, each token advances the schedule by this many."""


@dataclass(frozen=True)
class Timeline:
    config: Config
    order: Order
    steps: int
    limit: str
    """The key that sets the run's length."""
    tokens: int | None
    """The length in tokens, if the schedule follows tokens and not steps."""
    finished_warmup: float | None = None
    """The length of a warm-up that has ended, which must not grow when the run is extended."""

    @staticmethod
    def of(config: Config, order: Order, finished_warmup: float | None = None) -> "Timeline":
        train, tokens = config.train, {}
        if train.tokens:
            tokens["train.tokens"] = train.tokens
        if train.epochs:
            tokens["train.epochs"] = order.tokens_for_epochs(train.epochs)
        limits = {"train.steps": train.steps} if train.steps else {}
        limits |= {key: order.steps_for_tokens(count) for key, count in tokens.items()}
        limits = limits or {"the default length": DEFAULT_STEPS}
        limit = min(limits, key=lambda key: limits[key])
        length, scheduler = tokens.get(limit), config.scheduler
        if scheduler.warmup_tokens or scheduler.decay_tokens or any(phase.ramp for phase in order.phases):
            # Skips are left out, or a rollback would change the learning rate of the steps that it repeats.
            unskipped = Order(order.seed, order.phases)
            length = min(tokens.get(key) or unskipped.tokens_through(steps) for key, steps in limits.items())
        return Timeline(config, order, limits[limit], limit, length, finished_warmup)

    @staticmethod
    def saved_in(state: TrainState) -> "Timeline":
        config = parse_config(state.config)
        return Timeline.of(config, Order(config.order_seed, state.phases, state.skipped), state.warmup_steps)

    @property
    def step_tokens(self) -> int:
        """If the schedule follows tokens, one of its steps is a full batch of the run's first phase."""
        return self.order.phases[0].batch_size * self.order.phases[0].seq_len

    @cached_property
    def schedule(self) -> Schedule:
        if self._stretch:
            return self._stretch.unchanged.schedule
        config, steps = self.config, -(-self.tokens // self.step_tokens) if self.tokens else self.steps
        return Schedule(config.scheduler, config.optimizer.lr or 0.0, steps, self.finished_warmup, self.step_tokens)

    def scheduler_steps_through(self, step: int) -> float:
        return self._scheduler_steps_in(self.tokens_through(step)) if self.tokens else step

    def _scheduler_steps_in(self, tokens: float) -> float:
        if not self._stretch:
            return tokens / self.step_tokens
        unchanged, start, pace = self._stretch
        return unchanged._scheduler_steps_in(min(tokens, start) + max(tokens - start, 0) * pace)

    @cached_property
    def _stretch(self) -> "_Stretch | None":
        """A new `data.seq_len` changes how many tokens a length in steps or epochs has.

        So that the learning rate does not jump, the rest of the schedule is spread over the tokens that remain.
        """
        order, scheduler = self.order, self.config.scheduler
        changes = [(old, new) for old, new in pairwise(order.phases) if old.seq_len != new.seq_len]
        if not (changes and self.tokens) or scheduler.decay_tokens:
            return None
        old, new = changes[-1]
        if self.limit == "train.epochs" and [one.source for one in old.shares] != [one.source for one in new.shares]:
            return None  # Epochs of other data are another length.
        before = Order(order.seed, order.phases[: order.phases.index(new)], order.skipped)
        unchanged = Timeline.of(self.config, before, self.finished_warmup)
        start = max(self.tokens_through(new.first_step - 1), scheduler.warmup_tokens or 0)
        if not unchanged.tokens or unchanged.tokens == self.tokens or min(unchanged.tokens, self.tokens) <= start:
            return None
        return _Stretch(unchanged, start, (unchanged.tokens - start) / (self.tokens - start))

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
            steps.add(self._step_reaching(self.schedule.decay_start))
        return steps

    def _step_reaching(self, scheduler_steps: float) -> int:
        if not self.tokens:
            return int(scheduler_steps)
        if self._stretch:
            return bisect_left(range(self.steps), scheduler_steps, key=self.scheduler_steps_through)
        first = self.order.phases[0]
        return self.order.steps_for_tokens(math.ceil(round(scheduler_steps * first.batch_size, 6) * first.seq_len))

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
        return self.order.tokens_through(step)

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
