"""Connects the ranks before any of them touches a device, so that all of them hear of any later failure."""

import importlib
import ipaddress
import os
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import psutil
import torch.distributed as dist

from llmtrain.distributed.heartbeat import Member
from llmtrain.distributed.tree import LOOPBACK, Tree
from llmtrain.errors import Failure, first_line
from llmtrain.system.process import raise_file_limit, require_open_files
from llmtrain.system.rank_info import NODE_VARIABLE, RankInfo, rendezvous, self_launching_node, started_as_rank

_TIMEOUT = timedelta(minutes=10)
_HUB_PREFIXES = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_")
_CACHES = ("XDG_CACHE_HOME", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_FOR_EVERY_RANK = _HUB_PREFIXES + _CACHES
_FOR_RANK0 = ("WANDB_",)


@dataclass(frozen=True)
class Rendezvous:
    place: RankInfo
    store: dist.Store
    tree: Tree
    is_srun_task: bool


@cache
def connect_ranks() -> Rendezvous:
    """Connect to the other ranks, once per process. Call this only in a job with several ranks."""
    info, (host, port) = RankInfo.from_environment(), rendezvous()
    if dist.is_initialized() and not os.environ.get("MASTER_ADDR") and host == LOOPBACK:
        host = socket.gethostname()  # The caller initialised its own process group without MASTER_ADDR.
    is_local = info.local_size == info.world_size or _is_loopback(host)
    is_srun_task = not started_as_rank()
    raise_file_limit()
    torchrun_has_the_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if torchrun_has_the_store:
        raise_file_limit(os.getppid())
    require_open_files(info.world_size, info.world_size)  # torch's store keeps a socket to every rank.
    try:
        if dist.is_initialized():
            store = dist.distributed_c10d._get_default_store()
        elif torchrun_has_the_store:
            store = dist.TCPStore(host, port, timeout=_TIMEOUT)
        else:
            is_rank0, server = info.rank == 0, LOOPBACK if is_local else host
            # By default the store listens on every interface.
            listener = socket.create_server((LOOPBACK, port)).detach() if is_local and is_rank0 else None
            store = dist.TCPStore(server, port, is_master=is_rank0, timeout=_TIMEOUT, master_listen_fd=listener)
        store = dist.PrefixStore(f"llmtrain-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        if not dist.is_initialized():
            info = _with_global_rank(info, store)
            os.environ.pop(NODE_VARIABLE, None)
            os.environ.update(info.environment(host, port))  # DeepSpeed reads these, and srun sets none of them.
        me = Member(info.rank, socket.gethostname(), info.local_rank)
        address = LOOPBACK if is_local else _own_address(host, port)
        tree = Tree.join(me, info.world_size, store, address, _TIMEOUT.total_seconds())
    except (RuntimeError, OSError) as error:
        raise Failure(
            f"The rendezvous at {host}:{port} failed: {first_line(error)}. "
            "If the port is taken, choose another with MASTER_PORT or the launcher's --master_port."
        ) from None
    _share_variables(tree)
    return Rendezvous(info, store, tree, is_srun_task)


def _with_global_rank(info: RankInfo, store: dist.Store) -> RankInfo:
    """Work out the global rank when nodes start their own ranks, since each node may start a different number."""
    if (position := self_launching_node()) is None:
        return info
    node, nodes = position
    if info.local_rank == 0:
        store.set(f"ranks-on/{node}", str(info.local_size))
    counts = [int(count) for count in store.multi_get([f"ranks-on/{other}" for other in range(nodes)])]
    return RankInfo(sum(counts[:node]) + info.local_rank, sum(counts), info.local_rank, info.local_size)


def _own_address(master_host: str, port: int) -> str:
    """Return the address of the interface that leads to the master node. Connecting a UDP socket sends nothing."""
    for family, kind, _, _, target in socket.getaddrinfo(master_host, port, type=socket.SOCK_DGRAM):
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)
            address = probe.getsockname()[0]
            # The master's name may resolve to loopback on the master itself, but not on the other nodes.
            return master_host if _is_loopback(address) else address
    raise OSError(f"node {socket.gethostname()} has no route there")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _share_variables(tree: Tree) -> None:
    """Set the access tokens and cache locations that this node lacks, from the launcher's or else from rank 0's."""
    # DeepSpeed exports only a few variables over ssh, on a command line that it logs.
    if not tree.main.any("CROSS_RANK" in os.environ)[0]:  # Only DeepSpeed sets it.
        return
    local = _launcher_environment() if tree.me.local_rank == 0 else {}
    found = tree.main.all_reduce(_select(local, _FOR_EVERY_RANK + _FOR_RANK0), lambda a, b: b | a)
    shared = tree.main.broadcast(_select(os.environ, _FOR_EVERY_RANK) | _select(found, _FOR_EVERY_RANK))
    if tree.me.rank == 0:
        shared |= _select(found, _FOR_RANK0)
    missing = {name: value for name, value in shared.items() if name not in os.environ}
    os.environ.update(missing)
    if missing and (constants := sys.modules.get("huggingface_hub.constants")):
        importlib.reload(constants)  # It reads the variables when it is imported, which a plug-in may have done.


def _select(environment: Mapping[str, str], prefixes: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name.startswith(prefixes)}


def _launcher_environment() -> dict[str, str]:
    """Return the environment of the pdsh process that started this job, if this user runs it on this node."""
    with suppress(psutil.Error):
        command = psutil.Process(os.getppid()).cmdline()
        job_flags = {arg for arg in command if arg.startswith(("--world_info=", "--master_addr=", "--master_port="))}
        for process in psutil.process_iter(["uids", "cmdline"]) if job_flags else ():
            is_this_job = job_flags | {"--node_rank=%n"} <= set(process.info["cmdline"] or ())
            if is_this_job and process.info["uids"].real == os.getuid():
                return process.environ()
    return {}
