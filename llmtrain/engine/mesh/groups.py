"""The process groups along the axes of a mesh."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch.distributed as dist

from llmtrain.distributed.groups import LONG_TIMEOUT
from llmtrain.distributed.mesh import Mesh
from llmtrain.models.parallel import Group, ModelParallel


@dataclass(frozen=True)
class ProcessGroups:
    fsdp: Any
    """The `DeviceMesh` for `fully_shard`."""
    expert_fsdp: Any
    """The same for the experts."""
    tensor: dist.ProcessGroup
    pipeline: dist.ProcessGroup
    pipeline_ends: dist.ProcessGroup | None
    """This pipeline's first and last rank, if this rank is one of them."""
    model_parallel: ModelParallel


@cache  # Groups keep their connections until the process ends, so a rollback or a sweep reuses them.
def process_groups(mesh: Mesh, device_type: str) -> ProcessGroups:
    """Collective."""
    from torch.distributed.device_mesh import init_device_mesh

    # Context-parallel ranks also shard the weights among them, so to FSDP the two axes are one.
    sizes = {"pipeline": mesh.pipeline, "replicate": mesh.replicate, "fsdp": mesh.fsdp.size, "tensor": mesh.tensor}
    device_mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    groups: dict[str, Any] = {name: device_mesh.get_group(name) for name in sizes}
    model_parallel = ModelParallel(tensor=Group(*mesh.axis("tensor"), groups["tensor"].group_name))
    if mesh.context > 1:
        groups["context"] = init_device_mesh(
            device_type, (mesh.size // mesh.context // mesh.tensor, mesh.context, mesh.tensor)
        ).get_group(1)
        model_parallel = replace(model_parallel, context=Group(*mesh.axis("context"), groups["context"].group_name))
    expert_mesh, groups["experts"] = device_mesh, groups["tensor"]
    if mesh.expert > 1:
        sizes = sizes | {"fsdp": mesh.expert_fsdp.size, "tensor": mesh.experts.size}
        expert_mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        groups |= {f"expert {name}": expert_mesh.get_group(name) for name in sizes}
        groups["experts"] = groups["expert tensor"]
    model_parallel = replace(model_parallel, experts=Group(*mesh.experts, groups["experts"].group_name))
    if mesh.pipeline > 1:
        ends = [[first, first + mesh.size - mesh.size // mesh.pipeline] for first in range(mesh.size // mesh.pipeline)]
        groups["ends"] = dist.new_subgroups_by_enumeration(ends)[0]
    # A stage waits while all the stages before it compile. The watchdog notices a real hang.
    for group in groups.values():
        if group is not None and group is not dist.group.WORLD and dist.get_backend(group) != "fake":
            group.set_timeout(LONG_TIMEOUT)
    names = ("replicate", "fsdp") if mesh.replicate > 1 else ("fsdp",)
    return ProcessGroups(
        device_mesh[names], expert_mesh[names], groups["tensor"], groups["pipeline"], groups.get("ends"), model_parallel
    )
