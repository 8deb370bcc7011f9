"""Engines run the model and the optimizer on the devices. Start with `base.py`, which defines `Backend` and `Engine`.

`replicated.py` is plain PyTorch with DistributedDataParallel, `mesh/` adds sharding and model parallelism, and
`deepspeed/` has the ZeRO stages. To add an engine, subclass `Backend` and `Engine`, add a config key that selects it,
and return the backend from `select_backend` below. List it in `alternatives` too, so that `plan` can suggest it.
"""

import json
from collections.abc import Container
from dataclasses import dataclass, replace

import torch

from llmtrain.config.schema import Config, ParallelConfig, ZeroConfig
from llmtrain.engine.base import Backend
from llmtrain.engine.deepspeed.backend import DeepSpeedBackend
from llmtrain.engine.mesh.backend import MeshBackend
from llmtrain.engine.mesh.layouts import valid_layouts
from llmtrain.engine.replicated import ReplicatedBackend
from llmtrain.models.base import LanguageModel

# Stage 0 is left out, since it saves nothing over plain PyTorch.
_ZERO_OPTIONS = {
    "none": ZeroConfig(),
    "stage1": ZeroConfig(1),
    "stage2": ZeroConfig(2),
    "stage3": ZeroConfig(3),
    "stage2_offload": ZeroConfig(2, offload_optimizer=True),
    "stage3_offload": ZeroConfig(3, offload_optimizer=True, offload_parameters=True),
}
_VIRTUAL_STAGES = (1, 2, 3)  # With more, torch frees and gathers a rank's stages in the middle of a step.


def select_backend(config: Config, device: torch.device, world_size: int) -> Backend:
    if config.parallel.devices > 1:
        return MeshBackend(config, device, world_size)
    backend = ReplicatedBackend if config.zero.stage is None else DeepSpeedBackend
    return backend(config, device, world_size)


@dataclass(frozen=True)
class Alternative:
    """The same run with another backend, which the override `group=option` and the `parallel` keys select."""

    group: str
    option: str
    config: Config
    offloads: bool

    def overrides(self, current: Config, typed_keys: Container[str]) -> list[str]:
        """What to append to the command that gave `current`. Keys that it sets itself win over a group's option."""
        zero, found = self.config.zero, [f"{self.group}={self.option}"]
        for key in ("stage", "offload_optimizer", "offload_parameters"):
            if f"zero.{key}" in typed_keys:
                found.append(f"zero.{key}={json.dumps(getattr(zero, key))}")
        if current.zero.deepspeed and not zero.deepspeed:
            found.append("~zero.deepspeed")
        return found + self.config.parallel.overrides(current.parallel)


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


def on_mesh(config: Config, parallel: ParallelConfig) -> Alternative:
    return Alternative("zero", "none", replace(config, zero=ZeroConfig(), parallel=parallel), offloads=False)


def mesh_alternatives(config: Config, model: LanguageModel, devices: int) -> list[Alternative]:
    """Every layout that splits the model over this many devices."""
    if not all(spec.shape for spec in model.specs.values()):  # FSDP cannot shard a scalar.
        return []
    layouts = (one for n in _VIRTUAL_STAGES for one in valid_layouts(model, devices, n) if one.virtual_stages == n)
    return [on_mesh(config, parallel) for parallel in layouts if parallel.devices > 1]
