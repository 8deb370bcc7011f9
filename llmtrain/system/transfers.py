"""Copies between the host and a device that never make the host wait for the step in progress."""

import time
from collections.abc import Mapping

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to the device. The result remembers its source, which `on_host` returns."""
    source = tensor.contiguous()
    source = source.pin_memory() if device.type == "cuda" else source  # A copy from pageable memory may block.
    uploaded = source.to(device, non_blocking=True, copy=True)
    uploaded.host_source = source  # type: ignore[attr-defined]
    return uploaded


def on_host(tensor: Tensor) -> Tensor:
    """The values of an uploaded tensor, or of a view of one, without a copy. Any other tensor waits for the device.

    The source travels inside the tensor because FSDP and pipelines move every tensor argument to the device.
    """
    source = getattr(tensor if tensor._base is None else tensor._base, "host_source", None)
    if source is None:
        return tensor.cpu()
    return source.as_strided(tensor.shape, tensor.stride(), source.storage_offset() + tensor.storage_offset())


class Moment:
    """The time at which the device finishes the work that has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._host_time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        """Wait for that work, but not for any that was queued later."""
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        if self._event is None or earlier._event is None:
            return self._host_time - earlier._host_time
        self.wait()
        return earlier._event.elapsed_time(self._event) / 1e3


class Download:
    """Named scalars on their way from the device to the host."""

    def __init__(self, scalars: Mapping[str, Tensor]) -> None:
        values = torch.stack([scalar.detach() for scalar in scalars.values()])
        self._names = list(scalars)
        self._values = torch.empty(len(values), dtype=values.dtype, pin_memory=values.is_cuda)
        self._values.copy_(values, non_blocking=True)
        self.arrival = Moment(values.device)

    def result(self) -> dict[str, float]:
        self.arrival.wait()
        return dict(zip(self._names, self._values.tolist(), strict=True))
