"""Plain PyTorch: fp32 parameters under autocast, and DistributedDataParallel on several ranks."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from llmtrain.config.schema import Config
from llmtrain.data.batches import Batch, BatchLayout
from llmtrain.distributed.sharding import Box, LocalShard
from llmtrain.distributed.world import World
from llmtrain.engine.base import Backend, Engine, LossModule
from llmtrain.engine.memory import MemoryEstimate, activation_bytes
from llmtrain.models.base import LanguageModel
from llmtrain.optim import optimizer


class ReplicatedBackend(Backend):
    description = "plain PyTorch"

    def estimate_memory(self, model: LanguageModel, layout: BatchLayout) -> MemoryEstimate:
        step = replicated_memory(self, model, layout)
        # DistributedDataParallel rebuilds its buckets once, and holds them twice while it does.
        return step.with_overhead(model, self.device, at_start=2 * step.gradients if self.world_size > 1 else 0)

    def build_engine(self, model: LanguageModel, layout: BatchLayout, world: World) -> Engine:
        return ReplicatedEngine(model, self.config, world)


def replicated_memory(backend: Backend, model: LanguageModel, layout: BatchLayout) -> MemoryEstimate:
    specs, options, config = model.specs.values(), backend.run_options, backend.config
    trained, frozen = (
        sum(spec.size for spec in specs if spec.trains),
        sum(spec.size for spec in specs if not spec.trains),
    )
    autocast_copy = 2 * trained if options.dtype != torch.float32 and options.checkpoint_every != 1 else 0
    return MemoryEstimate(
        weights=4 * trained + options.dtype.itemsize * frozen + autocast_copy,
        gradients=4 * trained,
        optimizer=optimizer.state_bytes(specs, config.optimizer),
        activations=activation_bytes(model, options, layout.micro_batch_size, residual_itemsize=4),
    )


class ReplicatedEngine(Engine):
    def __init__(self, model: LanguageModel, config: Config, world: World) -> None:
        super().__init__(model, config, world)
        # A frozen matrix needs no master copy. Vectors are small, and in fp32 they keep the norms' inputs in fp32.
        is_frozen_matrix = {name: spec.decays and not spec.trains for name, spec in self.specs.items()}
        model.allocate(world.device, lambda name: self._dtype if is_frozen_matrix[name] else torch.float32)
        for module in model.modules():
            if isinstance(module, nn.Embedding) and module.weight.dtype != torch.float32:
                module.register_forward_hook(lambda _module, _inputs, embedded: embedded.float())
        self._parameters = model.parameters_by_name()
        self._trained = [parameter for parameter in self._parameters.values() if parameter.requires_grad]
        self._optimizer = optimizer.build_with_state(self._parameters, self.specs, config.optimizer)
        self._set_shards({name: LocalShard(one, [Box.whole(one.shape)]) for name, one in self._parameters.items()})
        self._module = self._wrap(LossModule(model, self._dtype))

    def _wrap(self, module: LossModule) -> nn.Module:
        if self._world.size == 1:
            return module
        wrapped = DistributedDataParallel(module, gradient_as_bucket_view=True, init_sync=False)
        # DDP rebuilds its buckets after its first backward pass, which changes the order of its sums. Do that
        # now, or the first step after a resume would round differently from the same step of an unbroken run.
        tokens = torch.zeros(1, 3, dtype=torch.int64, device=self._world.device)
        wrapped(tokens, torch.zeros(1, 2, device=self._world.device)).backward()
        wrapped.zero_grad(set_to_none=False)
        return wrapped

    def _accumulate(self, batches: Sequence[Batch], total_weight: Tensor, loss_scale: float) -> Tensor:
        factor = loss_scale * self._world.size / total_weight  # DDP averages over the ranks, and we want their sum.
        module, total = self._module, torch.zeros_like(total_weight)
        no_sync = module.no_sync if isinstance(module, DistributedDataParallel) else nullcontext
        for number, batch in enumerate(batches, start=1):
            with no_sync() if number < len(batches) else nullcontext():
                loss = module(*batch)
                (loss * factor).backward()
            total += loss.detach()
        return total

    def update(self, lr: float, loss_scale: float) -> Tensor:
        norm = self._prepare_step(lr, loss_scale)
        self._optimizer.step()
        # DDP's gradients are views of its buckets. If they were dropped, they would be allocated a second time.
        self._optimizer.zero_grad(set_to_none=self._world.size == 1)
        return norm

    def _prepare_step(self, lr: float, loss_scale: float) -> Tensor:
        """Configure the optimizer's next step, and return the gradient norm."""
        for parameter in self._trained:
            if parameter.grad is None:  # As in the other engines, an unused parameter still gets weight decay.
                parameter.grad = torch.zeros_like(parameter)
        norm = gradient_norm([parameter.grad for parameter in self._trained if parameter.grad is not None]) / loss_scale
        optimizer.configure_step(self._optimizer, lr, norm, self._grad_clip, loss_scale)
        return norm


def gradient_norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cuda:
        return nn.utils.get_total_norm(gradients)
    # On a CPU, torch adds up a whole tensor in one fp32 sum, which is off by 1e-3 for a large one. Sum by rows.
    return torch.cat([gradient.norm(dim=-1).flatten() for gradient in gradients]).double().norm().float()
