"""Whether a run fits in memory, and which settings would make it fit. The estimates come from the backends."""

from bisect import bisect_left
from dataclasses import dataclass, replace

import torch

from llmtrain.config.schema import Config
from llmtrain.data.batches import BatchLayout
from llmtrain.distributed.world import World
from llmtrain.engine import Alternative, alternatives, select_backend
from llmtrain.engine.base import Backend
from llmtrain.errors import InputError
from llmtrain.models.base import LanguageModel
from llmtrain.system.console import format_bytes
from llmtrain.system.hardware import Memory, gpu_memory, host_memory

_CHECKPOINTING = "train.gradient_checkpointing=true"


@dataclass(frozen=True)
class Cluster:
    """The devices of a job: real ones, or hypothetical ones for `llmtrain plan`."""

    device: torch.device
    size: int
    ranks_per_node: int
    memory: Memory
    """The memory of one device. On a CPU it is the same as `host`."""
    host: Memory
    """One rank's share of its node's memory."""

    @staticmethod
    def like_this_node(device: torch.device, size: int, ranks_per_node: int) -> "Cluster":
        whole = host_memory()
        host = Memory(whole.total // ranks_per_node, whole.available // ranks_per_node)
        return Cluster(device, size, ranks_per_node, gpu_memory(device) if device.type == "cuda" else host, host)

    @staticmethod
    def of(world: World) -> "Cluster":
        """Collective. Every rank is assumed to have as little memory as the smallest."""
        mine = Cluster.like_this_node(world.device, world.size, world.info.local_size)
        memories, hosts = zip(*world.all_gather((mine.memory, mine.host)), strict=True)
        return replace(mine, memory=_smallest(memories), host=_smallest(hosts))

    def backend(self, config: Config) -> Backend:
        return select_backend(config, self.device, self.size)


def _smallest(memories: tuple[Memory, ...]) -> Memory:
    return Memory(min(memory.total for memory in memories), min(memory.available for memory in memories))


def fits(model: LanguageModel, config: Config, layout: BatchLayout, cluster: Cluster) -> bool:
    need = cluster.backend(config).estimate_memory(model, layout)
    return need.total_on(cluster.device) <= cluster.memory.available and need.offloaded <= cluster.host.available


def largest_micro_batch(model: LanguageModel, config: Config, cluster: Cluster) -> int:
    """The largest micro-batch size that fits, or 0 if not even one sequence does."""
    layout_of = cluster.backend(config).batch_layout
    sizes = range(1, layout_of(config.train.global_batch_size).micro_batch_size + 1)
    largest = bisect_left(sizes, True, key=lambda size: not fits(model, config, layout_of(size), cluster))
    return layout_of(largest).micro_batch_size if largest else 0


def cheapest_overrides(model: LanguageModel, config: Config, cluster: Cluster) -> list[str] | None:
    """The cheapest settings that fit. Sharding is tried first, then gradient checkpointing, and offloading last."""
    candidates: list[tuple[Alternative, list[str]]] = [(other, []) for other in alternatives(config)]
    candidates += [(other, [_CHECKPOINTING]) for other in alternatives(_with_checkpointing(config))]
    for other, checkpointing in sorted(candidates, key=lambda candidate: candidate[0].offloads):
        if size := largest_micro_batch(model, other.config, cluster):
            return [f"{other.group}={other.option}", f"train.micro_batch_size={size}", *checkpointing]
    return None


def _with_checkpointing(config: Config) -> Config:
    return replace(config, train=replace(config.train, gradient_checkpointing=True))


def advice(model: LanguageModel, config: Config, cluster: Cluster) -> str:
    """Say what makes the run fit on these devices, or else how many devices it takes."""
    if overrides := cheapest_overrides(model, config, cluster):
        return f"It should fit with: {' '.join(overrides)}"
    sharded = [other for other in alternatives(_with_checkpointing(config)) if not other.offloads][-1]
    for size in (cluster.size << doublings for doublings in range(1, 12)):
        if largest_micro_batch(model, sharded.config, replace(cluster, size=size)):
            return (
                f"Use a smaller model or data.seq_len, or {size} devices with this much memory each, with "
                f"{sharded.group}={sharded.option} {_CHECKPOINTING}."
            )
    return "Use a smaller model or data.seq_len, or larger devices."


def advice_after_oom(model: LanguageModel, config: Config, layout: BatchLayout, cluster: Cluster) -> str:
    """The estimate was too low, so advise as if there were clearly less memory than it asked for."""
    estimate = cluster.backend(config).estimate_memory(model, layout).total_on(cluster.device)
    less = replace(cluster.memory, available=min(cluster.memory.available, int(0.85 * estimate)))
    return advice(model, config, replace(cluster, memory=less))


def refuse_if_too_large(model: LanguageModel, config: Config, layout: BatchLayout, cluster: Cluster) -> None:
    need, device = cluster.backend(config).estimate_memory(model, layout), cluster.device
    parts = ", ".join(f"{part} {format_bytes(size)}" for part, size in vars(need).items() if size)
    for needed, available, where in (
        (need.total_on(device), cluster.memory.available, "GPU memory" if device.type == "cuda" else "memory"),
        (need.offloaded, cluster.host.available, "host memory"),
    ):
        if needed > available:
            parameters = sum(spec.size for spec in model.specs.values())
            each = f" on each of {cluster.size} ranks" if cluster.size > 1 else ""
            raise InputError(
                f"{parameters:,} parameters need about {format_bytes(needed)} of {where}{each} "
                f"({parts}), and {format_bytes(available)} is available.\n"
                f"{advice(model, config, cluster)}\n"
                "To try the recipe here, add +debug=tiny. To start regardless, set train.memory_check=false."
            )
