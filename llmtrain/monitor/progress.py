"""A progress bar on a terminal; elsewhere, plain lines."""

import math
import sys
import time
from datetime import timedelta

from tqdm import tqdm

from llmtrain.system.log import logger

_SECONDS_BETWEEN_LINES = 5.0
_BAR = "step {n_fmt}/{total_fmt} {bar}| {desc}"


class Progress:
    def __init__(self, steps_done: int, steps: int) -> None:
        self._steps = steps
        self._bar = tqdm(
            total=steps, initial=steps_done, bar_format=_BAR, file=sys.stdout, disable=None, dynamic_ncols=True
        )
        self._since: tuple[int, float] | None = None
        self._last_line = -math.inf

    def write(self, line: dict[str, float]) -> None:
        if "loss" not in line:
            return
        now, step = time.monotonic(), int(line["step"])
        status = f"loss {line['loss']:.4f}, {line['tokens_per_s']:,.0f} tokens/s"
        if self._since is None:  # The first step, which may have compiled, says little about the others.
            self._since = step, now
        else:
            seconds_left = (now - self._since[1]) / (step - self._since[0]) * (self._steps - step)
            status += f", {timedelta(seconds=round(min(seconds_left, 1e13)))} left"
        if not self._bar.disable:
            self._bar.set_description_str(status, refresh=False)
            self._bar.update(step - self._bar.n)
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES or step == self._steps:
            self._last_line = now
            logger.info(f"step {step}/{self._steps}: {status}")

    def close(self) -> None:
        self._bar.close()
