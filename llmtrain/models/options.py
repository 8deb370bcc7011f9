"""How a run uses a model."""

from dataclasses import dataclass

import torch

from llmtrain.config.schema import Config
from llmtrain.system.hardware import DTYPES


@dataclass(frozen=True)
class RunOptions:
    device: torch.device
    seq_len: int
    is_packed: bool = False
    """Whether documents share a sequence and must not attend to each other."""
    dtype: torch.dtype = torch.float32
    compile: bool = False
    checkpoint_every: int = 0
    """Gradient checkpointing applies to every n-th block; 0 is off."""
    deterministic: bool = False
    checkpoints_selectively: bool = False
    fp8: bool = False
    z_loss: float = 0.0

    @staticmethod
    def of(config: Config, device: torch.device) -> "RunOptions":
        """`train.compile=auto` counts as on, because memory is estimated before that is decided."""
        train = config.train
        return RunOptions(
            device,
            config.data.seq_len,
            config.data.needs_segments,
            DTYPES[train.dtype],
            bool(train.compile),
            0 if train.gradient_checkpointing == "selective" else int(train.gradient_checkpointing),
            train.deterministic,
            checkpoints_selectively=train.gradient_checkpointing == "selective",
            fp8=train.precision == "fp8",
            z_loss=train.z_loss,
        )

    def checkpointed_blocks(self, count: int) -> range:
        return range(0, count, self.checkpoint_every) if self.checkpoint_every else range(0)
