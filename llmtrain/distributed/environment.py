"""Passes access tokens and cache locations to the ranks that `deepspeed` starts over ssh.

DeepSpeed exports only a few variables, on a command line that it logs. These are sent over the ranks' sockets instead.
"""

import importlib
import os
import sys
from collections.abc import Mapping
from contextlib import suppress

import psutil

from llmtrain.distributed.tree import Tree

_HUB_PREFIXES = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_")
_CACHES = ("XDG_CACHE_HOME", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_FOR_EVERY_RANK = _HUB_PREFIXES + _CACHES
_FOR_RANK0 = ("WANDB_",)


def share_variables(tree: Tree) -> None:
    """Set the variables that this node lacks from the launcher's, or else from rank 0's. All ranks must call this."""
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
