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
    """Numbers of elements on one rank once they are gathered, with FSDP's padding."""

    total: int
    trained: int
    trained_matrices: int
    """Of the trained ones, those that Muon would update."""
    largest_matrix: int
    """The largest of these matrices, whole."""


@lru_cache(maxsize=4096)
def count_elements(parameters: Parameters, tensor: int, fsdp: int) -> Elements:
    total = trained = matrices = largest = 0
    for (spec, split), count in parameters:
        shape = [math.ceil(size / tensor) if dim == split else size for dim, size in enumerate(spec.shape)]
        size = count * math.ceil(shape[0] / fsdp) * fsdp * math.prod(shape[1:])
        total, trained = total + size, trained + size * spec.trains
        if spec.trains and spec.is_hidden_matrix:
            matrices, largest = matrices + size, max(largest, spec.size)
    return Elements(total, trained, matrices, largest)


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
