"""Sends each step's metrics to the sinks. Only rank 0 has any sinks."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from llmtrain.system.console import logger


class Sink(Protocol):
    def write(self, line: dict[str, float]) -> None:
        """Record a line of `metrics.jsonl`."""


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
        """`peak_tokens_per_s` is the throughput at the devices' peak FLOPS, which is an MFU of 1."""
        self._sinks, self._peak = sinks, peak_tokens_per_s
        self._last_logged = self._latest = tokens_done, time.perf_counter()
        self._tokens_per_s = 0.0

    def mark_tokens_done(self, tokens: int) -> None:
        """Note that `tokens` are done in total. The steps recorded next all report the throughput up to this moment."""
        now = time.perf_counter()
        logged_tokens, logged_at = self._last_logged
        self._latest = tokens, now
        self._tokens_per_s = (tokens - logged_tokens) / (now - logged_at)

    def record_step(self, step: int, metrics: StepMetrics) -> None:
        self._last_logged = self._latest
        values = {key: value for key, value in vars(metrics).items() if value is not None}
        speed = {"tokens_per_s": self._tokens_per_s, "mfu": self._tokens_per_s / self._peak}
        self._write({"step": step} | values | speed)

    def record_validation(self, step: int, loss: float, by_source: dict[str, float]) -> None:
        self._write({"step": step, "val_loss": loss} | {f"val_loss/{name}": value for name, value in by_source.items()})
        details = "".join(f", {name} {value:.4f}" for name, value in by_source.items())
        logger.info(f"step {step}: val_loss {loss:.4f}{details}")

    def _write(self, line: dict[str, float]) -> None:
        for sink in self._sinks:
            sink.write(line)
