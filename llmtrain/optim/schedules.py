"""The learning rate as a pure function of the step, so that a checkpoint needs no scheduler state."""

import math
from collections.abc import Callable

from llmtrain.config.schema import SchedulerConfig
from llmtrain.errors import InputError

_DEFAULT_WARMUP_RATIO = 0.05
_INVERSE_SQRT_TIMESCALE = 10_000  # Used when there is no warm-up, as in transformers.


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


# Each curve maps the decay's progress, from 0 to 1, to a factor: 1 gives the peak learning rate, and 0 `min_lr`.
# `Schedule` itself computes the constant schedules, `inverse_sqrt` and `exponential`, which have no such curve.
_DECAYS: dict[str, Callable[[float, SchedulerConfig], float]] = {
    "cosine": lambda progress, _: _cosine(progress),
    "linear": lambda progress, _: 1 - progress,
    "polynomial": lambda progress, config: (1 - progress) ** config.power,
    "cosine_with_restarts": lambda progress, config: _cosine(config.cycles * progress % 1),
    "wsd": lambda progress, _: _cosine(progress),
}


class Schedule:
    def __init__(
        self, config: SchedulerConfig, peak: float, steps: int, warmup: float | None = None, step_tokens: int = 1
    ) -> None:
        """`warmup` overrides the length that `config` gives. Lengths in tokens become steps of `step_tokens`."""
        self._config, self.peak, self.steps = config, peak, steps
        is_unset = all(length is None for length in config.warmup_lengths.values())
        ratio = _DEFAULT_WARMUP_RATIO if is_unset else config.warmup_ratio or 0.0
        configured = (config.warmup_tokens or 0) / step_tokens or config.warmup_steps or _steps_for_ratio(ratio, steps)
        self.warmup = warmup if warmup is not None else 0 if config.name == "constant" else configured

        decay = config.decay_tokens / step_tokens or config.decay_steps or _steps_for_ratio(config.decay_ratio, steps)
        self._decays = config.name not in ("constant", "constant_with_warmup")
        self.decay_start, self._decay_end = self.warmup, decay or steps
        if config.name == "wsd":
            self.decay_start, self._decay_end = max(steps - decay, self.warmup), steps
        if self._decays and config.min_lr > peak:
            raise InputError(f"scheduler.min_lr={config.min_lr} is above optimizer.lr={peak}. Lower scheduler.min_lr.")
        if self._decays and self._decay_end < min(self.warmup, steps):
            raise InputError(
                f"The decay ends at step {self._decay_end:.10g}, inside the warm-up of {self.warmup:.10g} steps. "
                "scheduler.decay_tokens, scheduler.decay_steps and scheduler.decay_ratio count from the start of the "
                "run: raise them."
            )

    def __call__(self, step: float) -> float:
        """The learning rate of `step`, counted from 1."""
        config, done = self._config, step - 1
        if done < self.warmup:
            return config.warmup_start_lr + (self.peak - config.warmup_start_lr) * done / self.warmup
        if not self._decays or done < self.decay_start:
            return self.peak
        if done >= self._decay_end:
            return config.min_lr
        if config.name == "inverse_sqrt":
            timescale = self.warmup or _INVERSE_SQRT_TIMESCALE
            return max(self.peak * math.sqrt(timescale / (timescale + done - self.warmup)), config.min_lr)
        progress = (done - self.decay_start) / (self._decay_end - self.decay_start)
        if config.name == "exponential":
            return self.peak * (config.min_lr / self.peak) ** progress
        return config.min_lr + (self.peak - config.min_lr) * _DECAYS[config.name](progress, config)


def _steps_for_ratio(ratio: float, steps: int) -> int:
    return math.ceil(round(ratio * steps, 6))
