"""Moves parts of tensors between the ranks that hold them and a rank that needs them in one piece.

Saves, loads and Muon all work this way under every engine. A rank receives only what it needs.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from llmtrain.distributed.world import World

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangle in a tensor, which is viewed as a matrix with one row for each index of its first dimension."""

    top: int
    bottom: int
    left: int
    right: int

    @staticmethod
    def whole(shape: Shape) -> "Box":
        return Box(0, math.prod(shape[:1]), 0, math.prod(shape[1:]))

    @staticmethod
    def covering(shape: Shape, start: int, stop: int) -> list["Box"]:
        """The boxes that hold the elements from `start` to `stop` of the flattened tensor, in order."""
        width, boxes = math.prod(shape[1:]), []
        while start < stop:
            row, column = divmod(start, width)
            full_rows = 0 if column else (stop - start) // width
            boxes.append(Box(row, row + max(full_rows, 1), column, min(width, column + stop - start)))
            start += math.prod(boxes[-1].shape)
        return boxes

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    def overlap(self, other: "Box") -> "Box | None":
        top, bottom = max(self.top, other.top), min(self.bottom, other.bottom)
        left, right = max(self.left, other.left), min(self.right, other.right)
        return Box(top, bottom, left, right) if top < bottom and left < right else None

    def view_in(self, outer: "Box", content: Tensor) -> Tensor:
        """This box's elements, given the contiguous `content` of a box around it."""
        rows = slice(self.top - outer.top, self.bottom - outer.top)
        return content.view(outer.shape)[rows, self.left - outer.left : self.right - outer.left]


@dataclass(frozen=True)
class LocalShard:
    """The part of a parameter that this rank holds. Its boxes lie one after another in `master`, from `offset` on."""

    master: Tensor
    """The tensor that the optimizer updates, or for a frozen parameter the one that stores it."""
    boxes: Sequence[Box]
    offset: int = 0

    def views(self, buffer: Tensor) -> Iterator[tuple[Box, Tensor]]:
        """`buffer` is `master`, or a tensor with the same layout, such as its gradient."""
        start = self.offset
        for box in self.boxes:
            stop = start + math.prod(box.shape)
            yield box, buffer.detach().view(-1)[start:stop]
            start = stop


class Piece(NamedTuple):
    """Some rows of a parameter's weight, gradient or optimizer state, which `slot` names."""

    name: str
    slot: str
    box: Box


Turn = Sequence[Piece | None]
"""For each rank, the piece that it gathers or scatters, if any. All ranks move theirs at the same time."""
Buffers = Callable[[Piece], Tensor]
"""Returns this rank's buffer for a piece's slot. See `LocalShard.views`."""


class Sharding:
    """Knows which ranks hold which boxes of each parameter. `gather` and `scatter` are collective."""

    def __init__(self, world: World, shapes: Mapping[str, Shape], shards: Mapping[str, LocalShard]) -> None:
        self.world, self.shapes, self.shards = world, shapes, shards

    def whole(self, name: str, slot: str) -> Piece:
        return Piece(name, slot, Box.whole(self.shapes[name]))

    def shape_of(self, piece: Piece) -> Shape:
        shape = self.shapes[piece.name]
        return (piece.box.shape[0], *shape[1:]) if shape else ()

    def gather(self, turn: Turn, buffers: Buffers, dtype: torch.dtype = torch.float32) -> Tensor | None:
        """Return this rank's piece. It may be a view of the live state, so do not modify it."""
        holders, me, result = self._holders, self.world.rank, None
        sends, receives = [], []
        for owner, piece in enumerate(turn):
            if piece and owner != me:
                for box, _, view in self._local_parts(piece, buffers):
                    if _source(holders[piece.name][box], owner) == me:
                        sends.append((owner, view.to(self.world.device, dtype).contiguous()))
        if piece := turn[me]:
            local = list(self._local_parts(piece, buffers))
            if local and local[0][1] == piece.box:
                result = local[0][2].to(self.world.device, dtype).reshape(self.shape_of(piece))
            else:
                result = torch.empty(self.shape_of(piece), dtype=dtype, device=self.world.device)
                for _, part, view in local:
                    part.view_in(piece.box, result).copy_(view)
                for box, ranks in holders[piece.name].items():
                    if (overlap := box.overlap(piece.box)) and (source := _source(ranks, me)) != me:
                        receives.append((source, overlap.view_in(piece.box, result)))
        self.world.exchange(sends, receives)
        return result

    def scatter(
        self, turn: Turn, mine: Tensor | None, buffers: Buffers, dtype: torch.dtype = torch.float32
    ) -> Iterator[tuple[Piece, Tensor, Tensor]]:
        """Send `mine`, this rank's piece, to its holders. Yield each part that arrives as (piece, target, value)."""
        world, holders = self.world, self._holders
        mine = None if mine is None else mine.to(world.device, dtype).contiguous()
        sends, receives, arrivals = [], [], []
        for owner, piece in enumerate(turn):
            if piece is None:
                continue
            content = mine if owner == world.rank else None
            if [len(ranks) for ranks in holders[piece.name].values()] == [world.size]:  # Every rank holds all of it.
                content = torch.empty(piece.box.shape, dtype=dtype, device=world.device) if content is None else content
                if world.size > 1:
                    dist.broadcast(content, owner)
                for _, part, view in self._local_parts(piece, buffers):
                    yield piece, view, part.view_in(piece.box, content)
                continue
            for _, part, view in self._local_parts(piece, buffers):
                if content is None:
                    receives.append((owner, value := torch.empty(part.shape, dtype=dtype, device=world.device)))
                else:
                    value = part.view_in(piece.box, content)
                arrivals.append((piece, view, value))
            if content is not None:
                for box, ranks in holders[piece.name].items():
                    if overlap := box.overlap(piece.box):
                        value = overlap.view_in(piece.box, content).contiguous()
                        sends += [(rank, value) for rank in ranks if rank != owner]
        world.exchange(sends, receives)
        yield from arrivals

    @cached_property
    def _holders(self) -> dict[str, dict[Box, list[int]]]:
        """Collective on first use. The boxes are sorted, so that senders and receivers agree on the order."""
        holders: dict[str, dict[Box, list[int]]] = {name: defaultdict(list) for name in self.shapes}
        for rank, theirs in enumerate(self.world.all_gather({name: one.boxes for name, one in self.shards.items()})):
            for name, boxes in theirs.items():
                for box in boxes:
                    holders[name][box].append(rank)
        # NCCL needs all ranks for a group's first operation, and only some take part in an exchange.
        self.world.all_reduce(torch.zeros(1, device=self.world.device))
        return {name: dict(sorted(boxes.items())) for name, boxes in holders.items()}

    def _local_parts(self, piece: Piece, buffers: Buffers) -> Iterator[tuple[Box, Box, Tensor]]:
        """Each local box that overlaps the piece, with the overlap and a view of it."""
        for box, content in self.shards[piece.name].views(buffers(piece)):
            if part := box.overlap(piece.box):
                yield box, part, part.view_in(box, content)


def _source(holders: list[int], receiver: int) -> int:
    """Which of a box's holders provides it: the receiver itself if it can, and otherwise a rank near it."""
    return holders[min(bisect_left(holders, receiver), len(holders) - 1)]
