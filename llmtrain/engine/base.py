"""What the loop asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from llmtrain.config.schema import Config
from llmtrain.data.batches import Batch
from llmtrain.distributed.world import World
from llmtrain.models.base import LanguageModel
from llmtrain.optim import optimizer
from llmtrain.system.hardware import DTYPES


class LossModule(nn.Module):
    """A module whose forward pass is the loss, which is what DistributedDataParallel and DeepSpeed wrap."""

    def __init__(self, model: LanguageModel, autocast: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.autocast = autocast

    def forward(self, tokens: Tensor, weights: Tensor, segments: Tensor | None = None) -> Tensor:
        with torch.autocast(tokens.device.type, self.autocast, enabled=self.autocast != torch.float32):
            return self.model.loss(tokens, weights, segments)


class Engine(ABC):
    """Also a `checkpoint.state.NamedState`. Every method is collective."""

    _module: nn.Module
    _optimizer: torch.optim.Optimizer

    def __init__(self, model: LanguageModel, config: Config, world: World) -> None:
        self._model, self.specs = model, model.specs
        self._world = world
        self._dtype = DTYPES[config.train.precision]
        self._grad_clip = config.train.grad_clip
        self._optimizer_config = config.optimizer

    @abstractmethod
    def backward(self, batches: Sequence[Batch], total_weight: Tensor, scale: float) -> Tensor:
        """Make the gradient of `scale` times the step's loss. Returns this rank's weighted sum of token losses."""

    @abstractmethod
    def update(self, rate: float, scale: float) -> Tensor:
        """Unscale, clip and apply the gradient, unless it is not finite. Returns its norm before clipping."""

    @abstractmethod
    def read(self, name: str, slot: str) -> Tensor: ...

    @abstractmethod
    def write(self, name: str, slot: str, value: Tensor) -> None: ...

    def weighted_loss(self, batch: Batch, *, with_dropout: bool = False) -> Tensor:
        """For validation: no gradient, and no second compilation."""
        self._module.eval()
        self._model.train(with_dropout)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            loss = self._module(*batch)
        self._module.train()
        return loss

    def optimizer_slots(self, name: str) -> tuple[str, ...]:
        return optimizer.state_slots(self.specs[name], self._optimizer_config)

    def count_updates(self) -> int:
        return optimizer.count_updates(self._optimizer)

    def set_updates(self, updates: int) -> None:
        optimizer.set_updates(self._optimizer, updates)

    def close(self) -> None:  # noqa: B027
        """Let go of whatever would keep the model alive into the next job of a sweep."""

    def _loss_factor(self, total_weight: Tensor, scale: float) -> Tensor:
        """One divisor for the whole step, so no split can change the gradient. Back ends average over ranks."""
        return scale * self._world.size / total_weight
