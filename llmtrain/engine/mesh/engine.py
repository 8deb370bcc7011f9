"""Trains a model that is spread over a device mesh. FSDP keeps fp32 master weights and gathers compute copies."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from llmtrain.config.schema import Config
from llmtrain.data.batches import Batch, BatchLayout
from llmtrain.distributed.sharding import LocalShard
from llmtrain.distributed.world import World
from llmtrain.engine.base import Engine, LossModule
from llmtrain.engine.mesh.groups import process_groups
from llmtrain.engine.mesh.partition import Partition
from llmtrain.engine.mesh.pipeline import Pipeline, Stage, stack_padded
from llmtrain.engine.replicated import gradient_norm
from llmtrain.models.base import LanguageModel
from llmtrain.models.block_model import BlockModel
from llmtrain.optim import optimizer

Slots = dict[str, list[tuple[nn.Module, str]]]
"""For each parameter, the modules that have it and their attributes for it. A tied parameter has several."""


class MeshEngine(Engine):
    def __init__(self, partition: Partition, config: Config, layout: BatchLayout, world: World) -> None:
        model, mesh = partition.model, partition.mesh
        super().__init__(model, config, world)
        self._partition, self._mesh, self._groups = partition, mesh, process_groups(mesh, world.device.type)
        self._counts_batch = mesh.axis("pipeline", "context", "tensor").rank == 0
        self._is_tied = {name: len(slots) > 1 for name, slots in _slots(model.modules(), model).items()}

        self._roots: list[Any] = [LossModule(model, autocast=torch.float32)]
        if mesh.pipeline > 1:
            assert isinstance(model, BlockModel)
            self._roots = [Stage(model, plan) for plan in partition.stages]
        self._module = nn.ModuleList(self._roots)
        slots = _slots(self._module.modules(), model)
        self._split_tensors(slots)
        self._experts = {places[0][0] for name, places in slots.items() if partition.is_experts(name)}
        self._units = [unit for root in self._roots for unit in self._fully_shard(root)]
        self._parameters = {name: getattr(*places[0]) for name, places in slots.items()}

        # The optimizer works on the local shards as plain tensors. A parameter of another stage is an empty one.
        masters = {name: torch.empty(0, device=world.device) for name in self.specs}
        masters |= {name: parameter.detach().to_local() for name, parameter in self._parameters.items()}
        self._optimizer = optimizer.build_with_state(masters, self.specs, config.optimizer)
        boxes = {name: partition.shard(name) if master.numel() else [] for name, master in masters.items()}
        self._set_shards({name: LocalShard(master, boxes[name]) for name, master in masters.items()})
        self._trained = {name: master for name, master in masters.items() if self.specs[name].trains}

        self._pipelines = self._build_pipelines(config.data.seq_len, layout) if mesh.pipeline > 1 else None

    def _split_tensors(self, slots: Slots) -> None:
        """Shrink each parameter, still on the meta device, to this tensor-parallel rank's slice."""
        for name, places in slots.items():
            trains = self.specs[name].trains
            dtype = torch.float32 if trains else self._dtype  # A frozen parameter needs no master copy.
            sliced = nn.Parameter(torch.empty(self._partition.sliced_shape(name), dtype=dtype, device="meta"), trains)
            for module, attribute in places:
                setattr(module, attribute, sliced)
        self._model.parallelize(self._groups.model_parallel)

    def _fully_shard(self, root: nn.Module) -> list[Any]:
        """Shard each block as one unit, and the rest as the root's. Then allocate this rank's shards."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        # The warning is about modifying such an output in place, which no model of ours does.
        if isinstance(self._model, BlockModel):
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        # Casting the inputs would round the loss weights and the rotary tables.
        precision = MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False)
        # A pipeline would gather each block once per micro-batch, so it keeps its stage gathered for the whole step.
        reshards = self._mesh.pipeline == 1 and self._mesh.fsdp.size > 1
        inside = set(root.modules())
        blocks = [block for block in self._model.sharding_units() if block in inside]
        # With expert parallelism, fewer ranks shard each expert, so the experts are units of their own.
        experts = [module for module in root.modules() if module in self._experts and self._mesh.expert > 1]
        units: list[Any] = [*experts, *blocks, root]
        stay_gathered = [root, *self._model.repeated_blocks()[-1:]]  # The backward pass begins with these.
        for unit in units:
            frees_weights = reshards and unit not in stay_gathered
            options: dict[str, Any] = {"mp_policy": precision, "reshard_after_forward": frees_weights}
            fully_shard(unit, mesh=self._groups.expert_fsdp if unit in experts else self._groups.fsdp, **options)
            unit.set_gradient_divide_factor(1.0)  # Sum the gradients, since the loss is already divided by the tokens.
            unit.set_force_sum_reduction_for_comms(True)
            if hasattr(unit, "set_reduce_scatter_unused_params") and not isinstance(self._model, BlockModel):
                unit.set_reduce_scatter_unused_params(True)  # Ranks may use different parameters, such as experts.
        device = self._world.device
        root._apply(lambda tensor: torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device))
        return units

    def _build_pipelines(self, seq_len: int, layout: BatchLayout) -> tuple[Pipeline, Pipeline]:
        """One for training, and a short one for evaluation, which has any number of micro-batches."""
        shape = layout.micro_batch_size, seq_len
        return self._pipeline(shape, layout.accumulation_steps, trains=True), self._pipeline(shape, self._mesh.pipeline)

    def _pipeline(self, shape: Sequence[int], micro_batches: int, **options: Any) -> Pipeline:
        """`shape` is that of one micro-batch's input ids."""
        assert isinstance(self._model, BlockModel)
        own = shape[0], -(-shape[1] // (self._mesh.context * self._mesh.tensor)), self._model.config.hidden_size
        state = self._model.state_like(torch.empty(own, dtype=self._dtype, device="meta", requires_grad=True))
        return Pipeline(self._roots, self._groups.pipeline, self._world.device, state, micro_batches, **options)

    def _accumulate(self, batches: Sequence[Batch], total_weight: Tensor, loss_scale: float) -> Tensor:
        factor = loss_scale / total_weight
        if self._pipelines:
            self._pipelines = self._pipelines[0].resized(len(batches)), self._pipelines[1]
            return self._counted_once(self._pipelines[0].run(batches, factor))
        root, total = self._roots[0], torch.zeros_like(total_weight)
        for number, batch in enumerate(batches, start=1):
            root.set_requires_all_reduce(number == len(batches))  # The replicas add up their gradients once a step.
            loss = root(*batch)
            (loss * factor).backward()
            total += loss.detach()
        return self._counted_once(total)

    def _counted_once(self, loss: Tensor) -> Tensor:
        """All tensor-parallel ranks compute the same loss."""
        return loss if self._mesh.axis("tensor").rank == 0 else torch.zeros_like(loss)

    def _evaluation_losses(self, batches: Iterator[Batch]) -> Iterator[Tensor]:
        if self._pipelines:
            while group := list(islice(batches, self._pipelines[1].micro_batches)):
                yield self._counted_once(self._pipelines[1].run(group))
        else:
            yield from (self._counted_once(self._roots[0](*batch)) for batch in batches)

    def _scores(self, batches: Iterator[tuple[Tensor, Tensor]]) -> Iterator[Tensor]:
        is_counted = self._mesh.axis("context", "tensor").rank == 0
        while group := list(islice(batches, self._mesh.pipeline)):
            if self._pipelines:
                input_ids, queries = (stack_padded(part, self._mesh.pipeline) for part in zip(*group, strict=True))
                pipeline = self._pipeline(input_ids.shape[1:], len(input_ids), output_shape=queries.shape[1:])
                scores = pipeline.score(input_ids, queries)
            else:
                scores = self._roots[0](group[0][0], queries=group[0][1])[None]
            for padded, (_, asked) in zip(scores, group, strict=False):
                yield padded[: len(asked), : asked.shape[1]] * is_counted

    @contextmanager
    def _evaluating(self, with_dropout: bool = False) -> Iterator[None]:
        with super()._evaluating(with_dropout):
            yield
            for unit in self._units:  # No backward pass follows, which would free the gathered weights.
                unit.reshard()

    @torch.no_grad()
    def update(self, lr: float, loss_scale: float) -> Tensor:
        gradients = self._complete_gradients()
        counted = [gradient for name, gradient in gradients.items() if self._counts_gradient(name)]
        local = gradient_norm(counted) if counted else torch.zeros((), device=self._world.device)
        norm = self._world.all_reduce(local.double().square()).sqrt().float() / loss_scale
        optimizer.configure_step(self._optimizer, lr, norm, self._grad_clip, loss_scale)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def _complete_gradients(self) -> dict[str, Tensor]:
        """Move FSDP's gradients to the masters, add up those that other ranks have parts of, and return them."""
        gradients = {}
        for name, master in self._trained.items():
            parameter = self._parameters.get(name)
            if parameter is None or parameter.grad is None:
                master.grad = torch.zeros_like(master)
            else:
                master.grad, parameter.grad = parameter.grad.to_local(), None
            if master.numel():
                gradients[name] = master.grad
        # Each tensor-parallel rank has a copy of these parameters, and sees only a part of their use.
        copied = [gradient for name, gradient in gradients.items() if not self._partition.is_split(name)]
        if self._mesh.tensor > 1 and copied:
            flat = torch.cat([gradient.flatten() for gradient in copied])
            dist.all_reduce(flat, group=self._groups.tensor)
            for gradient, total in zip(copied, flat.split([gradient.numel() for gradient in copied]), strict=True):
                gradient.copy_(total.view_as(gradient))
        # A tied embedding and head are on the first and the last stage.
        for name, gradient in gradients.items():
            if self._mesh.pipeline > 1 and self._is_tied[name]:
                dist.all_reduce(gradient, group=self._groups.pipeline_ends)
        return gradients

    def _counts_gradient(self, name: str) -> bool:
        """Whether this rank is the one of a shard's holders that adds it to the gradient norm."""
        copied_along = ["replicate"]
        if not self._partition.is_split(name):
            copied_along.append("tensor")
        if self._is_tied[name]:
            copied_along.append("pipeline")
        return self._mesh.axis(*copied_along).rank == 0


def _slots(modules: Iterable[nn.Module], model: LanguageModel) -> Slots:
    names = {parameter: name for name, parameter in model.parameters_by_name().items()}
    slots: Slots = defaultdict(list)
    for module in modules:
        for attribute, parameter in module.named_parameters(recurse=False):
            slots[names[parameter]].append((module, attribute))
    return slots
