"""What a layout on the mesh needs in memory and in network traffic."""

import math
from dataclasses import replace

from llmtrain.data.batches import BatchLayout
from llmtrain.distributed.mesh import Mesh
from llmtrain.distributed.world import World
from llmtrain.engine.base import Backend, Engine, Traffic
from llmtrain.engine.memory import MemoryEstimate, activation_bytes
from llmtrain.engine.mesh.engine import MeshEngine
from llmtrain.engine.mesh.layouts import check_layout
from llmtrain.engine.mesh.partition import Partition
from llmtrain.models.base import LanguageModel
from llmtrain.optim.optimizer import state_slots

_MICRO_BATCHES_PER_STAGE = 4  # With this many, the pipeline's bubble is at most a fifth of the step.


class MeshBackend(Backend):
    @property
    def description(self) -> str:
        return " ".join(self.config.parallel.overrides())

    @property
    def shards_weights(self) -> bool:
        return True

    def mesh(self, rank: int = 0) -> Mesh:
        parallel = self.config.parallel
        return Mesh(replicate=self.world_size // parallel.devices, rank=rank, **parallel.sizes)

    def partition(self, model: LanguageModel, rank: int) -> Partition:
        return Partition(model, self.mesh(rank), self.config.parallel.virtual_stages)

    def batch_layout(self, max_micro_batch_size: int) -> BatchLayout:
        """1F1B needs a micro-batch for each stage, and the interleaved schedule a multiple of that."""
        parallel, layout = self.config.parallel, super().batch_layout(max_micro_batch_size)
        steps = max(layout.accumulation_steps, parallel.pipeline)
        if parallel.virtual_stages > 1:
            steps += -steps % parallel.pipeline
        size = math.ceil(layout.global_batch_size / (layout.data_parallel_size * steps))
        return replace(layout, accumulation_steps=steps, micro_batch_size=size)

    def preferred_micro_batch_size(self, tokens_per_rank: int) -> int:
        parallel, mesh = self.config.parallel, self.mesh()
        size = super().preferred_micro_batch_size(tokens_per_rank * parallel.tensor * parallel.context)
        if parallel.pipeline == 1:
            return size
        per_rank = self.config.train.global_batch_size // mesh.data_parallel.size
        return max(min(size, per_rank // (_MICRO_BATCHES_PER_STAGE * parallel.pipeline)), 1)

    def check_model(self, model: LanguageModel) -> None:
        check_layout(self.config.parallel, model, self.world_size)

    def build_engine(self, model: LanguageModel, layout: BatchLayout, world: World) -> Engine:
        return MeshEngine(self.partition(model, world.rank), self.config, layout, world)

    def gradient_traffic(self, model: LanguageModel, layout: BatchLayout) -> Traffic:
        partition, mesh = self.partition(model, 0), self.mesh()
        trained = sum(math.prod(partition.sliced_shape(name)) for name in partition.names if model.specs[name].trains)
        reduce_scatters = 0 if mesh.fsdp.size == 1 else 1 if mesh.pipeline > 1 else layout.accumulation_steps
        return Traffic(4 * trained * reduce_scatters + (4 * trained // mesh.fsdp.size if mesh.replicate > 1 else 0))

    def estimate_memory(self, model: LanguageModel, layout: BatchLayout) -> MemoryEstimate:
        partition, mesh, options = self.partition(model, 0), self.mesh(), self.run_options
        shards = {name: math.prod(partition.shard(name).shape) for name in partition.names}
        trained = {name: size for name, size in shards.items() if model.specs[name].trains}
        state = sum(4 * size * len(state_slots(model.specs[n], self.config.optimizer)) for n, size in trained.items())
        activations = activation_bytes(model, options, layout.micro_batch_size, options.dtype.itemsize)
        step = MemoryEstimate(
            4 * sum(shards.values()), 4 * sum(trained.values()), state, activations // (mesh.tensor * mesh.context)
        )
        return step.with_overhead(model, self.device)
