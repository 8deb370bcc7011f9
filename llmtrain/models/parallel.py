"""The collectives of tensor, sequence, context and expert parallelism. With groups of one rank, each does nothing.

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
        return _ops.wait_tensor(_ops.all_reduce(x.contiguous(), operation, self.name)) if self.size > 1 else x

    def sum(self, x: Tensor) -> Tensor:
        """An all-reduce with a gradient."""
        return _Sum.apply(x, self.name)

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank the next `sent[rank]` rows, and join those that arrive."""
        return _AllToAll.apply(rows, sent, received, self.name)


@dataclass(frozen=True)
class ModelParallel:
    tensor: Group = Group()
    context: Group = Group()
    experts: Group = Group()
    """The ranks that divide the experts among them: those of `parallel.expert` and of `parallel.tensor`."""

    def pad(self, x: Tensor, value: int = 0) -> Tensor:
        """Extend [batch, time] so that the ranks divide it. Causal attention never sees the padding."""
        missing = -x.shape[1] % (self.tensor.size * self.context.size)
        return F.pad(x, (0, missing), value=value) if missing else x

    def own_context(self, x: Tensor) -> Tensor:
        """This context-parallel rank's part of [batch, time]."""
        return self.pad(x).chunk(self.context.size, 1)[self.context.rank]

    def own_slice(self, x: Tensor) -> Tensor:
        """The part of [batch, time] that this rank holds between the layers."""
        return self.own_context(x).chunk(self.tensor.size, 1)[self.tensor.rank]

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
        return self.context.exchange(by_rank, [1] * size, [1] * size).movedim(0, 1).flatten(1, 2)

    def to_all_heads(self, x: Tensor) -> Tensor:
        """The inverse of `to_whole_sequence`."""
        if (size := self.context.size) == 1:
            return x
        by_rank = x.unflatten(1, (size, -1)).movedim(1, 0)
        return self.context.exchange(by_rank, [1] * size, [1] * size).movedim(0, 2).flatten(2, 3)


def _gather(x: Tensor, size: int, group: str) -> Tensor:
    gathered = _ops.wait_tensor(_ops.all_gather_into_tensor(x.contiguous(), size, group))
    return gathered.unflatten(0, (size, -1)).transpose(0, 1).flatten(1, 2)


def _reduce_scatter(x: Tensor, size: int, group: str) -> Tensor:
    by_rank = x.unflatten(1, (size, -1)).transpose(0, 1).flatten(0, 1).contiguous()
    return _ops.wait_tensor(_ops.reduce_scatter_tensor(by_rank, "sum", size, group))


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    return _ops.wait_tensor(_ops.all_to_all_single(rows.contiguous(), received, sent, group))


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
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
        ctx.sent, ctx.received, ctx.group = sent, received, group
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(gradient, ctx.received, ctx.sent, ctx.group), None, None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        ctx.group = group
        return _ops.wait_tensor(_ops.all_reduce(x.contiguous(), "sum", group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _ops.wait_tensor(_ops.all_reduce(gradient.contiguous(), "sum", ctx.group)), None
