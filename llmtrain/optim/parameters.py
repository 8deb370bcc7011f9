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
    is_embedding: bool = False
    width_ratio: float = 1.0
    """For muP, how many times wider the matrix's input is than in the model that the learning rate was tuned on."""
    stacked_matrices: int = 0
    """For a mixture's experts, how many matrices of one shape lie one below another. Otherwise 0."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The shape of a matrix, or of each one in a stack."""
        return self.size // self.shape[-1] // (self.stacked_matrices or 1), self.shape[-1]
