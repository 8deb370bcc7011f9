"""The transformer decoder. Its parameters have the names and shapes of LLaMA's published checkpoints."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain.config.families.llama import DecoderConfig
from llmtrain.models.base import BlockModel, empty_embedding
from llmtrain.models.layers.attention import Documents, attend, attend_in_tiles, score_bytes, uses_tiles
from llmtrain.models.layers.head import Head
from llmtrain.models.layers.linear import Linear
from llmtrain.models.options import RunOptions

Rotation = tuple[Tensor, Tensor]


def rotation(positions: Tensor, head_size: int, theta: float, scale: float = 1.0) -> Rotation:
    """RoPE's cosines and signed sines, [..., time, 1, head_size]. They are not buffers, which a cast would round."""
    exponents = torch.arange(0, head_size, 2, device=positions.device, dtype=torch.float32) / head_size
    angles = positions.float()[..., None, None] * (1.0 / theta**exponents)
    cos, sin = scale * angles.cos(), scale * angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Rotate each pair of channels (i, i + head_size / 2)."""
    swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return torch.addcmul(x * cos, swapped, signed_sin).to(x.dtype)


class KVCache:
    """One layer's past keys and values, in a store of [2, batch, capacity, heads, head_size] that grows."""

    def __init__(self) -> None:
        self.length = 0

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
    def __init__(self, layers: int) -> None:
        self.layers = [KVCache() for _ in range(layers)]
        self._seen: list[Tensor] = []

    def ids_to_run(self, input_ids: Tensor, config: DecoderConfig) -> tuple[Tensor, int]:
        """Return the ids to run and the position of the first. If RoPE changes with the length, rerun all ids."""
        start = self.layers[0].length
        self._seen.append(input_ids)
        if config.rotary(start) == config.rotary(start + input_ids.shape[1]):
            return input_ids, start
        for layer in self.layers:
            layer.length = 0
        return torch.cat(self._seen, 1), 0


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        width, kv_width = config.hidden_size, config.num_kv_heads * config.head_size
        self.head_size = config.head_size
        self.dropout = config.attention_dropout or 0.0
        self.is_fused = config.FUSES_KEY_AND_VALUE
        self.trains_in_tiles = False
        self.q_proj = Linear(width, width, bias=config.qkv_bias)
        if self.is_fused:  # Each head's key rows, then its value rows.
            self.kv_proj = Linear(width, 2 * kv_width, bias=config.qkv_bias)
        else:
            self.k_proj = Linear(width, kv_width, bias=config.qkv_bias)
            self.v_proj = Linear(width, kv_width, bias=config.qkv_bias)
        self.o_proj = Linear(width, width, bias=config.attention_output_bias)

    def forward(self, x: Tensor, rotation: Rotation, documents: Documents | None, cache: KVCache | None) -> Tensor:
        q = self.q_proj(x).unflatten(-1, (-1, self.head_size))
        if self.is_fused:
            k, v = self.kv_proj(x).unflatten(-1, (-1, 2, self.head_size)).unbind(-2)
        else:
            k, v = (project(x).unflatten(-1, (-1, self.head_size)) for project in (self.k_proj, self.v_proj))
        q, k = rotate(q, *rotation), rotate(k, *rotation)
        if cache is not None:
            k, v = cache.extend(k, v)
        if self.training and self.trains_in_tiles:
            return self.o_proj(attend_in_tiles(q, k, v, self.dropout).flatten(2))
        return self.o_proj(attend(q, k, v, self.dropout if self.training else 0.0, documents).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, bias=config.gate_up_bias)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, bias=config.gate_up_bias)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, bias=config.down_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = FeedForward(config)
        self.dropout = config.hidden_dropout or 0.0

    def forward(self, x: Tensor, rotation: Rotation, documents: Documents | None, cache: KVCache | None) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), rotation, documents, cache)
        x = x + F.dropout(attended, self.dropout, self.training)
        return x + F.dropout(self.mlp(self.post_attention_layernorm(x)), self.dropout, self.training)


class Trunk(nn.Module):
    """The embedding, blocks and final norm, which are `LlamaModel` in transformers and have the prefix `model.`."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.embed_tokens = empty_embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.norm_eps)


class Decoder(BlockModel):
    config: DecoderConfig

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.model = Trunk(config)
        self.lm_head = Head(config.hidden_size, config.vocab_size)
        if config.tie_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def hidden_states(self, input_ids: Tensor, segments: Tensor | None = None, cache: Any = None) -> Tensor:
        input_ids, start = cache.ids_to_run(input_ids, self.config) if cache else (input_ids, 0)
        end = start + input_ids.shape[1]
        positions, documents = torch.arange(start, end, device=input_ids.device), None
        if segments is not None:
            positions, documents = positions - torch.searchsorted(segments, segments), Documents.of(segments)
        rope = rotation(positions, self.config.head_size, *self.config.rotary(end))
        x = self.model.embed_tokens(input_ids)
        for number, block in enumerate(self.model.layers):
            x = self.run_block(block, x, rope, documents, cache.layers[number] if cache else None)
        return self.model.norm(x)

    def head_module(self) -> Head:
        return self.lm_head

    def repeated_blocks(self) -> Sequence[nn.Module]:
        return list(self.model.layers)

    def new_cache(self, capacity: int) -> DecoderCache:
        return DecoderCache(self.config.num_layers)

    def initial_value(self, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith(".bias") else torch.ones(shape)
        deviation = self.config.init_std
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            deviation /= math.sqrt(2 * self.config.num_layers)
        return torch.empty(shape).normal_(std=deviation, generator=generator)

    def flops_per_token(self, seq_len: int) -> float:
        config, width = self.config, self.config.hidden_size
        block = width * (2 * width + 2 * config.num_kv_heads * config.head_size + 3 * config.intermediate_size)
        return 6 * (config.num_layers * (block + width * seq_len) + config.vocab_size * width)

    def set_up_training(self, options: RunOptions) -> str | None:
        for module in self.modules():
            if isinstance(module, Attention):
                module.trains_in_tiles = uses_tiles(options)
        return super().set_up_training(options)

    def attention_score_bytes(self, options: RunOptions) -> int:
        has_dropout = bool(self.config.attention_dropout)
        return score_bytes(options, self.config.num_heads, has_dropout=has_dropout, may_tile=True)

    def block_activation_bytes(self, itemsize: int) -> int:
        config = self.config
        kv_width = config.num_kv_heads * config.head_size
        return itemsize * (8 * config.hidden_size + 2 * kv_width + 4 * config.intermediate_size)
