"""This process among the others, and the few collectives that any module may use. Alone, each is a no-op."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from itertools import zip_longest
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from llmtrain.errors import Failure, InputError, failure_with, first_line
from llmtrain.placement import Placement, rendezvous

Item = TypeVar("Item")

_DEVICE_TIMEOUT = timedelta(minutes=30)
# Ranks wait on the host for work of unbounded length, such as tokenising. A dead peer is noticed by other means.
_HOST_TIMEOUT = timedelta(days=30)


@dataclass(frozen=True)
class Ranks:
    place: Placement
    device: torch.device
    _host_group: Any = None
    """gloo, for decisions: they then never wait for the GPU's queue."""
    _second_host_group: Any = None

    @property
    def rank(self) -> int:
        return self.place.rank

    @property
    def world_size(self) -> int:
        return self.place.world_size

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def for_another_thread(self) -> "Ranks":
        """Its decisions on the host may run beside the main thread's."""
        return replace(self, _host_group=self._second_host_group)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add up a tensor on the device, in place, without waiting for it."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has set it."""
        if self.world_size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(votes, group=self._host_group)
        return votes.bool().tolist()

    def barrier(self) -> None:
        self.any(False)

    def gather(self, item: Item) -> list[Item]:
        """Every rank's small object, in rank order."""
        items = [item] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(items, item, group=self._host_group)
        return items

    def from_first(self, action: Callable[[], Item]) -> Item:
        """Run `action` on the first rank alone. All get its result, or its failure."""
        with self.together():
            result: list[Any] = [action() if self.is_first else None]
        if self.world_size > 1:
            dist.broadcast_object_list(result, 0, group=self._host_group)
        return result[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """A `Failure` of the block on any rank is raised on all. The block must hold no collective of its own."""
        mine = None
        try:
            yield
        except Failure as failure:
            if self.world_size == 1:
                raise
            mine = failure.status, str(failure)
        outcomes = self.gather(mine)
        for rank, outcome in enumerate(outcomes):
            if outcome is not None:
                where = "" if rank == 0 else f"On rank {rank}: "
                agreed = failure_with(outcome[0], where + outcome[1])
                agreed.is_agreed = True
                raise agreed

    def share(
        self,
        owned: Sequence[Sequence[Item]],
        make: Callable[[Item], torch.Tensor],
        shape: Callable[[Item], Sequence[int]],
    ) -> Iterator[tuple[Item, torch.Tensor]]:
        """Give every rank each item's fp32 tensor. Rank `r` makes those of `owned[r]`; all make one at a time."""
        for turn in zip_longest(*owned):
            mine = None if turn[self.rank] is None else make(turn[self.rank])
            for owner, item in enumerate(turn):
                if item is None:
                    continue
                if owner == self.rank and mine is not None:
                    tensor, mine = mine.to(self.device, torch.float32).contiguous(), None
                else:
                    tensor = torch.empty(shape(item), dtype=torch.float32, device=self.device)
                if self.world_size > 1:
                    dist.broadcast(tensor, owner)
                yield item, tensor

    def deal(self, sizes: dict[Item, int]) -> list[list[Item]]:
        """Items by rank, largest first, so that each rank gets about the same total and each turn similar sizes."""
        owned: list[list[Item]] = [[] for _ in range(self.world_size)]
        totals = [0] * self.world_size
        for item in sorted(sizes, key=lambda item: -sizes[item]):
            rank = totals.index(min(totals))
            owned[rank].append(item)
            totals[rank] += sizes[item]
        return owned


@cache
def join_ranks() -> Ranks:
    """Pick this rank's device and meet the other ranks, once a process."""
    place = Placement.from_environment()
    device = _device_of(place)
    if device.type == "cpu":
        # torch's flight recorder keeps a note of each collective. Left among the activations, they fragment the heap.
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")
    if place.world_size == 1:
        return Ranks(place, device)
    if not dist.is_initialized():
        host, port = rendezvous()
        # DeepSpeed reads these itself, and srun sets none of them.
        os.environ.update(place.environment(host, port))
        try:
            dist.init_process_group(
                _backend(device), rank=place.rank, world_size=place.world_size, timeout=_DEVICE_TIMEOUT
            )
        except RuntimeError as error:
            raise Failure(
                f"The ranks could not meet at {host}:{port}: {first_line(error)}. "
                "If the port is taken, choose another with MASTER_PORT or the launcher's --master_port."
            ) from None
        atexit.register(_leave)
    return Ranks(place, device, *(dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT) for _ in range(2)))


def ensure_process_group(ranks: Ranks) -> None:
    """For libraries that want a process group even in a single process. This one needs no port."""
    if not dist.is_initialized():
        try:
            dist.init_process_group(_backend(ranks.device), store=dist.HashStore(), rank=0, world_size=1)
        except RuntimeError as error:
            raise Failure(
                f"DeepSpeed needs a network interface even on one device: {first_line(error)}. "
                "Bring the loopback interface up, name one in GLOO_SOCKET_IFNAME, or set zero=none."
            ) from None
        atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def _device_of(place: Placement) -> torch.device:
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not visible:
        return torch.device("cpu")
    # srun can show each task only its own GPU.
    if place.local_size > visible and not (visible == 1 and "SLURM_LOCALID" in os.environ):
        raise InputError(
            f"{place.local_size} ranks were started on a node with {visible} visible GPUs. Start one rank a GPU "
            "(run.devices, or the launcher's count), or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    device = torch.device("cuda", place.local_rank % visible)
    torch.cuda.set_device(device)
    return device
