"""Engines run the model and the optimizer on the devices. Start with `base.py`, which defines `Backend` and `Engine`.

`replicated.py` is plain PyTorch with DistributedDataParallel, `mesh/` adds sharding and model parallelism, and
`deepspeed/` has the ZeRO stages. To add an engine, subclass `Backend` and `Engine`, add a config key that selects it,
and return the backend from `select_backend` below. List it in `alternatives` too, so that `plan` can suggest it.
"""

from dataclasses import dataclass, replace

import torch

from llmtrain.config.schema import Config, ParallelConfig, ZeroConfig
from llmtrain.engine.base import Backend
from llmtrain.engine.deepspeed.backend import DeepSpeedBackend
from llmtrain.engine.mesh.backend import MeshBackend
from llmtrain.engine.replicated import ReplicatedBackend

# Stage 0 is left out, since it saves nothing over plain PyTorch.
_ZERO_OPTIONS = {
    "none": ZeroConfig(),
    "stage1": ZeroConfig(1),
    "stage2": ZeroConfig(2),
    "stage3": ZeroConfig(3),
    "stage2_offload": ZeroConfig(2, offload_optimizer=True),
    "stage3_offload": ZeroConfig(3, offload_optimizer=True, offload_parameters=True),
}


def select_backend(config: Config, device: torch.device, world_size: int) -> Backend:
    if config.parallel.devices > 1:
        return MeshBackend(config, device, world_size)
    backend = ReplicatedBackend if config.zero.stage is None else DeepSpeedBackend
    return backend(config, device, world_size)


@dataclass(frozen=True)
class Alternative:
    """The same run with another backend, which the override `group=option` selects."""

    group: str
    option: str
    config: Config
    offloads: bool


def alternatives(config: Config) -> list[Alternative]:
    """What to try when a run does not fit in memory, from the fastest to the slowest."""
    found = []
    for option, zero in _ZERO_OPTIONS.items():
        # The user's own DeepSpeed settings stay, since they change what a stage needs.
        zero = replace(zero, deepspeed=config.zero.deepspeed if zero.stage else {})
        found.append(
            Alternative("zero", option, replace(config, zero=zero, parallel=ParallelConfig()), zero.offload_optimizer)
        )
    return found
