"""Telling when a run has diverged. The verdict follows from the losses alone, so all ranks and all resumes share it."""

import math
import statistics
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from llmtrain.config.schema import DivergenceConfig
from llmtrain.console import warn

_MOST_HEALTHY_LOSSES, _FEWEST_HEALTHY_LOSSES = 50, 15
_NOISE_MULTIPLE = 5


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


class Detector:
    def __init__(self, config: DivergenceConfig, saved: dict[str, Any] | None) -> None:
        self._config, self._state = config, _State(**saved or {})
        self._unread: list[tuple[int, Tensor, Tensor]] = []
        self.checked_through = 0

    def state(self) -> dict[str, Any]:
        return asdict(self._state)

    def note_change(self, steps_done: int, *, of_data: bool) -> None:
        """Other data or another batch size has a loss and a noise of its own."""
        self._state = replace(
            self._state, settled_at=steps_done, strikes=0, healthy=[] if of_data else self._state.healthy
        )

    @property
    def is_calm(self) -> bool:
        return self._state.strikes == 0

    @property
    def unmended_since(self) -> int | None:
        return self._state.unmended_since

    @property
    def is_behind(self) -> bool:
        return len(self._unread) >= self._config.patience

    def note(self, step: int, loss: Tensor, grad_norm: Tensor) -> None:
        """The figures stay on the device until `read`."""
        self._unread.append((step, loss, grad_norm))

    def read(self) -> list[tuple[int, float, float]]:
        """Each noted step with its loss and gradient norm. This waits for the device."""
        unread, self._unread = self._unread, []
        values = torch.stack([figure for _, *figures in unread for figure in figures]).tolist()
        return list(zip((step for step, *_ in unread), values[::2], values[1::2], strict=True))

    def judge(self, step: int, loss: float, grad_norm: float) -> None:
        """Raises `Diverged` once there have been too many bad steps."""
        state, self.checked_through = self._state, step
        is_finite = math.isfinite(loss) and math.isfinite(grad_norm)
        if is_finite and loss <= self._highest_healthy_loss():
            state.strikes = max(state.strikes - 1, 0)
            state.healthy = [*state.healthy[1 - _MOST_HEALTHY_LOSSES :], loss]
            return
        state.onset = state.onset if state.strikes else step
        state.strikes += 1
        if state.strikes < self._config.patience:
            return
        if not is_finite:
            raise Diverged(step, state.onset, "no finite gradient", state.settled_at)
        symptom = f"a loss of {loss:.3g}, where {statistics.median(state.healthy):.3g} was usual"
        if self._config.rollback:
            raise Diverged(step, state.onset, symptom, state.settled_at)
        warn(f"The loss has been high since step {state.onset}: {symptom}. divergence.rollback is off.")
        self._state = _State(state.settled_at, unmended_since=state.unmended_since or state.onset)

    def _highest_healthy_loss(self) -> float:
        healthy = self._state.healthy
        if len(healthy) < _FEWEST_HEALTHY_LOSSES or not self._config.spike:
            return math.inf
        # From step to step, so that the loss's fall does not count as noise.
        noise = statistics.median(abs(after - before) for before, after in pairwise(healthy))
        return statistics.median(healthy) + max(self._config.spike, _NOISE_MULTIPLE * noise)
