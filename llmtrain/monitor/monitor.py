"""Sends each step's metrics to the sinks. Only rank 0 has any sinks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from llmtrain.monitor.metrics import TASK_PREFIX
from llmtrain.system.console import logger
from llmtrain.system.hardware import peak_memory
from llmtrain.system.transfers import Download, Moment


class Sink(Protocol):
    def write(self, line: dict[str, float]) -> None:
        """Record a line of `metrics.jsonl`."""


@dataclass(frozen=True)
class StepMetrics:
    """What the host knows once it has queued a step. The device's part, with the loss, arrives later."""

    step: int
    from_device: Download
    lr: float
    tokens: int
    loss_scale: float | None
    data_wait_s: float
    save_s: float


def expert_metrics(load: torch.Tensor, layers: Sequence[int]) -> dict[str, torch.Tensor]:
    """Loads as multiples of an even share: the extremes and, if the `layers` are named, that of every expert."""
    shares = load / load.mean(1, keepdim=True)
    rows = zip(layers, shares, strict=False)
    each = {f"expert_load/{layer}/{expert}": share for layer, row in rows for expert, share in enumerate(row)}
    return {"expert_load/min": shares.min(), "expert_load/max": shares.max()} | each


class Monitor:
    def __init__(self, sinks: Sequence[Sink], tokens_done: int, peak_tokens_per_s: float, device: torch.device) -> None:
        """`peak_tokens_per_s` is the throughput at the devices' peak FLOPS, which is an MFU of 1."""
        self._sinks, self._peak, self._device = sinks, peak_tokens_per_s, device
        self._logged_tokens, self._logged_at = tokens_done, Moment(device)
        self._data_wait_s = self._save_s = 0.0

    def record_step(self, metrics: StepMetrics, values: Mapping[str, float], *, is_logged: bool) -> None:
        """Call this for every step, since a line also covers the time of the steps since the previous line."""
        self._data_wait_s += metrics.data_wait_s
        self._save_s += metrics.save_s
        if not (is_logged and self._sinks):
            return
        finished_at = metrics.from_device.arrival
        tokens_per_s = (metrics.tokens - self._logged_tokens) / finished_at.seconds_since(self._logged_at)
        line = {"step": metrics.step, **values, "lr": metrics.lr, "tokens": metrics.tokens}
        line |= {} if metrics.loss_scale is None else {"loss_scale": metrics.loss_scale}
        line |= {"memory_bytes": peak_memory(self._device), "data_wait_s": self._data_wait_s, "save_s": self._save_s}
        self._write(line | {"tokens_per_s": tokens_per_s, "mfu": tokens_per_s / self._peak})
        self._logged_tokens, self._logged_at = metrics.tokens, finished_at
        self._data_wait_s = self._save_s = 0.0

    def record_validation(self, step: int, loss: float, by_source: dict[str, float]) -> None:
        self._write({"step": step, "val_loss": loss} | {f"val_loss/{name}": value for name, value in by_source.items()})
        details = "".join(f", {name} {value:.4f}" for name, value in by_source.items())
        logger.info(f"step {step}: val_loss {loss:.4f}{details}")

    def record_benchmarks(self, step: int, scores: dict[str, float]) -> None:
        if scores:
            self._write({"step": step} | scores)
            details = (f"{key.removeprefix(TASK_PREFIX)} {value:.4g}" for key, value in scores.items())
            logger.info(f"step {step}: {', '.join(details)}")

    def _write(self, line: dict[str, float]) -> None:
        for sink in self._sinks:
            sink.write(line)
