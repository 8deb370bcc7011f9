"""Plain PyTorch: fp32 parameters under autocast, and DistributedDataParallel on several ranks."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from llmtrain.checkpoint.state import WEIGHT
from llmtrain.config.schema import Config
from llmtrain.data.batches import Batch
from llmtrain.distributed.world import World
from llmtrain.engine.base import Engine, LossModule
from llmtrain.models.base import LanguageModel
from llmtrain.optim import optimizer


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
        groups = optimizer.parameter_groups(self._parameters, self.specs, config.optimizer)
        self._optimizer = optimizer.build_optimizer(groups, config.optimizer, world)
        for group in self._optimizer.param_groups:
            self._optimizer.state.update({master: optimizer.fresh_state(master, group) for master in group["params"]})
        self._module = self._wrap(LossModule(model, self._dtype))

    def _wrap(self, module: LossModule) -> nn.Module:
        if self._world.size == 1:
            return module
        wrapped = DistributedDataParallel(module, gradient_as_bucket_view=True, init_sync=False)
        # DDP regroups its buckets after its first pass, which changes the order of its sums. Spend that pass
        # here, or the first step after a resume would round differently from the same step of an unbroken run.
        tokens = torch.zeros(1, 3, dtype=torch.int64, device=self._world.device)
        wrapped(tokens, torch.zeros(1, 2, device=self._world.device)).backward()
        wrapped.zero_grad(set_to_none=False)
        return wrapped

    def backward(self, batches: Sequence[Batch], total_weight: Tensor, scale: float) -> Tensor:
        factor, total = self._loss_factor(total_weight, scale), torch.zeros_like(total_weight)
        for number, batch in enumerate(batches, start=1):
            module = self._module
            with (
                module.no_sync()
                if isinstance(module, DistributedDataParallel) and number < len(batches)
                else nullcontext()
            ):
                loss = module(*batch)
                (loss * factor).backward()
            total += loss.detach()
        return total

    def update(self, rate: float, scale: float) -> Tensor:
        norm = self._prepare_step(rate, scale)
        self._optimizer.step()
        # DDP's gradients are views of its buckets; dropped, they would be allocated a second time.
        self._optimizer.zero_grad(set_to_none=self._world.size == 1)
        return norm

    def _prepare_step(self, rate: float, scale: float) -> Tensor:
        """The fused kernel unscales, clips and skips as it updates, with no wait for the device."""
        for parameter in self._trained:
            if parameter.grad is None:  # As under ZeRO, an unused parameter still decays.
                parameter.grad = torch.zeros_like(parameter)
        norm = gradient_norm([parameter.grad for parameter in self._trained if parameter.grad is not None]) / scale
        excess = ((norm + 1e-6) / self._grad_clip).clamp(min=1.0) if self._grad_clip else torch.ones_like(norm)
        self._optimizer.grad_scale = excess * scale  # type: ignore[attr-defined]
        self._optimizer.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        optimizer.set_lr(self._optimizer, rate)
        return norm

    def read(self, name: str, slot: str) -> Tensor:
        return self._held(name, slot).float()

    def _held(self, name: str, slot: str) -> Tensor:
        parameter = self._parameters[name]
        return parameter.detach() if slot == WEIGHT else self._optimizer.state[parameter][slot]

    def write(self, name: str, slot: str, value: Tensor) -> None:
        self._held(name, slot).copy_(value)


def gradient_norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cuda:
        return nn.utils.get_total_norm(gradients)
    # The CPU's norm adds up a whole tensor in one fp32 sum, which drifts by 1e-3 on a large one; rows are short.
    return torch.cat([gradient.norm(dim=-1).flatten() for gradient in gradients]).double().norm().float()
