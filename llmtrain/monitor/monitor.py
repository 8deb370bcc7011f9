"""Takes each step's figures and passes them on. Only the first rank has anywhere to pass them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from llmtrain.system.log import logger


class Sink(Protocol):
    def write(self, line: dict[str, float]) -> None:
        """Takes a line of `metrics.jsonl`."""


@dataclass(frozen=True)
class StepMetrics:
    loss: float
    lr: float
    grad_norm: float
    tokens: int
    loss_scale: float | None
    memory_bytes: int
    data_wait_s: float
    save_s: float


class Monitor:
    def __init__(self, sinks: Sequence[Sink], tokens_done: int, peak_tokens_per_s: float) -> None:
        """`peak_tokens_per_s` is what the devices would do if they only multiplied matrices, at their best rate."""
        self._sinks, self._peak = sinks, peak_tokens_per_s
        self._logged = self._reached = tokens_done, time.perf_counter()
        self._speed = 0.0

    def note_tokens(self, tokens: int) -> None:
        """The devices have just done that many. The steps that are recorded next share the speed up to here."""
        self._reached = tokens, time.perf_counter()
        self._speed = (tokens - self._logged[0]) / (self._reached[1] - self._logged[1])

    def record_step(self, step: int, metrics: StepMetrics) -> None:
        self._logged = self._reached
        figures = {key: value for key, value in vars(metrics).items() if value is not None}
        self._write({"step": step, **figures, "tokens_per_s": self._speed, "mfu": self._speed / self._peak})

    def record_validation(self, step: int, loss: float, by_source: dict[str, float]) -> None:
        self._write({"step": step, "val_loss": loss} | {f"val_loss/{name}": part for name, part in by_source.items()})
        logger.info(
            f"step {step}: val_loss {loss:.4f}" + "".join(f", {name} {part:.4f}" for name, part in by_source.items())
        )

    def _write(self, line: dict[str, float]) -> None:
        for sink in self._sinks:
            sink.write(line)
