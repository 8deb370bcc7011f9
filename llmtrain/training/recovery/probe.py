"""The loss on one fixed batch of training data, which tells a worse model from harder batches."""

from dataclasses import dataclass, field

import torch

from llmtrain.data.batches import Batch
from llmtrain.distributed.world import World
from llmtrain.engine.base import Engine
from llmtrain.training.seeds import seed_step


@dataclass
class Probe:
    batches: list[Batch]
    """This rank's micro-batches."""
    engine: Engine
    world: World
    _latest: tuple[int, float] = field(default=(-1, 0.0), init=False)

    def loss_after(self, step: int) -> float:
        """Collective. The detector and a save may both ask at one step."""
        if self._latest[0] != step:
            self._latest = step, self._measure()
        return self._latest[1]

    def _measure(self) -> float:
        """Dropout is on, with the same masks each time, so that more dropout shows in the first probe."""
        seed_step(0, 0, self.world)
        totals = torch.zeros(2, dtype=torch.float64, device=self.world.device)
        for on_host in self.batches:
            batch = on_host.to(self.world.device)
            totals += torch.stack([self.engine.weighted_loss(batch, with_dropout=True), batch.weights.sum()])
        loss, weight = self.world.all_reduce(totals).tolist()
        return loss / weight if weight else 0.0
