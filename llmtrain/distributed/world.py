"""All the ranks of a job, and the collectives over them. In a single process, each collective is a no-op."""

import atexit
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from llmtrain.distributed.devices import mixed_devices_error, start_device
from llmtrain.distributed.groups import start_group, wait_for_threads
from llmtrain.distributed.rendezvous import connect_ranks
from llmtrain.distributed.tree import Channel
from llmtrain.errors import Failure, failure_from_status, first_line
from llmtrain.system import cpu
from llmtrain.system.process import require_open_files
from llmtrain.system.rank_info import RankInfo

_PEERS_PER_ROUND = 32

Item = TypeVar("Item")

_DEVICE_TIMEOUT = timedelta(minutes=30)
# gloo connects every pair of ranks, in our group and in DeepSpeed's copy of it; torch's store adds one per rank.
_SOCKETS_PER_CPU_RANK = 3


@dataclass(frozen=True)
class World:
    info: RankInfo
    device: torch.device
    _channel: Channel | None = None
    """Carries the collectives on Python objects. They run on the host, and so never wait for the GPU."""
    _background_channel: Channel | None = None

    @property
    def rank(self) -> int:
        return self.info.rank

    @property
    def size(self) -> int:
        return self.info.world_size

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def for_background_thread(self) -> "World":
        """A copy whose collectives on Python objects may run at the same time as the main thread's."""
        return replace(self, _channel=self._background_channel)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over all ranks, in place and without a device sync."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has set it."""
        return self._channel.any(*flags) if self._channel else list(flags)

    def all_gather(self, item: Item) -> list[Item]:
        """Collect a small Python object from every rank, in rank order."""
        return self._channel.gather(item) if self._channel else [item]

    def run_on_rank0(self, action: Callable[[], Item]) -> Item:
        """Run `action` on rank 0 only. Every rank gets its result, or raises its `Failure`."""
        with self.fail_together():
            result: Any = action() if self.is_rank0 else None
        return self._channel.broadcast(result) if self._channel else result

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """If the block raises a `Failure` on any rank, raise it on all. The block must not contain a collective."""
        mine = None
        try:
            yield
        except Failure as failure:
            if not self._channel:
                raise
            mine = failure.status, str(failure)
        if self._channel and (first := self._channel.first(mine)):
            rank, (status, message) = first
            raise _raised_on_all_ranks(failure_from_status(status, f"On rank {rank}: {message}" if rank else message))

    def exchange(self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]) -> None:
        """Send tensors to other ranks and receive into others. Each pair of ranks must list them in the same order."""
        buffers = [(rank, target.contiguous()) for rank, target in receives]
        # NCCL may hang on a batch with hundreds of peers. With XOR, both ranks of a pair get the same round.
        rounds: dict[int, list[dist.P2POp]] = defaultdict(list)
        for operation, tensors in ((dist.isend, sends), (dist.irecv, buffers)):
            for peer, tensor in tensors:
                rounds[(self.rank ^ peer) // _PEERS_PER_ROUND].append(dist.P2POp(operation, tensor, peer))
        for number in sorted(rounds):
            for work in dist.batch_isend_irecv(rounds[number]):
                work.wait()
        for (_, target), (_, buffer) in zip(receives, buffers, strict=True):
            if buffer is not target:
                target.copy_(buffer)

    def assign(self, sizes: dict[Item, int]) -> list[list[Item]]:
        """Assign items to ranks, the largest first, so that each rank gets about the same total size."""
        owned: list[list[Item]] = [[] for _ in range(self.size)]
        totals = [0] * self.size
        for item in sorted(sizes, key=lambda item: -sizes[item]):
            rank = totals.index(min(totals))
            owned[rank].append(item)
            totals[rank] += sizes[item]
        return owned


@cache
def init_world() -> World:
    """Connect to the other ranks and initialise this rank's device. Later calls return the same `World`."""
    atexit.register(wait_for_threads)
    if (info := RankInfo.from_environment()).world_size == 1:
        return World(info, _start_device(info, is_srun_task=False))
    rendezvous = connect_ranks()
    info, tree = rendezvous.place, rendezvous.tree
    world = World(info, torch.device("cpu"), tree.main, tree.background)
    with world.fail_together():
        device = _start_device(info, is_srun_task=rendezvous.is_srun_task)
    on_cpu, on_gpu = (tree.main.first(tree.me.node if device.type == kind else None) for kind in ("cpu", "cuda"))
    if on_cpu and on_gpu:
        raise _raised_on_all_ranks(mixed_devices_error(on_cpu[1], on_gpu[1]))
    if on_cpu:
        with world.fail_together():
            require_open_files(_SOCKETS_PER_CPU_RANK * info.world_size, info.world_size)
    if not dist.is_initialized():
        try:
            start_group(device, rendezvous.store, info.rank, info.world_size, _DEVICE_TIMEOUT)
        except RuntimeError as error:
            raise Failure(
                f"Node {socket.gethostname()} could not connect to the other ranks: {first_line(error)}. "
                "Name its network interface in NCCL_SOCKET_IFNAME, or on CPUs in GLOO_SOCKET_IFNAME."
            ) from None
    return replace(world, device=device)


def ensure_process_group(world: World) -> None:
    """Create a process group in a single process too, for engines that need one. It opens no port."""
    if not dist.is_initialized():
        try:
            start_group(world.device, dist.HashStore(), 0, 1, _DEVICE_TIMEOUT)
        except RuntimeError as error:
            raise Failure(
                f"This engine needs a network interface even on one device: {first_line(error)}. "
                "Bring the loopback interface up, or name one in GLOO_SOCKET_IFNAME."
            ) from None


def _start_device(info: RankInfo, *, is_srun_task: bool) -> torch.device:
    device = start_device(info, is_srun_task=is_srun_task)
    if device.type == "cpu":
        cpu.disable_flight_recorder()
    return device


def _raised_on_all_ranks(failure: Failure) -> Failure:
    failure.is_on_all_ranks = True
    return failure
