"""Shows a progress bar on a terminal, and plain lines elsewhere."""

import math
import sys
import time
from datetime import timedelta

from tqdm import tqdm

from llmtrain.system.console import logger

_SECONDS_BETWEEN_LINES = 5.0
_BAR = "step {n_fmt}/{total_fmt} {bar}| {desc}"


class Progress:
    def __init__(self, steps_done: int, steps: int, total_tokens: int) -> None:
        self._steps, self._total_tokens = steps, total_tokens
        self._bar = tqdm(
            total=steps, initial=steps_done, bar_format=_BAR, file=sys.stdout, disable=None, dynamic_ncols=True
        )
        self._first_logged: tuple[float, float] | None = None
        self._last_printed_at = -math.inf

    def write(self, line: dict[str, float]) -> None:
        if "loss" not in line:
            return
        now, step, tokens = time.monotonic(), int(line["step"]), line["tokens"]
        status = f"loss {line['loss']:.4f}, {line['tokens_per_s']:,.0f} tokens/s"
        if self._first_logged is None:  # The estimate leaves out the first step, which may include compilation.
            self._first_logged = tokens, now
        else:
            seconds_left = (
                (now - self._first_logged[1]) / (tokens - self._first_logged[0]) * (self._total_tokens - tokens)
            )
            status += f", {timedelta(seconds=round(min(seconds_left, 1e13)))} left"
        if not self._bar.disable:
            self._bar.set_description_str(status, refresh=False)
            self._bar.update(step - self._bar.n)
        elif now - self._last_printed_at >= _SECONDS_BETWEEN_LINES or step == self._steps:
            self._last_printed_at = now
            logger.info(f"step {step}/{self._steps}: {status}")

    def close(self) -> None:
        self._bar.close()
