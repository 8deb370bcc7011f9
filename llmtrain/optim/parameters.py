"""How a family wants each of its parameters trained."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ParameterSpec:
    """A parameter as it is when whole. Under ZeRO-3 the parameter itself looks empty."""

    shape: tuple[int, ...]
    decays: bool
    lr_multiplier: float = 1.0
    trains: bool = True
    is_hidden_matrix: bool = False
    """A layer's own matrix: not an embedding or the head."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)
