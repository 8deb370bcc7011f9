"""The collectives of tensor, sequence and context parallelism. With groups of one rank, each does nothing.

Between the layers, a rank holds one slice of the sequence. Context parallelism cuts the sequence first, and sequence
parallelism cuts each part again over the tensor-parallel ranks. Activations are [batch, time, ...].
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Functional collectives, which torch.compile can trace. A result that is used without `wait_tensor` is silently wrong.
_ops = torch.ops._c10d_functional


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    name: str = ""
    """The name of torch's process group."""

    def span(self, length: int) -> range:
        """This rank's part of a dimension. The parts differ in length by at most one."""
        return range(length * self.rank // self.size, length * (self.rank + 1) // self.size)

    def own_rows(self, ids: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
        """Turn token ids into rows of this rank's part of the vocabulary, and say which ids are really in it."""
        mine = self.span(vocab_size)
        return (ids - mine.start).clamp(0, len(mine) - 1), (ids >= mine.start) & (ids < mine.stop)

    def all_reduce(self, x: Tensor, operation: str = "sum") -> Tensor:
        """This one has no gradient."""
        return _ops.wait_tensor(_ops.all_reduce(x.contiguous(), operation, self.name))


@dataclass(frozen=True)
class ModelParallel:
    tensor: Group = Group()
    context: Group = Group()

    def pad(self, x: Tensor, value: int = 0) -> Tensor:
        """Extend [batch, time] so that the ranks divide it. Causal attention never sees the padding."""
        missing = -x.shape[1] % (self.tensor.size * self.context.size)
        return F.pad(x, (0, missing), value=value) if missing else x

    def own_context(self, x: Tensor) -> Tensor:
        """This context-parallel rank's part of [batch, time]."""
        return self.pad(x).chunk(self.context.size, 1)[self.context.rank]

    def gather_sequence(self, x: Tensor) -> Tensor:
        """Join the tensor-parallel ranks' slices, before a layer whose outputs are split among them."""
        return _GatherSequence.apply(x, self.tensor.size, self.tensor.name) if self.tensor.size > 1 else x

    def reduce_scatter_sequence(self, x: Tensor) -> Tensor:
        """Add up the tensor-parallel ranks' partial results, and keep this rank's slice."""
        return _ReduceScatterSequence.apply(x, self.tensor.size, self.tensor.name) if self.tensor.size > 1 else x

    def to_whole_sequence(self, x: Tensor) -> Tensor:
        """Trade heads for time, as Ulysses does: [batch, time / n, heads, ...] to [batch, time, heads / n, ...]."""
        if (size := self.context.size) == 1:
            return x
        if (copies := size // math.gcd(size, x.shape[2])) > 1:  # There are too few key and value heads to go round.
            x = x.repeat_interleave(copies, 2)
        by_rank = x.unflatten(2, (size, -1)).movedim(2, 0)
        return _AllToAll.apply(by_rank, self.context.name).movedim(0, 1).flatten(1, 2)

    def to_all_heads(self, x: Tensor) -> Tensor:
        """The inverse of `to_whole_sequence`."""
        if (size := self.context.size) == 1:
            return x
        by_rank = x.unflatten(1, (size, -1)).movedim(1, 0)
        return _AllToAll.apply(by_rank, self.context.name).movedim(0, 2).flatten(2, 3)


def _gather(x: Tensor, size: int, group: str) -> Tensor:
    gathered = _ops.wait_tensor(_ops.all_gather_into_tensor(x.contiguous(), size, group))
    return gathered.unflatten(0, (size, -1)).transpose(0, 1).flatten(1, 2)


def _reduce_scatter(x: Tensor, size: int, group: str) -> Tensor:
    by_rank = x.unflatten(1, (size, -1)).transpose(0, 1).flatten(0, 1).contiguous()
    return _ops.wait_tensor(_ops.reduce_scatter_tensor(by_rank, "sum", size, group))


def _all_to_all(by_rank: Tensor, group: str) -> Tensor:
    splits = [1] * len(by_rank)
    return _ops.wait_tensor(_ops.all_to_all_single(by_rank.contiguous(), splits, splits, group))


class _GatherSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int, group: str) -> Tensor:
        ctx.size, ctx.group = size, group
        return _gather(x, size, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _reduce_scatter(gradient, ctx.size, ctx.group), None, None


class _ReduceScatterSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int, group: str) -> Tensor:
        ctx.size, ctx.group = size, group
        return _reduce_scatter(x, size, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _gather(gradient, ctx.size, ctx.group), None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, by_rank: Tensor, group: str) -> Tensor:
        ctx.group = group
        return _all_to_all(by_rank, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, ctx.group), None
