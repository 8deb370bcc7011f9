"""The ranks of a job, arranged as a grid with one named axis for each kind of parallelism."""

import math
from dataclasses import dataclass
from typing import NamedTuple

AXES = ("pipeline", "replicate", "shard", "context", "tensor")
"""From the outermost to the innermost. Ranks that are neighbours along an inner axis are on the same node."""


class Axis(NamedTuple):
    """This rank's index and the group size along one or more axes."""

    rank: int
    size: int


@dataclass(frozen=True)
class Mesh:
    replicate: int = 1
    """Data parallelism in which each rank keeps its own copy of the training state."""
    shard: int = 1
    """Data parallelism in which the ranks divide the training state among them."""
    context: int = 1
    """Ranks that split each sequence."""
    tensor: int = 1
    """Ranks that split each layer."""
    pipeline: int = 1
    """Ranks that split the stack of layers."""
    rank: int = 0
    expert: int = 1
    """Not an axis of its own: this many neighbours along `fsdp` divide the experts among them."""

    @property
    def size(self) -> int:
        return math.prod(getattr(self, name) for name in AXES)

    @property
    def data_parallel(self) -> Axis:
        """The axes along which ranks read different sequences."""
        return self.axis("replicate", "shard")

    @property
    def fsdp(self) -> Axis:
        """The axes along which the training state is sharded."""
        return self.axis("shard", "context")

    @property
    def experts(self) -> Axis:
        """The ranks that each run a part of the experts. Tensor parallelism divides the experts too."""
        size = self.expert * self.tensor
        return Axis(self.rank % size, size)

    @property
    def expert_fsdp(self) -> Axis:
        """The ranks that run the same experts, and shard their training state."""
        return Axis(self.fsdp.rank // self.expert, self.fsdp.size // self.expert)

    def axis(self, *names: str) -> Axis:
        """This rank's index and the group size along the named axes, flattened into one."""
        rank, size, outer = 0, 1, self.rank
        for name in reversed(AXES):
            outer, coordinate = divmod(outer, getattr(self, name))
            if name in names:
                rank, size = rank + coordinate * size, size * getattr(self, name)
        return Axis(rank, size)
