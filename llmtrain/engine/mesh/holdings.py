"""Counts the parameters that a rank holds. The counts are cached, since `plan` asks about thousands of layouts."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from llmtrain.distributed.mesh import Mesh
from llmtrain.engine.mesh.partition import Partition, StagePlan
from llmtrain.models.base import LanguageModel
from llmtrain.optim.muon import row_ranges
from llmtrain.optim.parameters import ParameterSpec

Parameters = frozenset[tuple[tuple[ParameterSpec, int | None], int]]
"""Each kind of parameter, as its spec and the dimension that tensor parallelism splits, and how many there are."""


@dataclass(frozen=True)
class Holdings:
    """The parameters of one rank of a pipeline, before tensor parallelism and FSDP split them."""

    stage: int
    plans: list[StagePlan]
    everything: Parameters
    block: Parameters
    """Those of its largest block."""
    root: Parameters
    """Those outside the blocks."""
    head: Parameters
    block_count: int

    @property
    def has_head(self) -> bool:
        return self.plans[-1].is_last


class Elements(NamedTuple):
    """Numbers of elements on one rank, with FSDP's padding."""

    total: int
    """Once they are gathered."""
    trained: int
    shard: int
    """While they are sharded."""
    trained_shard: int
    matrix_shard: int
    """Of the trained shard, what Muon would update."""
    largest_matrix: int
    """The most that Muon gathers at once."""


@lru_cache(maxsize=4096)
def count_elements(parameters: Parameters, mesh: Mesh) -> Elements:
    counts, largest = [0] * 5, 0
    for (spec, split), count in parameters:
        shape = [math.ceil(size / mesh.tensor) if dim == split else size for dim, size in enumerate(spec.shape)]
        ranks, is_matrix = mesh.fsdp.size, spec.trains and spec.is_hidden_matrix
        if spec.stacked_matrices:
            shape, ranks = [math.prod(shape[:-1]) // mesh.experts.size, shape[-1]], mesh.expert_fsdp.size
        shard = count * math.ceil(shape[0] / ranks) * math.prod(shape[1:])
        parts = shard * ranks, shard * ranks * spec.trains, shard, shard * spec.trains, shard * is_matrix
        counts = [before + part for before, part in zip(counts, parts, strict=True)]
        if is_matrix:
            largest = max(largest, spec.size // len(row_ranges(spec)))
    return Elements._make([*counts, largest])


_known: WeakKeyDictionary[LanguageModel, dict[tuple[int, int], list[Holdings]]] = WeakKeyDictionary()


def heaviest_holdings(model: LanguageModel, pipeline: int, virtual_stages: int) -> list[Holdings]:
    """Those of the first rank of a pipeline, of the last, and of the first that has the most blocks."""
    known = _known.setdefault(model, {})
    if (pipeline, virtual_stages) not in known:
        ranks = [Partition(model, Mesh(pipeline=pipeline, rank=rank), virtual_stages) for rank in range(pipeline)]
        blocks = [sum(len(plan.blocks) for plan in partition.stages) for partition in ranks]
        stages = sorted({0, blocks.index(max(blocks)), pipeline - 1})
        known[pipeline, virtual_stages] = [_holdings(ranks[stage], blocks[stage]) for stage in stages]
    return known[pipeline, virtual_stages]


def _holdings(partition: Partition, block_count: int) -> Holdings:
    model, held = partition.model, set(partition.names)
    names = {parameter: name for name, parameter in model.parameters_by_name().items() if name in held}

    def names_in(module: nn.Module) -> set[str]:
        return {names[parameter] for parameter in module.parameters() if parameter in names}

    def counted(some: Iterable[str]) -> Parameters:
        return frozenset(Counter((model.specs[name], model.tensor_parallel_dim(name)) for name in some).items())

    blocks = [names_in(unit) for unit in model.sharding_units()]
    largest = max(blocks, key=lambda block: sum(model.specs[name].size for name in block), default=set())
    parts = held, largest, held.difference(*blocks), names_in(model.head_module())
    everything, block, root, head = map(counted, parts)
    return Holdings(partition.mesh.rank, partition.stages, everything, block, root, head, block_count)
