"""The transformer decoder. Its parameters have the names and shapes of LLaMA's published checkpoints."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain.config.families.llama import DecoderConfig
from llmtrain.models.base import BlockModel, State, empty_embedding
from llmtrain.models.layers.attention import Documents, attend, attend_in_tiles, score_bytes, uses_tiles
from llmtrain.models.layers.head import Head
from llmtrain.models.layers.linear import Linear
from llmtrain.models.options import RunOptions
from llmtrain.models.parallel import ModelParallel

Rotation = tuple[Tensor, Tensor]

# A LoRA's matrix is split if it has the dimension that its layer is split along.
_SPLIT_BY_OUTPUT = re.compile(r"(embed_tokens|lm_head|\.(q|k|v|kv|gate|up)_proj)(\.lora_B)?\.(weight|bias)$")
_SPLIT_BY_INPUT = re.compile(r"\.(o|down)_proj(\.lora_A)?\.weight$")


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

    def ids_to_run(self, input_ids: Tensor, config: DecoderConfig) -> Tensor:
        """Return the new ids or, if RoPE changes with the length, empty the cache and return all ids so far."""
        start = self.layers[0].length
        self._seen.append(input_ids)
        if config.rotary(start) == config.rotary(start + input_ids.shape[1]):
            return input_ids
        for layer in self.layers:
            layer.length = 0
        return torch.cat(self._seen, 1)


class Attention(nn.Module):
    parallel = ModelParallel()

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
        x = self.parallel.gather_sequence(x)
        q = self.q_proj(x).unflatten(-1, (-1, self.head_size))
        if self.is_fused:
            k, v = self.kv_proj(x).unflatten(-1, (-1, 2, self.head_size)).unbind(-2)
        else:
            k, v = (project(x).unflatten(-1, (-1, self.head_size)) for project in (self.k_proj, self.v_proj))
        q, k = rotate(q, *rotation), rotate(k, *rotation)
        if cache is not None:
            k, v = cache.extend(k, v)
        q, k, v = (self.parallel.to_whole_sequence(heads) for heads in (q, k, v))
        if self.training and self.trains_in_tiles:
            attended = attend_in_tiles(q, k, v, self.dropout)
        else:
            attended = attend(q, k, v, self.dropout if self.training else 0.0, documents)
        return self.parallel.reduce_scatter_sequence(self.o_proj(self.parallel.to_all_heads(attended).flatten(2)))


class FeedForward(nn.Module):
    parallel = ModelParallel()

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, bias=config.gate_up_bias)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, bias=config.gate_up_bias)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, bias=config.down_bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.parallel.gather_sequence(x)
        return self.parallel.reduce_scatter_sequence(self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x)))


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
    PARALLEL_AXES = ("shard", "tensor", "context", "pipeline")
    parallel = ModelParallel()
    config: DecoderConfig

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.model = Trunk(config)
        self.lm_head = Head(config.hidden_size, config.vocab_size)
        if config.tie_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def embed(self, input_ids: Tensor) -> State:
        parallel, table = self.parallel, self.model.embed_tokens
        ids = parallel.own_context(input_ids)
        if parallel.tensor.size == 1:
            return (table(ids),)
        ids, is_mine = parallel.tensor.own_rows(ids, self.config.vocab_size)
        return (parallel.reduce_scatter_sequence(table(ids) * is_mine[..., None]),)

    def run_blocks(
        self, blocks: range, state: State, input_ids: Tensor, segments: Tensor | None, cache: Any = None
    ) -> State:
        start = cache.layers[0].length if cache else 0
        end = start + input_ids.shape[1]
        positions, documents = torch.arange(start, end, device=input_ids.device)[None], None
        if segments is not None:
            positions = positions - torch.searchsorted(segments, segments)
            documents = Documents.of(segments, self.parallel.pad)
        rope = rotation(self.parallel.own_context(positions), self.config.head_size, *self.config.rotary(end))
        (x,) = state
        for number in blocks:
            x = self.run_block(self.model.layers[number], x, rope, documents, cache.layers[number] if cache else None)
        return (x,)

    def head_loss(self, x: Tensor, tokens: Tensor, weights: Tensor, segments: Tensor | None) -> Tensor:
        own = self.parallel.own_context
        return self.lm_head(self.parallel.gather_sequence(self.model.norm(x)), own(tokens[:, 1:]), own(weights))

    def head_logits(self, x: Tensor, input_ids: Tensor, cache: Any = None) -> Tensor:
        return self.lm_head(self.model.norm(x[:, -1] if cache else x))

    def next_logits(self, input_ids: Tensor, cache: Any) -> Tensor:
        return super().next_logits(cache.ids_to_run(input_ids, self.config), cache)

    def modules_before_blocks(self) -> list[nn.Module]:
        return [self.model.embed_tokens]

    def modules_after_blocks(self) -> list[nn.Module]:
        return [self.model.norm, self.lm_head]

    def tensor_parallel_dim(self, name: str) -> int | None:
        """As in Megatron, a layer's first projections are split by output and its last by input."""
        if _SPLIT_BY_OUTPUT.search(name):
            return 0
        return 1 if _SPLIT_BY_INPUT.search(name) else None

    def parallelize(self, parallel: ModelParallel) -> None:
        self.lm_head.vocabulary_group = parallel.tensor
        for name, module in self.named_modules():
            if isinstance(module, Decoder | Attention | FeedForward):
                module.parallel = parallel
            if isinstance(module, Linear) and name.removesuffix(".base_layer").endswith(("o_proj", "down_proj")):
                module.adds_bias = parallel.tensor.rank == 0  # The ranks' outputs are summed.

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
