"""Where a job starts: at a checkpoint, at a base model's weights, or at random weights."""

from dataclasses import dataclass

from llmtrain.checkpoint.layout import Checkpoint
from llmtrain.checkpoint.state import BaseReference, TrainState
from llmtrain.models.weights.base import Weights
from llmtrain.training.resume.history import CheckpointInfo, History


@dataclass(frozen=True)
class BaseWeights:
    """The weights that `model.init_from` names."""

    weights: Weights
    reference: BaseReference
    checkpoints: list[Checkpoint]
    """The checkpoints that the weights are read from, if any."""


@dataclass(frozen=True)
class Start:
    history: History
    resumed: CheckpointInfo | None
    base: BaseWeights | None
    """Set when the job starts at step 0, or trains a LoRA."""

    @property
    def state(self) -> TrainState | None:
        return self.resumed.state if self.resumed else None

    @property
    def step(self) -> int:
        """The number of steps that are already done."""
        return self.state.step if self.state else 0

    @property
    def origin(self) -> dict[str, str] | None:
        """The checkpoint that `checkpoint.resume=PATH` started this run from, now or earlier."""
        newest = self.history.newest_state
        return self.history.origin or (newest.origin if newest else None)

    @property
    def first_save(self) -> int | None:
        """The step of this run's first checkpoint, if it has one."""
        is_own = self.resumed and self.history.is_own(self.resumed.checkpoint)
        return self.state.first_save if self.state and is_own else None
