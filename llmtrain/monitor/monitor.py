"""Takes each step's figures and passes them on. Only the first rank has anywhere to pass them."""

import time
from dataclasses import dataclass
from pathlib import Path

from llmtrain.console import say
from llmtrain.monitor.metrics import MetricsFile
from llmtrain.monitor.progress import Progress


@dataclass(frozen=True)
class StepMetrics:
    loss: float
    lr: float
    grad_norm: float
    tokens: int
    loss_scale: float | None


class Monitor:
    def __init__(self, run_dir: Path, steps_done: int, steps: int, tokens_done: int, *, active: bool) -> None:
        self._metrics = MetricsFile(run_dir, steps_done) if active else None
        self._progress = Progress(steps_done, steps) if active else None
        self._tokens, self._time = tokens_done, time.perf_counter()

    def record_step(self, step: int, metrics: StepMetrics) -> None:
        if self._metrics is None or self._progress is None:
            return
        now = time.perf_counter()
        speed = (metrics.tokens - self._tokens) / (now - self._time)
        self._tokens, self._time = metrics.tokens, now
        figures = {key: value for key, value in vars(metrics).items() if value is not None}
        self._metrics.write({"step": step, **figures, "tokens_per_s": speed})
        self._progress.show(step, metrics.loss, speed)

    def record_validation(self, step: int, loss: float) -> None:
        if self._metrics is not None:
            self._metrics.write({"step": step, "val_loss": loss})
            say(f"step {step}: val_loss {loss:.4f}")

    def sync(self) -> None:
        if self._metrics is not None:
            self._metrics.sync()

    def close(self) -> None:
        for sink in (self._progress, self._metrics):
            if sink is not None:
                sink.close()
