"""The Muon optimizer, which orthogonalises each matrix's momentum. The ranks divide the matrices among them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from llmtrain.config.schema import OptimizerConfig
from llmtrain.distributed.world import World
from llmtrain.system.hardware import is_native_dtype

MOMENTUM = "momentum_buffer"
_ITERATIONS = 5
_QUINTIC = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients, which torch.optim.Muon uses too.
_ADAMW_UPDATE_SIZE = 0.2  # The root mean square of a typical AdamW update.


@dataclass(frozen=True)
class Piece:
    """The part of a matrix that this rank holds: all of it, or a shard, which may be empty."""

    shape: tuple[int, ...]
    in_matrix: int
    in_master: int
    size: int

    def of(self, flat: Tensor, start: int) -> Tensor:
        return flat.view(-1)[start : start + self.size]


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near 1, by a Newton-Schulz iteration in its own type."""
    is_tall, (a, b, c) = len(matrix) > matrix.shape[1], _QUINTIC
    wide = matrix.T if is_tall else matrix
    wide = wide / wide.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return (wide.T if is_tall else wide).contiguous()


class Muon(torch.optim.AdamW):
    """Muon for the groups that have `orthogonal` set, and AdamW for the others."""

    def __init__(self, groups: list[dict[str, Any]], config: OptimizerConfig, world: World) -> None:
        super().__init__(groups, lr=0.0, betas=config.betas, eps=config.eps, fused=True)
        self._momentum, self._world = config.momentum, world
        self._dtype = torch.bfloat16 if is_native_dtype(torch.bfloat16, world.device) else torch.float32
        self.partitions: dict[Tensor, list[Piece]] = {}
        """If the engine shards into flat buffers: the matrices in each, in the same order on every rank."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Like torch's fused kernels, it obeys the attributes `grad_scale` and `found_inf` where they are set."""
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["orthogonal"]]
        super().step()
        self.param_groups = groups
        for group in groups:
            if group["orthogonal"]:
                self._step_group(group)

    def _step_group(self, group: dict[str, Any]) -> None:
        masters = [master for master in group["params"] if master.grad is not None]
        if not masters:
            return
        applies = 1 - getattr(self, "found_inf", masters[0].new_zeros(()))
        for master in masters:
            # The gradient becomes the Nesterov update, in place.
            gradient, momentum = master.grad, self.state[master][MOMENTUM]
            if hasattr(self, "grad_scale"):
                gradient.div_(self.grad_scale).masked_fill_(applies == 0, 0)
            momentum.lerp_(gradient, (1 - self._momentum) * applies)
            gradient.lerp_(momentum, self._momentum)
            master.mul_(1 - group["lr"] * group["weight_decay"] * applies)

        for master, piece, update in self._orthogonal_updates(masters):
            lr = group["lr"] * _ADAMW_UPDATE_SIZE * math.sqrt(max(piece.shape))
            mine = piece.of(update, piece.in_matrix).to(master)
            piece.of(master, piece.in_master).addcmul_(mine, applies, value=-lr)

    def _orthogonal_updates(self, masters: list[Tensor]) -> Iterator[tuple[Tensor, Piece, Tensor]]:
        """Collective. In each turn every rank is sent one matrix, works on it, and sends the result to all."""
        world = self._world
        held = [
            (master, piece)
            for master in masters
            for piece in self.partitions.get(master, [Piece(tuple(master.shape), 0, 0, master.numel())])
        ]
        costs = {number: math.prod(piece.shape) * min(piece.shape) for number, (_, piece) in enumerate(held)}
        for turn in zip_longest(*world.assign(costs)):
            items = {owner: held[number] for owner, number in enumerate(turn) if number is not None}
            matrices = {owner: self._whole_on(owner, *item) for owner, item in items.items()}
            if world.rank in matrices:
                matrices[world.rank] = orthogonalised(matrices[world.rank])
            for owner, matrix in matrices.items():
                if world.size > 1:
                    dist.broadcast(matrix, owner)
                yield *items[owner], matrix

    def _whole_on(self, owner: int, master: Tensor, piece: Piece) -> Tensor:
        assert master.grad is not None
        matrix = torch.zeros(piece.shape, dtype=self._dtype, device=self._world.device)
        piece.of(matrix, piece.in_matrix).copy_(piece.of(master.grad, piece.in_master))
        if self.partitions and self._world.size > 1:
            dist.reduce(matrix, owner)
        return matrix
