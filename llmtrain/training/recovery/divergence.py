"""Telling when a run has diverged. The verdict follows from losses alone, so all ranks and all resumes share it.

A high training loss can also mean hard batches, so it only raises a suspicion. The loss on a fixed probe batch decides.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from llmtrain.config.schema import DivergenceConfig
from llmtrain.system.log import logger

PROBE_SAMPLES = 16
_MOST_HEALTHY_LOSSES, _FEWEST_HEALTHY_LOSSES = 50, 15
_NOISE_MULTIPLE = 5
_RECENT_PROBES = 3


@dataclass
class Diverged(Exception):
    step: int
    onset: int
    """The first of the bad steps."""
    symptom: str
    settled_at: int


@dataclass
class _State:
    settled_at: int = 0
    """The step after which the present settings and data apply. A rollback never goes behind it."""
    healthy: list[float] = field(default_factory=list)
    strikes: int = 0
    """A bad step adds one, and a good one takes one away."""
    onset: int = 0
    unmended_since: int | None = None
    """The onset of the first spike that the run did not roll back from."""
    probes: list[float] = field(default_factory=list)
    """The losses of the last good probes."""
    rates: list[float] = field(default_factory=list)
    """The learning rate at each of them, as a share of the peak."""
    reference: float | None = None
    """The lowest that the highest of `probes` has been, so that one lucky probe does not set the bar."""
    reference_rate: float = 0.0
    """The lowest of `rates` at that time, or 0 once the schedule has gone well above it."""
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
        self._config, self._state, self._relative_lr = config, _State(**saved or {}), relative_lr
        self._half_of_guessing = math.log(vocab_size) / 2
        # A forward pass costs a third of a step, so in a long run the probes cost at most 1%.
        self._longest_gap = max(100, 34 * PROBE_SAMPLES // batch_size)
        self._unread: list[tuple[int, Tensor, Tensor]] = []
        self.checked_through = 0

    def state(self) -> dict[str, Any]:
        return asdict(self._state)

    def note_change(self, steps_done: int) -> None:
        """Other data or other settings, such as more dropout, have losses of their own."""
        self._state = _State(steps_done, unmended_since=self._state.unmended_since)

    @property
    def is_calm(self) -> bool:
        return self._state.strikes == 0 and self._state.suspected_at is None

    @property
    def unmended_since(self) -> int | None:
        return self._state.unmended_since

    @property
    def uses_probes(self) -> bool:
        return self._config.spike > 0

    def must_read(self, step: int) -> bool:
        """A probe has to see the model at the step that calls for it, however rarely the run logs."""
        return self._state.strikes + len(self._unread) >= self._config.patience or self.wants_probe(step)

    def wants_probe(self, step: int) -> bool:
        state, patience = self._state, self._config.patience
        if state.suspected_at is None:
            due = state.probed_at + min(max((state.probed_at - state.settled_at) // 8, 10), self._longest_gap)
        else:
            due = state.suspected_at + patience
        return self.uses_probes and (state.reference is None or state.strikes >= patience or step >= due)

    def note(self, step: int, loss: Tensor, grad_norm: Tensor) -> None:
        """The figures stay on the device until `read`."""
        self._unread.append((step, loss, grad_norm))

    def read(self) -> list[tuple[int, float, float]]:
        """Each noted step with its loss and gradient norm. This waits for the device."""
        unread, self._unread = self._unread, []
        values = torch.stack([figure for _, *figures in unread for figure in figures]).tolist()
        return list(zip((step for step, *_ in unread), values[::2], values[1::2], strict=True))

    def judge(self, step: int, loss: float, grad_norm: float) -> None:
        """Raises `Diverged` once too many gradients have not been finite."""
        state, self.checked_through = self._state, step
        is_finite = math.isfinite(loss) and math.isfinite(grad_norm)
        if is_finite and loss <= self._highest_healthy_loss():
            state.strikes = max(state.strikes - 1, 0)
            state.healthy = [*state.healthy[1 - _MOST_HEALTHY_LOSSES :], loss]
            return
        state.onset = state.onset if state.strikes else step
        state.strikes += 1
        if state.strikes >= self._config.patience and not is_finite:
            raise Diverged(step, state.onset, "no finite gradient", state.settled_at)

    def is_worse(self, step: int, probe_loss: float) -> bool:
        return self._state.reference is not None and not probe_loss <= self._highest_healthy_probe(step)

    def judge_probe(self, step: int, loss: float, *, is_final: bool = False) -> None:
        """Raises `Diverged` if the model is worse after a run of bad steps, or at two probes in a row.

        The final model gets no second probe, so it is enough that it is much worse.
        """
        state, config = self._state, self._config
        has_bad_steps = state.strikes >= config.patience
        is_ruined = is_final and (2 * state.strikes >= config.patience or self.is_worse(step, loss - config.spike))
        if not self.is_worse(step, loss):
            self._accept_probe(step, loss)
            if has_bad_steps:  # The batches were hard, so learn their usual loss anew.
                state.strikes, state.healthy = 0, []
        elif has_bad_steps or is_ruined or self._is_second_look(step):
            is_known = has_bad_steps or state.probed_at < state.onset <= (state.suspected_at or step)
            self._confirm(step, loss, onset=state.onset if is_known else state.probed_at + 1)
        elif state.suspected_at is None:
            state.suspected_at = step

    def _is_second_look(self, step: int) -> bool:
        return self._state.suspected_at is not None and step >= self._state.suspected_at + self._config.patience

    def _highest_healthy_probe(self, step: int) -> float:
        """A model that settled at a low learning rate gets worse for a while when the schedule raises that again."""
        bar = (self._state.reference or 0.0) + self._config.spike
        return max(bar, self._half_of_guessing) if self._is_warmed_up_again(step) else bar

    def _is_warmed_up_again(self, step: int) -> bool:
        return self._relative_lr(step) >= 2 * self._state.reference_rate

    def _accept_probe(self, step: int, loss: float) -> None:
        state, loss = self._state, loss if math.isfinite(loss) else torch.finfo().max
        state.probes = [*state.probes[1 - _RECENT_PROBES :], loss]
        state.rates = [*state.rates[1 - _RECENT_PROBES :], self._relative_lr(step)]
        if state.reference is None or max(state.probes) < state.reference:
            state.reference, state.reference_rate = max(state.probes), min(state.rates)
        elif self._is_warmed_up_again(step):
            state.reference_rate = 0.0
        state.probed_at, state.suspected_at = step, None

    def _confirm(self, step: int, loss: float, onset: int) -> None:
        state = self._state
        symptom = f"raised the loss of a fixed batch from {state.probes[-1]:.3g} to {loss:.3g}"
        if self._config.rollback:
            raise Diverged(step, onset, symptom, state.settled_at)
        logger.warning(
            f"The loss has been high since step {onset}: the updates have {symptom}. divergence.rollback is off."
        )
        self._state = replace(_State(state.settled_at), unmended_since=state.unmended_since or onset)
        self._accept_probe(step, loss)

    def _highest_healthy_loss(self) -> float:
        healthy = self._state.healthy
        if len(healthy) < _FEWEST_HEALTHY_LOSSES or not self._config.spike:
            return math.inf
        # From step to step, so that the loss's fall does not count as noise.
        noise = statistics.median(abs(after - before) for before, after in pairwise(healthy))
        return statistics.median(healthy) + max(self._config.spike, _NOISE_MULTIPLE * noise)
