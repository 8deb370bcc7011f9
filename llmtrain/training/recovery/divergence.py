"""Detects divergence. The decision depends only on losses, so all ranks and all resumes reach the same one.

A high training loss can also mean hard batches, so it only raises a suspicion. The loss on a fixed probe batch decides.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch

from llmtrain.config.schema import DivergenceConfig
from llmtrain.system.console import logger

PROBE_SAMPLES = 16
_MOST_HEALTHY_LOSSES, _FEWEST_HEALTHY_LOSSES = 50, 15
_NOISE_MULTIPLE = 5
_RECENT_PROBES = 3
# The fields of `_State` that checkpoints store under other keys.
_STORED_KEYS = {
    "baseline_step": "settled_at",
    "healthy_losses": "healthy",
    "bad_steps": "strikes",
    "ignored_spike_at": "unmended_since",
    "probe_lrs": "rates",
    "reference_lr": "reference_rate",
}


@dataclass
class Diverged(Exception):
    step: int
    onset: int
    """The first of the bad steps."""
    symptom: str
    baseline_step: int


@dataclass
class _State:
    baseline_step: int = 0
    """The step after which the present settings and data apply. A rollback never goes further back."""
    healthy_losses: list[float] = field(default_factory=list)
    bad_steps: int = 0
    """This counter rises with each bad step, and falls with each good one."""
    onset: int = 0
    ignored_spike_at: int | None = None
    """The onset of the first spike that the run did not roll back from."""
    probes: list[float] = field(default_factory=list)
    """The losses of the last good probes."""
    probe_lrs: list[float] = field(default_factory=list)
    """The learning rate at each of them, as a fraction of the peak."""
    reference: float | None = None
    """The best value that `max(probes)` has had. Taking the maximum keeps one lucky probe from setting the standard."""
    reference_lr: float = 0.0
    """The lowest of `probe_lrs` when `reference` was set, or 0 once the schedule has gone well above it."""
    probed_at: int = 0
    """The step of the last good probe."""
    suspected_at: int | None = None
    """The step of a bad probe that awaits confirmation."""


class DivergenceDetector:
    def __init__(
        self,
        config: DivergenceConfig,
        saved: dict[str, Any] | None,
        batch_size: int,
        vocab_size: int,
        relative_lr: Callable[[int], float],
    ) -> None:
        self._config, self._relative_lr = config, relative_lr
        names = {key: name for name, key in _STORED_KEYS.items()}
        self._state = _State(**{names.get(key, key): value for key, value in (saved or {}).items()})
        self._half_of_uniform_loss = math.log(vocab_size) / 2
        # A forward pass costs a third of a step, so in a long run the probes cost at most 1%.
        self._max_probe_interval = max(100, 34 * PROBE_SAMPLES // batch_size)
        self._checked_through = 0

    def state(self) -> dict[str, Any]:
        return {_STORED_KEYS.get(name, name): value for name, value in asdict(self._state).items()}

    def reset_baseline(self, steps_done: int) -> None:
        """Forget the earlier losses. After a change of data or dropout, they are no longer comparable."""
        self._state = _State(steps_done, ignored_spike_at=self._state.ignored_spike_at)

    @property
    def is_healthy(self) -> bool:
        return self._state.bad_steps == 0 and self._state.suspected_at is None

    @property
    def ignored_spike_at(self) -> int | None:
        return self._state.ignored_spike_at

    @property
    def uses_probes(self) -> bool:
        return self._config.spike > 0

    def has_had_time_to_detect(self, step: int) -> bool:
        """Whether enough steps have been checked to reveal a divergence at `step`."""
        return self._checked_through > step + self._config.patience

    def may_act_at(self, step: int) -> bool:
        """Whether `step`, the first unchecked one, can bring a probe or a rollback. If so, check it before the next."""
        return self._state.bad_steps + 1 >= self._config.patience or self.wants_probe(step)

    def wants_probe(self, step: int) -> bool:
        state, patience = self._state, self._config.patience
        if state.suspected_at is None:
            due = state.probed_at + min(max((state.probed_at - state.baseline_step) // 8, 10), self._max_probe_interval)
        else:
            due = state.suspected_at + patience
        return self.uses_probes and (state.reference is None or state.bad_steps >= patience or step >= due)

    def check_step(self, step: int, loss: float, grad_norm: float) -> None:
        """Count the step as good or bad. Raise `Diverged` at a non-finite step once `patience` is used up."""
        state, self._checked_through = self._state, step
        is_finite = math.isfinite(loss) and math.isfinite(grad_norm)
        if is_finite and loss <= self._highest_healthy_loss():
            state.bad_steps = max(state.bad_steps - 1, 0)
            state.healthy_losses = [*state.healthy_losses[1 - _MOST_HEALTHY_LOSSES :], loss]
            return
        state.onset = state.onset if state.bad_steps else step
        state.bad_steps += 1
        if state.bad_steps >= self._config.patience and not is_finite:
            raise Diverged(step, state.onset, "no finite gradient", state.baseline_step)

    def is_worse(self, step: int, probe_loss: float) -> bool:
        return self._state.reference is not None and not probe_loss <= self._highest_healthy_probe(step)

    def check_probe(self, step: int, loss: float, *, is_final: bool = False) -> None:
        """Raise `Diverged` if the model is worse after many bad steps, or at two probes in a row.

        The final model gets no second probe, so it is enough that it is much worse.
        """
        state, config = self._state, self._config
        is_patience_used_up = state.bad_steps >= config.patience
        is_final_and_bad = is_final and (
            2 * state.bad_steps >= config.patience or self.is_worse(step, loss - config.spike)
        )
        if not self.is_worse(step, loss):
            self._accept_probe(step, loss)
            if is_patience_used_up:  # The batches were merely hard, so learn their usual loss.
                state.bad_steps, state.healthy_losses = 0, []
        elif is_patience_used_up or is_final_and_bad or self._is_confirmation_due(step):
            is_onset_known = is_patience_used_up or state.probed_at < state.onset <= (state.suspected_at or step)
            self._report_divergence(step, loss, onset=state.onset if is_onset_known else state.probed_at + 1)
        elif state.suspected_at is None:
            state.suspected_at = step

    def _is_confirmation_due(self, step: int) -> bool:
        return self._state.suspected_at is not None and step >= self._state.suspected_at + self._config.patience

    def _highest_healthy_probe(self, step: int) -> float:
        """A model that converged at a low learning rate gets worse for a while when the schedule raises that again."""
        limit = (self._state.reference or 0.0) + self._config.spike
        return max(limit, self._half_of_uniform_loss) if self._is_warmed_up_again(step) else limit

    def _is_warmed_up_again(self, step: int) -> bool:
        return self._relative_lr(step) >= 2 * self._state.reference_lr

    def _accept_probe(self, step: int, loss: float) -> None:
        state, loss = self._state, loss if math.isfinite(loss) else torch.finfo().max
        state.probes = [*state.probes[1 - _RECENT_PROBES :], loss]
        state.probe_lrs = [*state.probe_lrs[1 - _RECENT_PROBES :], self._relative_lr(step)]
        if state.reference is None or max(state.probes) < state.reference:
            state.reference, state.reference_lr = max(state.probes), min(state.probe_lrs)
        elif self._is_warmed_up_again(step):
            state.reference_lr = 0.0
        state.probed_at, state.suspected_at = step, None

    def _report_divergence(self, step: int, loss: float, onset: int) -> None:
        state = self._state
        symptom = f"raised the loss of a fixed batch from {state.probes[-1]:.3g} to {loss:.3g}"
        if self._config.rollback:
            raise Diverged(step, onset, symptom, state.baseline_step)
        logger.warning(f"The loss has been high since step {onset}: updates {symptom}. divergence.rollback is off.")
        self._state = replace(_State(state.baseline_step), ignored_spike_at=state.ignored_spike_at or onset)
        self._accept_probe(step, loss)

    def _highest_healthy_loss(self) -> float:
        healthy_losses = self._state.healthy_losses
        if len(healthy_losses) < _FEWEST_HEALTHY_LOSSES or not self._config.spike:
            return math.inf
        # Use differences between consecutive steps, so that the falling trend does not count as noise.
        noise = statistics.median(abs(after - before) for before, after in pairwise(healthy_losses))
        return statistics.median(healthy_losses) + max(self._config.spike, _NOISE_MULTIPLE * noise)
