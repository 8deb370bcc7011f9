"""The optimizer, with the parameter groups that the model's family asks for, and its state."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from llmtrain.config.schema import OptimizerConfig
from llmtrain.distributed.sharding import Shape
from llmtrain.optim.muon import MOMENTUM, Muon, orthogonalisation_cost
from llmtrain.optim.parameters import ParameterSpec

_MOMENTS = ("exp_avg", "exp_avg_sq")


def uses_muon(spec: ParameterSpec, config: OptimizerConfig) -> bool:
    return config.name == "muon" and spec.is_hidden_matrix


def state_slots(spec: ParameterSpec, config: OptimizerConfig) -> tuple[str, ...]:
    """The names of the optimizer's state tensors for a parameter. Each has the parameter's shape."""
    return (MOMENTUM,) if uses_muon(spec, config) else _MOMENTS


def state_bytes(specs: Iterable[ParameterSpec], config: OptimizerConfig) -> int:
    return sum(4 * spec.size * len(state_slots(spec, config)) for spec in specs if spec.trains)


def parameter_groups(
    parameters: Mapping[str, Tensor], specs: Mapping[str, ParameterSpec], config: OptimizerConfig
) -> list[dict[str, Any]]:
    members = defaultdict(list)
    for name, spec in specs.items():
        if spec.trains:
            orthogonal = uses_muon(spec, config)
            # muP keeps the spectral norm of a matrix's update the same at every width. That of Adam's update grows
            # with the width, and that of Muon's with its square root. The weight decay of a step stays the same too.
            narrowing = spec.width_ratio ** (0.5 if orthogonal else 1)
            multiplier = spec.lr_multiplier * (config.embedding_lr_factor if spec.is_embedding else 1) / narrowing
            members[config.weight_decay * narrowing, spec.decays, multiplier, orthogonal].append(parameters[name])
    return [
        {"params": group, "weight_decay": decay * decays, "lr_multiplier": multiplier, "orthogonal": orthogonal}
        for (decay, decays, multiplier, orthogonal), group in members.items()
    ]


def split_group(
    group: dict[str, Any], shapes: Mapping[Any, Shape], world_size: int, max_elements: int
) -> list[dict[str, Any]]:
    """Split a group into groups of about `max_elements`, which the optimizer steps one after another.

    Muon's groups get a multiple of `world_size` matrices of similar cost, so that no rank waits for the others.
    """
    members, at_once = group["params"], 1
    if group["orthogonal"]:
        members, at_once = sorted(members, key=lambda member: -orthogonalisation_cost(shapes[member])), world_size
    parts: list[list[Tensor]] = [[]]
    for first in range(0, len(members), at_once):
        if sum(math.prod(shapes[member]) for member in parts[-1]) >= max_elements:
            parts.append([])
        parts[-1] += members[first : first + at_once]
    return [group | {"params": part} for part in parts]


def build_optimizer(groups: list[dict[str, Any]], config: OptimizerConfig) -> torch.optim.Optimizer:
    """The learning rate starts at 0. Call `set_lr` before each step."""
    if config.name == "muon":
        return Muon(groups, config)
    return torch.optim.AdamW(groups, lr=0.0, betas=config.betas, eps=config.eps, fused=True)


def build_with_state(
    masters: Mapping[str, Tensor], specs: Mapping[str, ParameterSpec], config: OptimizerConfig
) -> torch.optim.Optimizer:
    optimizer = build_optimizer(parameter_groups(masters, specs, config), config)
    for group in optimizer.param_groups:
        optimizer.state.update({master: initial_state(master, group) for master in group["params"]})
    return optimizer


def configure_step(optimizer: Any, lr: float, norm: Tensor, max_norm: float, loss_scale: float) -> None:
    """Tell a fused optimizer how to unscale and clip the gradient, or to skip it. This needs no device sync."""
    excess = ((norm + 1e-6) / max_norm).clamp(min=1.0) if max_norm else torch.ones_like(norm)
    optimizer.grad_scale = excess * loss_scale
    optimizer.found_inf = (~norm.isfinite()).float()
    set_lr(optimizer, lr)


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_multiplier"]


def initial_state(master: Tensor, group: dict[str, Any]) -> dict[str, Any]:
    """Create the state that the first step would, so that a checkpoint can be loaded into it."""
    if group["orthogonal"]:
        return {MOMENTUM: torch.zeros_like(master)}
    return {"step": torch.zeros((), device=master.device)} | {key: torch.zeros_like(master) for key in _MOMENTS}


def count_updates(optimizer: torch.optim.Optimizer) -> int:
    """Adam's step count, which leaves out skipped steps."""
    return next((int(state["step"]) for state in optimizer.state.values() if "step" in state), 0)


def set_updates(optimizer: torch.optim.Optimizer, updates: int) -> None:
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] = torch.full_like(state["step"], updates) if torch.is_tensor(state["step"]) else updates
