"""Which part of a model each rank of a mesh holds. This is plain arithmetic, with no process group."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from torch import nn

from llmtrain.distributed.mesh import Mesh
from llmtrain.distributed.sharding import Box, Shape
from llmtrain.models.base import LanguageModel
from llmtrain.models.block_model import BlockModel
from llmtrain.models.parallel import Group


@dataclass(frozen=True)
class StagePlan:
    index: int
    count: int
    blocks: range

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1

    def modules(self, model: BlockModel) -> list[nn.Module]:
        before, after = model.modules_before_blocks(), model.modules_after_blocks()
        blocks = model.repeated_blocks()[self.blocks.start : self.blocks.stop]
        return [*(before if self.is_first else []), *blocks, *(after if self.is_last else [])]


@dataclass(frozen=True)
class Partition:
    """The pipeline gives a rank some layers, tensor parallelism a slice of each, and FSDP some rows of that slice."""

    model: LanguageModel
    """Its parameters must still be whole when `names` is first read."""
    mesh: Mesh
    virtual_stages: int = 1

    @cached_property
    def stages(self) -> list[StagePlan]:
        """This rank's pipeline stages. The last stage gets fewer blocks, since it also has the head."""
        config, pipeline = self.model.config, self.mesh.axis("pipeline")
        count, layers = pipeline.size * self.virtual_stages, config.num_layers
        head = config.vocab_size / (12 * config.hidden_size)  # Its cost in blocks, which have about 12 square matrices.
        edges = [0]
        for index in range(1, count):
            even = round((layers + head) * index / count)
            edges.append(min(max(even, edges[-1] + 1), layers - (count - index)))
        stages = [StagePlan(index, count, range(*span)) for index, span in enumerate(pairwise([*edges, layers]))]
        return stages[pipeline.rank :: pipeline.size]

    @cached_property
    def names(self) -> list[str]:
        """The parameters that this rank holds a part of. A tied one is in both the first and the last stage."""
        if self.mesh.pipeline == 1:
            return list(self.model.specs)
        assert isinstance(self.model, BlockModel)
        modules = [module for stage in self.stages for module in stage.modules(self.model)]
        held = {parameter for module in modules for parameter in module.parameters()}
        return [name for name, parameter in self.model.parameters_by_name().items() if parameter in held]

    def is_split(self, name: str) -> bool:
        """Whether tensor parallelism splits the parameter. Otherwise each of its ranks has a copy."""
        return self.mesh.tensor > 1 and (self.is_experts(name) or self.model.tensor_parallel_dim(name) is not None)

    def is_experts(self, name: str) -> bool:
        return bool(self.model.specs[name].stacked_matrices)

    def sliced_shape(self, name: str) -> Shape:
        """The shape that FSDP gets. Experts become one matrix, so that their rows can go round any number of ranks."""
        shape = self.model.specs[name].shape
        if self.is_experts(name):
            return self._slice(name).shape
        return self._slice(name).shape[: len(shape)] if self.is_split(name) else shape

    def shard(self, name: str) -> list[Box]:
        """FSDP gives the first ranks equal numbers of rows, so the last ones may get fewer or none."""
        box, shape = self._slice(name), self.model.specs[name].shape
        rank, size = self.mesh.expert_fsdp if self.is_experts(name) else self.mesh.fsdp
        rows = math.ceil(box.shape[0] / size)
        top = min(box.top + rank * rows, box.bottom)
        bottom = min(top + rows, box.bottom)
        if self.is_experts(name):
            return Box.covering(shape, top * shape[-1], bottom * shape[-1])
        return [box._replace(top=top, bottom=bottom)] if top < bottom else []

    def _slice(self, name: str) -> Box:
        """What tensor and expert parallelism leave this rank."""
        shape, group = self.model.specs[name].shape, Group(*self.mesh.axis("tensor"))
        if self.is_experts(name):
            rows = Group(*self.mesh.experts).span(math.prod(shape[:-1]))
            return Box(rows.start, rows.stop, 0, shape[-1])
        box = Box.whole(shape)
        if not self.is_split(name):
            return box
        if self.model.tensor_parallel_dim(name) == 0:
            rows = group.span(box.bottom)
            return box._replace(top=rows.start, bottom=rows.stop)
        columns = group.span(box.right)
        return box._replace(left=columns.start, right=columns.stop)
