"""The keys and values that generation keeps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from llmtrain.config.families.llama import DecoderConfig


class KVCache:
    """One layer's past keys and values, in a store of [2, batch, capacity, heads, head_size] that grows."""

    def __init__(self, padding: Tensor | None = None) -> None:
        self.length, self.padding = 0, padding

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        new = torch.stack([keys, values])
        start, self.length = self.length, self.length + keys.shape[1]
        if start == 0:
            self._store = new
        elif self.length > self._store.shape[2]:
            self._store = F.pad(self._store, (0, 0, 0, 0, 0, self.length))
        self._store[:, :, start : self.length] = new
        return self._store[0, :, : self.length], self._store[1, :, : self.length]


class DecoderCache:
    def __init__(self, layers: int, padding: Tensor | None = None) -> None:
        """`padding` is the number of tokens to ignore at the start of each row."""
        self.layers, self.padding = [KVCache(padding) for _ in range(layers)], padding
        self._seen: list[Tensor] = []

    def ids_to_run(self, input_ids: Tensor, config: DecoderConfig) -> Tensor:
        """Return the new ids or, if RoPE changes with the length, empty the cache and return all ids so far."""
        start = self.layers[0].length
        self._seen.append(input_ids)
        if config.rotary(start) == config.rotary(start + input_ids.shape[1]):
            return input_ids
        for layer in self.layers:
            layer.length = 0
        return torch.cat(self._seen, 1)
