"""Whether a run fits in memory. The estimates come from the backends."""

from bisect import bisect_left
from dataclasses import dataclass, replace

import torch

from llmtrain.config.schema import Config
from llmtrain.data.batches import BatchLayout
from llmtrain.distributed.world import World
from llmtrain.engine import select_backend
from llmtrain.engine.base import Backend
from llmtrain.errors import InputError
from llmtrain.models import build_model
from llmtrain.models.base import LanguageModel
from llmtrain.models.lora import add_adapters
from llmtrain.system.hardware import Memory, gpu_memory, gpu_type, host_memory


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
    gpu_type: str | None = None
    """A key of `hardware.GPUS`, if the type is known."""
    network_gbps: float | None = None
    """The network bandwidth of one node, if it is known."""

    @staticmethod
    def like_this_node(device: torch.device, size: int, ranks_per_node: int) -> "Cluster":
        whole = host_memory()
        host = Memory(whole.total // ranks_per_node, whole.available // ranks_per_node)
        memory = gpu_memory(device) if device.type == "cuda" else host
        return Cluster(device, size, ranks_per_node, memory, host, gpu_type(device))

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


def new_model(config: Config) -> LanguageModel:
    """The run's model on the meta device, as it is before an engine splits it."""
    model = build_model(config.model)
    if config.lora.rank:
        add_adapters(model, config.lora)
    return model


def fits(model: LanguageModel, config: Config, layout: BatchLayout, cluster: Cluster) -> bool:
    need = cluster.backend(config).estimate_memory(model, layout)
    return need.total_on(cluster.device) <= cluster.memory.available and need.offloaded <= cluster.host.available


def largest_micro_batch(model: LanguageModel, config: Config, cluster: Cluster) -> int:
    """The largest micro-batch size that fits, or 0 if not even one sequence does."""
    layout_of = cluster.backend(config).batch_layout
    sizes = range(1, layout_of(config.train.global_batch_size).micro_batch_size + 1)
    largest = bisect_left(sizes, True, key=lambda size: not fits(model, config, layout_of(size), cluster))
    return layout_of(largest).micro_batch_size if largest else 0


def with_checkpointing(config: Config, every: bool | int = True) -> Config:
    return replace(config, train=replace(config.train, gradient_checkpointing=every))


def checkpointing_choices(model: LanguageModel, config: Config, cluster: Cluster) -> list[bool | int]:
    """Off, every second block and every block, unless the architecture has no gradient checkpointing."""
    try:
        model.check_run(cluster.backend(with_checkpointing(config)).run_options)
    except InputError:
        return [False]
    return [False, 2, True]
