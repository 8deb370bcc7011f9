"""The loss on one fixed batch of training data. It tells a model that got worse from batches that are merely hard."""

from llmtrain.data.batches import Batch
from llmtrain.distributed.world import World
from llmtrain.engine.base import Engine
from llmtrain.training.seeds import seed_dropout


class Probe:
    def __init__(self, micro_batches: list[Batch], engine: Engine, world: World) -> None:
        self._micro_batches, self._engine, self._world = micro_batches, engine, world
        self._step, self._loss = -1, 0.0

    def loss_after(self, step: int) -> float:
        """Collective. The loss is cached, since the detector and a save may both ask for it at one step."""
        if step != self._step:
            seed_dropout(0, 0, self._world)  # The same masks each time, so that a change of dropout shows at once.
            loss, weight = self._engine.evaluate(self._micro_batches, with_dropout=True)
            self._step, self._loss = step, loss / weight if weight else 0.0
        return self._loss
