"""How a run ended."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TrainResult:
    step: int
    loss: float
    """The training loss of that step."""
    checkpoint: Path
    """The folder of that step's checkpoint."""
    finished: bool
    interrupted: bool = False
    """Whether a signal or the time limit stopped the run, rather than `train.stop_at`. Start it again to resume."""
