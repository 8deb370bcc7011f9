"""A stack of causal convolutions."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain import LanguageModel
from my_plugin import ConvConfig


class Block(nn.Module):
    def __init__(self, width: int, window: int) -> None:
        super().__init__()
        self.window = window
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Linear(window * width, width)

    def forward(self, x: Tensor) -> Tensor:
        recent = F.pad(self.norm(x), (0, 0, self.window - 1, 0)).unfold(1, self.window, 1)
        return x + F.gelu(self.mix(recent.flatten(2)))


class ConvModel(LanguageModel):
    def __init__(self, config: ConvConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config.hidden_size, config.window) for _ in range(config.num_layers))
        self.head = nn.Linear(config.hidden_size, config.vocab_size)

    def repeated_blocks(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = self.run_block(block, x)
        return self.head(x)
