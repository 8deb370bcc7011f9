"""Refuses a run that does not fit in memory, and says which overrides would make it fit."""

from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cached_property

from llmtrain.config.schema import Config
from llmtrain.data.batches import BatchLayout
from llmtrain.engine import Alternative, alternatives, mesh_alternatives, on_mesh
from llmtrain.errors import InputError
from llmtrain.models.base import LanguageModel
from llmtrain.sizing.memory import (
    Cluster,
    checkpointing_choices,
    fits,
    largest_micro_batch,
    new_model,
    with_checkpointing,
)
from llmtrain.sizing.ranking import Candidate, device_counts, fastest_layouts
from llmtrain.system.console import format_bytes


@dataclass(frozen=True)
class Advisor:
    """All its overrides are meant to be appended to the command that gave `config`."""

    model: LanguageModel
    config: Config
    cluster: Cluster
    typed_keys: Container[str]

    def refuse_unsuitable_layout(self) -> None:
        """The backend suggests the nearest layout that works, but it knows nothing about memory."""
        try:
            self.cluster.backend(self.config).check_model(self.model)
        except InputError as error:
            advice = "No layout fits in the memory of these devices. To try the recipe here, add +debug=tiny."
            if self._fastest:
                advice = f"The fastest layout that fits in memory: {' '.join(self.overrides_for(self._fastest[0]))}"
            raise InputError(f"{error}\n{advice}") from None

    def refuse_if_too_large(self, layout: BatchLayout) -> None:
        cluster = self.cluster
        need, device = cluster.backend(self.config).estimate_memory(self.model, layout), cluster.device
        parts = ", ".join(f"{part} {format_bytes(size)}" for part, size in vars(need).items() if size)
        for needed, available, where in (
            (need.total_on(device), cluster.memory.available, "GPU memory" if device.type == "cuda" else "memory"),
            (need.offloaded, cluster.host.available, "host memory"),
        ):
            if needed > available:
                parameters = sum(spec.size for spec in self.model.specs.values())
                each = f" on each of {cluster.size} ranks" if cluster.size > 1 else ""
                raise InputError(
                    f"{parameters:,} parameters need about {format_bytes(needed)} of {where}{each} "
                    f"({parts}), and {format_bytes(available)} is available.\n"
                    f"{self.advice()}\n"
                    "To try the recipe here, add +debug=tiny. To start regardless, set train.memory_check=false."
                )

    def advice(self) -> str:
        """Say what makes the run fit on these devices, or else how many devices it takes."""
        if overrides := self.cheapest_overrides:
            fastest = self._fastest[0] if self._fastest else None
            other = self.overrides_for(fastest) if fastest and _is_mesh(fastest.alternative) else overrides
            faster = f"\nThe layout that is estimated to be fastest: {' '.join(other)}" if other != overrides else ""
            return f"It should fit with: {' '.join(overrides)}{faster}"
        for size in (self.cluster.size << doublings for doublings in range(1, 12)):
            if overrides := self._leanest_on(replace(self.cluster, size=size)):
                return (
                    f"Use a smaller model or data.seq_len, or {size} devices with this much memory each, with "
                    f"{' '.join(overrides)}"
                )
        return "Use a smaller model or data.seq_len, or larger devices."

    def advice_after_oom(self, layout: BatchLayout) -> str:
        """The estimate was too low, so advise as if there were clearly less memory than it asked for."""
        cluster = self.cluster
        estimate = cluster.backend(self.config).estimate_memory(self.model, layout).total_on(cluster.device)
        less = replace(cluster.memory, available=min(cluster.memory.available, int(0.85 * estimate)))
        return replace(self, model=new_model(self.config), cluster=replace(cluster, memory=less)).advice()

    @cached_property
    def cheapest_overrides(self) -> list[str] | None:
        """The least change that fits: sharding, then gradient checkpointing, then a mesh layout, and offloading last.

        A run that has a mesh layout first tries a smaller micro-batch, and then the other layouts.
        """
        config = self.config
        others = [*alternatives(config), *alternatives(self._leanest_config)]
        own = [on_mesh(config, config.parallel)] if config.parallel.devices > 1 else []
        fitting = self._first_that_fits(own or [other for other in others if not other.offloads])
        if not fitting and (ranked := [one for one in self._fastest if not one.alternative.offloads]):
            return self.overrides_for(ranked[0])
        return fitting or self._first_that_fits(sorted(others, key=lambda other: other.offloads))

    def ranking(self) -> list[Candidate]:
        """The fastest layouts that fit, including those that leave some devices idle."""
        sizes = device_counts(self.config, self.cluster)
        return fastest_layouts(self.model, self.config, self.cluster, sizes) if len(sizes) > 1 else self._fastest

    def overrides_for(self, candidate: Candidate) -> list[str]:
        chosen, devices = replace(candidate.alternative, config=candidate.backend.config), candidate.backend.world_size
        is_part_of_a_node = devices < self.cluster.ranks_per_node
        return (
            self._overrides(chosen, candidate.layout.micro_batch_size) + [f"run.devices={devices}"] * is_part_of_a_node
        )

    @cached_property
    def _fastest(self) -> list[Candidate]:
        return fastest_layouts(self.model, self.config, self.cluster, [self.cluster.size])

    @cached_property
    def _leanest_config(self) -> Config:
        return with_checkpointing(self.config, checkpointing_choices(self.model, self.config, self.cluster)[-1])

    def _first_that_fits(self, others: list[Alternative]) -> list[str] | None:
        for other in others:
            if size := largest_micro_batch(self.model, other.config, self.cluster):
                return self._overrides(other, size)
        return None

    def _leanest_on(self, cluster: Cluster) -> list[str] | None:
        """Try full sharding, and then the layouts that have no replicas."""
        sharded = [other for other in alternatives(self._leanest_config) if not other.offloads][-1]
        meshes = mesh_alternatives(self._leanest_config, self.model, cluster.size)
        for other in (sharded, *(mesh for mesh in meshes if mesh.config.parallel.devices == cluster.size)):
            if fits(self.model, other.config, cluster.backend(other.config).batch_layout(1), cluster):
                return self._overrides(other, 1)
        return None

    def _overrides(self, other: Alternative, micro_batch_size: int) -> list[str]:
        found = [*other.overrides(self.config, self.typed_keys), f"train.micro_batch_size={micro_batch_size}"]
        if (every := other.config.train.gradient_checkpointing) or self.config.train.gradient_checkpointing:
            found.append(f"train.gradient_checkpointing={str(every).lower()}")
        return found


def _is_mesh(alternative: Alternative) -> bool:
    return alternative.config.parallel.devices > 1
