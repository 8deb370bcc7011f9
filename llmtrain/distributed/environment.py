"""Bringing tokens and cache locations to the ranks that `deepspeed` starts over ssh.

It exports only a few variables, and does so on a command line that it logs. These go from memory to memory instead.
"""

import importlib
import os
import sys
from collections.abc import Mapping
from contextlib import suppress

import psutil

from llmtrain.distributed.tree import Tree

_FOR_EVERY_RANK = (
    "HF_",
    "HUGGINGFACE_",
    "HUGGING_FACE_",
    "TRANSFORMERS_",
    "XDG_CACHE_HOME",
    "TORCH_HOME",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)
_FOR_THE_FIRST_RANK = ("WANDB_",)


def share_variables(tree: Tree) -> None:
    """Collective. A node's own values stay; the others come from the launcher, or else from the first rank."""
    if not tree.main.any("CROSS_RANK" in os.environ)[0]:  # Only DeepSpeed sets it.
        return
    mine = _launchers_environment() if tree.me.local_rank == 0 else {}
    found = tree.main.all_reduce(_chosen(mine, _FOR_EVERY_RANK + _FOR_THE_FIRST_RANK), lambda a, b: b | a)
    shared = tree.main.broadcast(_chosen(os.environ, _FOR_EVERY_RANK) | _chosen(found, _FOR_EVERY_RANK))
    if tree.me.rank == 0:
        shared |= _chosen(found, _FOR_THE_FIRST_RANK)
    missing = {name: value for name, value in shared.items() if name not in os.environ}
    os.environ.update(missing)
    if missing and (constants := sys.modules.get("huggingface_hub.constants")):
        importlib.reload(constants)  # It reads the variables when it is imported, which a plug-in may have done.


def _chosen(environment: Mapping[str, str], prefixes: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name.startswith(prefixes)}


def _launchers_environment() -> dict[str, str]:
    """That of this user's pdsh which started this very job, if it runs on this node."""
    with suppress(psutil.Error):
        starter = psutil.Process(os.getppid()).cmdline()
        marks = {word for word in starter if word.startswith(("--world_info=", "--master_addr=", "--master_port="))}
        for process in psutil.process_iter(["uids", "cmdline"]) if marks else ():
            is_this_jobs = marks | {"--node_rank=%n"} <= set(process.info["cmdline"] or ())
            if is_this_jobs and process.info["uids"].real == os.getuid():
                return process.environ()
    return {}
