"""Ranks the layouts that fit by their estimated step time, each with its best micro-batch and checkpointing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from llmtrain.config.schema import Config
from llmtrain.data.batches import BatchLayout
from llmtrain.engine import Alternative, alternatives, mesh_alternatives
from llmtrain.engine.base import Backend
from llmtrain.models.base import LanguageModel
from llmtrain.sizing.memory import Cluster, checkpointing_choices, fits, with_checkpointing
from llmtrain.sizing.speed import CostModel, StepCost

_MEMORY_TO_FILL = 0.9  # The rest is for the allocator's fragmentation and the communication library's buffers.
_MODEL_PARALLEL_LAYOUTS = 8
_MAX_MICRO_BATCH_TOKENS = 32768


@dataclass(frozen=True)
class Candidate:
    alternative: Alternative
    backend: Backend
    """Its config has the gradient checkpointing."""
    layout: BatchLayout
    cost: StepCost


def fastest_layouts(model: LanguageModel, config: Config, cluster: Cluster, sizes: list[int]) -> list[Candidate]:
    """Each backend and plain sharding if they fit, and the fastest layouts with model parallelism.

    Each uses one of `sizes` as its number of devices. They leave some memory free, unless none can.
    """
    layouts = [
        (one, size) for size in sizes for one in (*alternatives(config), *mesh_alternatives(config, model, size))
    ]
    plain = [layout for layout in layouts if _kind(layout[0]).ranks == (1, 1, 1)]
    split = [layout for layout in layouts if _kind(layout[0]).ranks != (1, 1, 1)]
    for share in (_MEMORY_TO_FILL, 1):
        room = replace(cluster.memory, available=int(share * cluster.memory.available))
        search = _Search(model, config, replace(cluster, memory=room))
        if found := [*search.fastest(plain, len(plain)), *search.fastest(split, _MODEL_PARALLEL_LAYOUTS)]:
            return sorted(found, key=lambda candidate: candidate.cost.seconds)
    return []


class _Kind(NamedTuple):
    """Of the layouts that differ only in their replicas, devices or interleaving, only the fastest is listed."""

    option: str
    is_on_mesh: bool
    ranks: tuple[int, int, int]


def _kind(alternative: Alternative) -> _Kind:
    parallel = alternative.config.parallel
    return _Kind(alternative.option, parallel.devices > 1, (parallel.tensor, parallel.context, parallel.pipeline))


def device_counts(config: Config, cluster: Cluster) -> list[int]:
    """All devices, and fewer whole nodes where that gives a rounder number or one device for each sequence."""
    size = cluster.size
    counts = {size - size % (1 << power) for power in range(size.bit_length())}
    counts.add(min(size, config.train.global_batch_size))
    per_node = cluster.ranks_per_node
    return sorted(
        (count for count in counts if count == size or count < per_node or count % per_node == 0), reverse=True
    )


class _Search:
    def __init__(self, model: LanguageModel, config: Config, cluster: Cluster) -> None:
        self._model, self._cluster, self._costs = model, cluster, CostModel.of(model, config, cluster)
        self._checkpointing = checkpointing_choices(model, config, cluster)

    def fastest(self, layouts: list[tuple[Alternative, int]], count: int) -> list[Candidate]:
        """No layout is faster than with unlimited memory, so only those that this puts in front need a closer look."""
        queue: list[tuple[float, int, Candidate | None]] = [
            (min(candidate.cost.seconds for candidate in self._variants(*layout, False)), number, None)
            for number, layout in enumerate(layouts)
        ]
        heapify(queue)
        found: dict[_Kind, Candidate] = {}
        while queue and len(found) < count:
            _, number, candidate = heappop(queue)
            if (kind := _kind(layouts[number][0])) in found:
                continue
            if candidate:
                found[kind] = candidate
            elif best := self._best_that_fits(*layouts[number]):
                heappush(queue, (best.cost.seconds, number, best))
        return list(found.values())

    def _best_that_fits(self, alternative: Alternative, devices: int) -> Candidate | None:
        cluster, leanest = (
            replace(self._cluster, size=devices),
            with_checkpointing(alternative.config, self._checkpointing[-1]),
        )
        if not fits(self._model, leanest, cluster.backend(leanest).batch_layout(1), cluster):
            return None
        variants = [one for every in self._checkpointing for one in self._variants(alternative, devices, every)]
        variants.sort(key=lambda one: one.cost.seconds)
        return next((one for one in variants if fits(self._model, one.backend.config, one.layout, cluster)), None)

    def _variants(self, alternative: Alternative, devices: int, checkpointing: bool | int) -> Iterator[Candidate]:
        backend = replace(self._cluster, size=devices).backend(with_checkpointing(alternative.config, checkpointing))
        mesh = backend.mesh()
        size = max(_MAX_MICRO_BATCH_TOKENS * mesh.tensor * mesh.context // backend.config.data.seq_len, 1)
        while size:
            size = backend.batch_layout(size).micro_batch_size
            layout = backend.batch_layout(size)  # This is what a run that is given the size does.
            yield Candidate(alternative, backend, layout, self._costs.of_step(backend, layout))
            size //= 2
