"""Which rank writes what. In a large checkpoint all write equal runs of rows, so a tensor may span files."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from llmtrain.checkpoint.state import WEIGHT, NamedState
from llmtrain.distributed.sharding import Box, Piece, Shape
from llmtrain.storage.tensor_files import LazyTensor, read_safetensor


@dataclass(frozen=True)
class WritePlan:
    """The pieces that each rank writes."""

    weights: list[list[Piece]]
    optimizer: list[list[Piece]]
    is_in_parts: bool

    @staticmethod
    def of(state: NamedState, weight_names: list[str], max_file_bytes: float, static_bytes: int) -> "WritePlan":
        """Collective. `static_bytes` is what this rank writes besides tensors."""
        world, shapes = state.sharding.world, state.sharding.shapes
        saved = {name: shapes[name] for name in weight_names}
        trained = {name: spec.shape for name, spec in state.specs.items() if spec.trains}
        is_in_parts = 4 * sum(map(math.prod, saved.values())) > max_file_bytes
        if is_in_parts:
            weights = split_evenly(saved, dict.fromkeys(saved, 4), world.all_gather(static_bytes))
            state_bytes = {name: 4 * len(state.optimizer_slots(name)) for name in trained}
            optimizer = split_evenly(trained, state_bytes, [0] * world.size)
        else:
            weights = [{name: Box.whole(shape) for name, shape in saved.items()}, *[{}] * (world.size - 1)]
            assigned = world.assign({name: math.prod(shape) for name, shape in trained.items()})
            optimizer = [{name: Box.whole(shapes[name]) for name in names} for names in assigned]

        def pieces(boxes: dict[str, Box], slots: Callable[[str], Iterable[str]]) -> list[Piece]:
            return [Piece(name, slot, box) for name, box in boxes.items() for slot in slots(name)]

        return WritePlan(
            [pieces(boxes, lambda _: [WEIGHT]) for boxes in weights],
            [pieces(boxes, state.optimizer_slots) for boxes in optimizer],
            is_in_parts,
        )


def split_evenly(
    shapes: Mapping[str, Shape], bytes_per_element: Mapping[str, int], already_writing: Sequence[int]
) -> list[dict[str, Box]]:
    """Cut the tensors' rows into one run for each rank, so that with `already_writing` all write as many bytes."""
    left = sum(math.prod(shape) * bytes_per_element[name] for name, shape in shapes.items()) + sum(already_writing)
    parts: list[dict[str, Box]] = [{} for _ in already_writing]
    rank, written = 0, already_writing[0]
    for name, shape in shapes.items():
        rest = Box.whole(shape)
        row_bytes = max(rest.right * bytes_per_element[name], 1)
        while True:
            ranks_left = len(parts) - rank
            room = round((left / ranks_left - written) / row_bytes) if ranks_left > 1 else math.inf
            if room >= rest.shape[0]:
                parts[rank][name] = rest
                written += rest.shape[0] * row_bytes
                break
            if (rows := int(room)) > 0:
                parts[rank][name] = rest._replace(bottom=rest.top + rows)
                rest, written = rest._replace(top=rest.top + rows), written + rows * row_bytes
            left, rank = left - written, rank + 1
            written = already_writing[rank]
    return parts


def build_index(shapes: Mapping[str, Shape], pieces_by_file: Mapping[str, Sequence[Piece]]) -> dict[str, Any]:
    """For each tensor, its shape and the files whose rows make it up, in order."""
    files = defaultdict(list)
    for file, pieces in pieces_by_file.items():
        for piece in pieces:
            files[piece.name].append(file)
    return {name: {"shape": shapes[name], "files": files[name]} for name in files}


def open_parts(folder: Path, index: Mapping[str, Any]) -> dict[str, LazyTensor]:
    return {
        name: LazyTensor(tuple(entry["shape"]), torch.float32, partial(_join, name, folder, entry["files"]))
        for name, entry in index.items()
    }


def _join(name: str, folder: Path, files: list[str]) -> torch.Tensor:
    parts = [read_safetensor(folder / file, name) for file in files]
    return torch.cat(parts) if len(parts) > 1 else parts[0]
