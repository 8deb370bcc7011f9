"""How a family wants each of its parameters trained."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ParameterSpec:
    """Describes a whole parameter. On a rank, the parameter itself may be only a shard."""

    shape: tuple[int, ...]
    decays: bool  # Whether it gets weight decay.
    lr_multiplier: float = 1.0
    trains: bool = True  # False for a frozen parameter.
    is_hidden_matrix: bool = False
    """True for the weight matrices inside the blocks, and false for the embedding and the head."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)
