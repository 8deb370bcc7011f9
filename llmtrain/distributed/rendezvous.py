"""Meeting the other ranks, before any of them touches a device, so that whatever goes wrong next is heard by all."""

import ipaddress
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from llmtrain.distributed.environment import share_variables
from llmtrain.distributed.heartbeat import Member
from llmtrain.distributed.tree import LOOPBACK, Tree
from llmtrain.errors import Failure, first_line
from llmtrain.system.process import raise_file_limit, require_open_files
from llmtrain.system.rank_info import NODE_VARIABLE, RankInfo, rendezvous, started_as_rank, unnumbered_node

_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class Rendezvous:
    place: RankInfo
    store: dist.Store
    tree: Tree
    is_srun_task: bool


@cache
def meet() -> Rendezvous:
    """Once a process, and only among several ranks."""
    place, (host, port) = RankInfo.from_environment(), rendezvous()
    if dist.is_initialized() and not os.environ.get("MASTER_ADDR") and host == LOOPBACK:
        host = socket.gethostname()  # The caller's own group met by other means.
    is_local = place.local_size == place.world_size or _is_loopback(host)
    is_srun_task = not started_as_rank()
    raise_file_limit()
    if _torchrun_has_the_store():
        raise_file_limit(os.getppid())
    require_open_files(place.world_size, place.world_size)  # torch's store keeps a socket to every rank.
    try:
        if dist.is_initialized():
            store = dist.distributed_c10d._get_default_store()
        else:
            store = _open_store(host, port, place, is_local)
        store = dist.PrefixStore(f"llmtrain-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        if not dist.is_initialized():
            place = _numbered(place, store)
            os.environ.pop(NODE_VARIABLE, None)
            os.environ.update(place.environment(host, port))  # DeepSpeed reads these, and srun sets none of them.
        me = Member(place.rank, socket.gethostname(), place.local_rank)
        address = LOOPBACK if is_local else _own_address(host, port)
        tree = Tree.join(me, place.world_size, store, address, _TIMEOUT.total_seconds())
    except (RuntimeError, OSError) as error:
        raise Failure(
            f"The ranks could not meet at {host}:{port}: {first_line(error)}. "
            "If the port is taken, choose another with MASTER_PORT or the launcher's --master_port."
        ) from None
    share_variables(tree)
    return Rendezvous(place, store, tree, is_srun_task)


def _torchrun_has_the_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _open_store(host: str, port: int, place: RankInfo, is_local: bool) -> dist.Store:
    if _torchrun_has_the_store():
        return dist.TCPStore(host, port, timeout=_TIMEOUT)
    is_first = place.rank == 0
    # Left to itself, the store listens on every interface.
    listener = socket.create_server((LOOPBACK, port)).detach() if is_local and is_first else None
    return dist.TCPStore(
        LOOPBACK if is_local else host, port, is_master=is_first, timeout=_TIMEOUT, master_listen_fd=listener
    )


def _numbered(place: RankInfo, store: dist.Store) -> RankInfo:
    """Nodes that start their own ranks may start different numbers, so a rank's number depends on the nodes before."""
    if (unnumbered := unnumbered_node()) is None:
        return place
    node, nodes = unnumbered
    if place.local_rank == 0:
        store.set(f"ranks-on/{node}", str(place.local_size))
    counts = [int(count) for count in store.multi_get([f"ranks-on/{other}" for other in range(nodes)])]
    return RankInfo(sum(counts[:node]) + place.local_rank, sum(counts), place.local_rank, place.local_size)


def _own_address(first_host: str, port: int) -> str:
    """That of the interface which leads to the first node. Connecting a datagram socket sends nothing."""
    for family, kind, _, _, target in socket.getaddrinfo(first_host, port, type=socket.SOCK_DGRAM):
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)
            address = probe.getsockname()[0]
            # On the first node its own name may stand for loopback, but not on the others.
            return first_host if _is_loopback(address) else address
    raise OSError(f"node {socket.gethostname()} has no route there")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
