"""The dynamic loss scale for fp16. All engines use this one, so that a checkpoint can move between them."""

import math
from dataclasses import dataclass

from torch import Tensor

_GROWTH_INTERVAL = 2000
_HIGHEST = 2.0**24


@dataclass
class LossScale:
    enabled: bool
    value: float = 1.0
    good_steps: int = 0
    _before_retries: float = 0.0

    @staticmethod
    def for_precision(precision: str, saved: dict[str, float] | None) -> "LossScale":
        if precision != "fp16":
            return LossScale(enabled=False)
        return LossScale(True, saved["value"], int(saved["good_steps"])) if saved else LossScale(True, 2.0**16)

    def state(self) -> dict[str, float] | None:
        return {"value": self.value, "good_steps": self.good_steps} if self.enabled else None

    def should_retry(self, loss: Tensor, grad_norm: Tensor) -> bool:
        """Adjust the scale after an attempt at a step, and return whether to repeat the step.

        Other trainers skip the batch. But overflows depend on the parallel layout, so that would change the loss curve.
        """
        if not self.enabled:
            return False
        if math.isfinite(grad_norm.item()):
            self._before_retries, self.good_steps = 0.0, self.good_steps + 1
            if self.good_steps >= _GROWTH_INTERVAL:
                self.value, self.good_steps = min(2 * self.value, _HIGHEST), 0
            return False
        if self.value > 1 and math.isfinite(loss.item()):
            self._before_retries = self._before_retries or self.value
            self.value, self.good_steps = self.value / 2, 0
            return True
        # No scale makes this batch's gradient finite, so restore the scale for the next batches.
        self.value, self._before_retries = self._before_retries or self.value, 0.0
        return False
