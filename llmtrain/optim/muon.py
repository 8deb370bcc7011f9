"""The Muon optimizer, which orthogonalises each matrix's momentum. The ranks divide the matrices among them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from llmtrain.config.schema import OptimizerConfig
from llmtrain.distributed.sharding import Box, Piece, Shape, Sharding, Turn
from llmtrain.optim.parameters import ParameterSpec
from llmtrain.system.hardware import is_native_dtype

MOMENTUM = "momentum_buffer"
_ITERATIONS = 5
_QUINTIC = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients, which torch.optim.Muon uses too.
_ADAMW_UPDATE_SIZE = 0.2  # The root mean square of a typical AdamW update.
_STACK_ELEMENTS = 1 << 24  # Enough to keep a GPU busy, and few enough that the ranks share a layer's experts.


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each matrix of a stack, with its singular values brought near 1 by a Newton-Schulz iteration."""
    is_tall, (a, b, c) = matrices.shape[-2] > matrices.shape[-1], _QUINTIC
    wide = matrices.mT if is_tall else matrices
    wide = wide / wide.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return (wide.mT if is_tall else wide).contiguous()


def orthogonalisation_cost(shape: Shape) -> int:
    *stack, short, long = *shape[:-2], *sorted(shape[-2:])
    return math.prod(stack) * short**2 * (2 * long + short)


def row_ranges(spec: ParameterSpec) -> list[range]:
    """The parts of a parameter that one rank orthogonalises at once: a matrix, or some experts of a stack."""
    rows = spec.shape[0]
    step = max(_STACK_ELEMENTS * rows // spec.size, 1) if spec.stacked_matrices else rows
    return [range(top, min(top + step, rows)) for top in range(0, rows, step)]


class Muon(torch.optim.AdamW):
    """Muon for the groups that have `orthogonal` set, and AdamW for the others."""

    sharding: Sharding
    specs: Mapping[str, ParameterSpec]
    """The engine sets both once it has sharded the parameters."""

    def __init__(self, groups: list[dict[str, Any]], config: OptimizerConfig) -> None:
        super().__init__(groups, lr=0.0, betas=config.betas, eps=config.eps, fused=True)
        self._momentum = config.momentum

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Collective. Like torch's fused kernels, it obeys the attributes `grad_scale` and `found_inf` if set."""
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["orthogonal"]]
        super().step()
        self.param_groups = groups
        for group in groups:
            if group["orthogonal"] and (masters := [master for master in group["params"] if master.grad is not None]):
                self._step_group(masters, group["lr"], group["weight_decay"])

    def _step_group(self, masters: list[Any], lr: float, weight_decay: float) -> None:
        applies = 1 - getattr(self, "found_inf", masters[0].new_zeros(()))
        for master in masters:
            # The gradient becomes the Nesterov update, in place.
            gradient, momentum = master.grad, self.state[master][MOMENTUM]
            if hasattr(self, "grad_scale"):
                gradient.div_(self.grad_scale).masked_fill_(applies == 0, 0)
            momentum.lerp_(gradient, (1 - self._momentum) * applies)
            gradient.lerp_(momentum, self._momentum)
            master.mul_(1 - lr * weight_decay * applies)

        sharding, stepped = self.sharding, set(masters)
        world, shapes, shards = sharding.world, sharding.shapes, sharding.shards
        dtype = torch.bfloat16 if is_native_dtype(torch.bfloat16, world.device) else torch.float32
        costs = {}
        for name in (name for name in shapes if shards[name].master in stepped):
            for rows in row_ranges(self.specs[name]):
                piece = Piece(name, "update", Box.whole(shapes[name])._replace(top=rows.start, bottom=rows.stop))
                costs[piece] = orthogonalisation_cost(sharding.shape_of(piece))
        turns = list(zip_longest(*world.assign(costs)))
        largest = max((math.prod(piece.box.shape) for piece in costs), default=1)
        at_once = max(_STACK_ELEMENTS // largest, 1)
        for first in range(0, len(turns), at_once):
            self._update(turns[first : first + at_once], lr, applies, dtype)

    def _update(self, turns: Sequence[Turn], lr: float, applies: Tensor, dtype: torch.dtype) -> None:
        """Gather this rank's matrices of these turns, orthogonalise those of one shape together, and send them back."""
        sharding, by_shape = self.sharding, defaultdict[Shape, dict[int, Tensor]](dict)
        for number, turn in enumerate(turns):
            gathered = sharding.gather(turn, self._gradient, dtype)
            if gathered is not None and (mine := turn[sharding.world.rank]):
                shape = self.specs[mine.name].matrix_shape
                by_shape[shape][number] = gathered.reshape(-1, *shape)
        updates: dict[int, Tensor] = {}
        for stacks in by_shape.values():
            joined = orthogonalised(torch.cat([*stacks.values()]))
            updates.update(zip(stacks, joined.split([len(stack) for stack in stacks.values()]), strict=True))
        for number, turn in enumerate(turns):
            for piece, weight, part in sharding.scatter(turn, updates.get(number), self._master, dtype):
                scale = lr * _ADAMW_UPDATE_SIZE * math.sqrt(max(self.specs[piece.name].matrix_shape))
                weight.addcmul_(part.to(weight), applies, value=-scale)

    def _master(self, piece: Piece) -> Tensor:
        return self.sharding.shards[piece.name].master

    def _gradient(self, piece: Piece) -> Tensor:
        gradient = self._master(piece).grad
        assert gradient is not None
        return gradient
