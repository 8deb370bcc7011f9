"""What a layout on the mesh needs in memory and in network traffic."""

import math
from collections.abc import Iterator
from dataclasses import replace

from llmtrain.data.batches import BatchLayout
from llmtrain.distributed.mesh import Mesh
from llmtrain.distributed.sharding import Box
from llmtrain.distributed.world import World
from llmtrain.engine.base import Backend, Engine, Traffic, Transfer
from llmtrain.engine.memory import MemoryEstimate
from llmtrain.engine.mesh.engine import MeshEngine
from llmtrain.engine.mesh.holdings import Elements, Holdings, count_elements, heaviest_holdings
from llmtrain.engine.mesh.layouts import check_layout
from llmtrain.engine.mesh.memory import RankMemory
from llmtrain.engine.mesh.partition import Partition
from llmtrain.engine.mesh.transfers import step_transfers
from llmtrain.models.base import LanguageModel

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
        return Mesh(replicate=self.world_size // parallel.devices, rank=rank, expert=parallel.expert, **parallel.sizes)

    def partition(self, model: LanguageModel, rank: int) -> Partition:
        return Partition(model, self.mesh(rank), self.config.parallel.virtual_stages)

    def _even_layout(self, max_micro_batch_size: int) -> BatchLayout:
        """1F1B needs a micro-batch for each stage, and the interleaved schedule a multiple of that."""
        parallel, layout = self.config.parallel, super()._even_layout(max_micro_batch_size)
        multiple = parallel.pipeline if parallel.virtual_stages > 1 else 1
        layout = replace(layout, min_steps=parallel.pipeline, step_multiple=multiple)
        steps = layout.with_batch_size(layout.global_batch_size).accumulation_steps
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

    def estimate_memory(self, model: LanguageModel, layout: BatchLayout) -> MemoryEstimate:
        needs = [self._memory(held, model, layout).estimate() for held in self._holdings(model)]
        return max(needs, key=lambda need: need.total_on(self.device)).with_overhead(model, self.device)

    def gradient_traffic(self, model: LanguageModel, layout: BatchLayout) -> Traffic:
        mesh = self.mesh()
        most = max((self._elements(held) for held in self._holdings(model)), key=lambda elements: elements.trained)
        reduce_scatters = 0 if mesh.fsdp.size == 1 else 1 if mesh.pipeline > 1 else layout.accumulation_steps
        return Traffic(4 * most.trained * reduce_scatters + (4 * most.trained_shard if mesh.replicate > 1 else 0))

    def transfers(self, model: LanguageModel, layout: BatchLayout) -> list[Transfer]:
        held = max(self._holdings(model), key=lambda held: held.block_count)
        return step_transfers(model.config, self.mesh(), self.run_options, layout, held, self._elements(held))

    def busiest_share(self, model: LanguageModel) -> float:
        if self.config.parallel.pipeline == 1:
            return 1.0
        head, layers = model.config.vocab_size / (12 * model.config.hidden_size), model.config.num_layers  # In blocks.
        return max(held.block_count + head * held.has_head for held in self._holdings(model)) / (layers + head)

    def pipeline_bubble(self, layout: BatchLayout) -> float:
        waits = self.config.parallel.pipeline - 1
        return waits / (waits + self.config.parallel.virtual_stages * layout.accumulation_steps)

    def ranks_to_simulate(self, model: LanguageModel) -> list[int]:
        per_stage = self.world_size // self.config.parallel.pipeline
        return [held.stage * per_stage for held in self._holdings(model)]

    def steady_state(self, model: LanguageModel, layout: BatchLayout, rank: int) -> tuple[BatchLayout, int]:
        """A pipeline peaks once it is full and every stage has its gradients."""
        parallel, stage = self.config.parallel, self.mesh(rank).axis("pipeline").rank
        if parallel.pipeline == 1:
            return super().steady_state(model, layout, rank)
        enough = parallel.pipeline + (parallel.pipeline if parallel.virtual_stages > 1 else 1)
        short = replace(layout, accumulation_steps=min(layout.accumulation_steps, enough))
        held = next(held for held in self._holdings(model) if held.stage == stage)
        omitted = layout.accumulation_steps - short.accumulation_steps
        return short, omitted * self._memory(held, model, layout).buffers_per_micro_batch

    def boxes_by_rank(self, model: LanguageModel) -> Iterator[dict[str, list[Box]]]:
        kinds = {name: (spec, model.tensor_parallel_dim(name)) for name, spec in model.specs.items()}
        examples = {kind: name for name, kind in kinds.items()}
        per_stage = self.world_size // self.config.parallel.pipeline
        for rank in range(self.world_size):
            partition = self.partition(model, rank)
            if rank % per_stage == 0:
                names = partition.names
            boxes = {kind: partition.shard(name) for kind, name in examples.items()}
            yield {name: boxes[kinds[name]] for name in names if boxes[kinds[name]]}

    def _holdings(self, model: LanguageModel) -> list[Holdings]:
        return heaviest_holdings(model, self.config.parallel.pipeline, self.config.parallel.virtual_stages)

    def _elements(self, held: Holdings) -> Elements:
        return count_elements(held.everything, self.mesh())

    def _memory(self, held: Holdings, model: LanguageModel, layout: BatchLayout) -> RankMemory:
        return RankMemory(model, held, self.config, self.run_options, layout)
