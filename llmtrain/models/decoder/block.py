"""One block of the decoder: attention, and a feed-forward layer that is dense or a mixture of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain.config.families.llama import DecoderConfig
from llmtrain.models.decoder.cache import KVCache
from llmtrain.models.decoder.experts import Balance, Experts, Router
from llmtrain.models.decoder.rope import Rotation, rotate
from llmtrain.models.layers.attention import Documents, attend, attend_in_tiles, attend_past_padding
from llmtrain.models.layers.linear import Linear
from llmtrain.models.parallel import ModelParallel


class OutputNorm(nn.RMSNorm):
    """A norm after a linear layer, whose output under autocast has another dtype than the norm's weight."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


class QKNorm(OutputNorm):
    """Normalises [..., heads, head_size], over each head or, if the weight is wider, over all of them."""

    parallel = ModelParallel()

    def forward(self, x: Tensor) -> Tensor:
        (width,), group = self.normalized_shape, self.parallel.tensor
        if width == x.shape[-1]:
            return super().forward(x).to(x.dtype)
        if group.size == 1:
            return super().forward(x.flatten(-2)).view_as(x).to(x.dtype)
        mine = x.flatten(-2).float()
        mean_square = group.sum(mine.square().sum(-1, keepdim=True)) / width
        return (mine * torch.rsqrt(mean_square + (self.eps or 0)) * self.weight).view_as(x).to(x.dtype)


class Attention(nn.Module):
    parallel = ModelParallel()

    def __init__(self, config: DecoderConfig, window: int) -> None:
        super().__init__()
        width, self.head_size = config.hidden_size, config.head_size
        q_width, kv_width = config.num_heads * self.head_size, config.num_kv_heads * self.head_size
        self.window, self.dropout = window, config.attention_dropout or 0.0
        self.is_fused, self.has_qk_norm = config.FUSES_KEY_AND_VALUE, config.qk_norm != "none"
        self.trains_in_tiles = False
        self.q_proj = Linear(width, q_width, bias=config.qkv_bias)
        if self.is_fused:  # Each head's key rows, then its value rows.
            self.kv_proj = Linear(width, 2 * kv_width, bias=config.qkv_bias)
        else:
            self.k_proj = Linear(width, kv_width, bias=config.qkv_bias)
            self.v_proj = Linear(width, kv_width, bias=config.qkv_bias)
        self.o_proj = Linear(q_width, width, bias=config.attention_output_bias)
        if self.has_qk_norm:
            self.q_norm = QKNorm(self.head_size if config.qk_norm == "head" else q_width, config.norm_eps)
            self.k_norm = QKNorm(self.head_size if config.qk_norm == "head" else kv_width, config.norm_eps)

    def forward(self, x: Tensor, rotation: Rotation, documents: Documents | None, cache: KVCache | None) -> Tensor:
        x = self.parallel.gather_sequence(x)
        q = self.q_proj(x).unflatten(-1, (-1, self.head_size))
        if self.is_fused:
            k, v = self.kv_proj(x).unflatten(-1, (-1, 2, self.head_size)).unbind(-2)
        else:
            k, v = (project(x).unflatten(-1, (-1, self.head_size)) for project in (self.k_proj, self.v_proj))
        if self.has_qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = rotate(q, *rotation), rotate(k, *rotation)
        if cache is not None:
            k, v = cache.extend(k, v)
        q, k, v = (self.parallel.to_whole_sequence(heads) for heads in (q, k, v))
        if self.training and self.trains_in_tiles:
            attended = attend_in_tiles(q, k, v, self.dropout)
        elif cache is not None and cache.padding is not None:
            attended = attend_past_padding(q, k, v, cache.padding, self.window)
        else:
            attended = attend(q, k, v, self.dropout if self.training else 0.0, documents, self.window)
        return self.parallel.reduce_scatter_sequence(self.o_proj(self.parallel.to_all_heads(attended).flatten(2)))


class FeedForward(nn.Module):
    parallel = ModelParallel()

    def __init__(self, config: DecoderConfig, size: int) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, size, bias=config.gate_up_bias)
        self.up_proj = Linear(config.hidden_size, size, bias=config.gate_up_bias)
        self.down_proj = Linear(size, config.hidden_size, bias=config.down_bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.parallel.gather_sequence(x)
        return self.parallel.reduce_scatter_sequence(self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x)))


class Mixture(nn.Module):
    """Shared experts follow Qwen2-MoE under a softmax router, with a gate, and DeepSeek-V3 under a sigmoid one."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate, self.experts = Router(config), Experts(config)
        size, is_gated = config.shared_experts * config.expert_size, config.router == "softmax"
        self.shared_experts = FeedForward(config, size) if size and not is_gated else None
        self.shared_expert = FeedForward(config, size) if size and is_gated else None
        if self.shared_expert:
            self.shared_expert_gate = Linear(config.hidden_size, 1, bias=False)

    def forward(self, x: Tensor, weights: Tensor | None) -> tuple[Tensor, Balance | None]:
        chosen, scores, balance = self.gate(x, weights)
        y = self.experts(x.flatten(0, 1), chosen.flatten(0, 1), scores.flatten(0, 1)).view_as(x)
        if self.shared_experts is not None:
            y = y + self.shared_experts(x)
        if self.shared_expert is not None:
            y = y + self.shared_expert_gate(x).sigmoid() * self.shared_expert(x)
        return y, balance


class Block(nn.Module):
    def __init__(self, config: DecoderConfig, layer: int) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.norm_eps
        self.post_norm, self.dropout = config.post_norm, config.hidden_dropout or 0.0
        if not self.post_norm:
            self.input_layernorm = nn.RMSNorm(width, eps)
        self.self_attn = Attention(config, config.window_of(layer))
        # This published name means the feed-forward layer's input, or with post-norm attention's output.
        self.post_attention_layernorm = (OutputNorm if self.post_norm else nn.RMSNorm)(width, eps)
        self.mlp = Mixture(config) if layer in config.expert_layers else FeedForward(config, config.intermediate_size)
        if self.post_norm:
            self.post_feedforward_layernorm = OutputNorm(width, eps)

    def forward(
        self, x: Tensor, rotation: Rotation, documents: Documents | None, cache: KVCache | None, weights: Tensor | None
    ) -> tuple[Tensor, Balance | None]:
        """`weights` are the tokens' weights in the loss. With them, a mixture also returns its `Balance`."""
        y = self.self_attn(x if self.post_norm else self.input_layernorm(x), rotation, documents, cache)
        x = x + F.dropout(self.post_attention_layernorm(y) if self.post_norm else y, self.dropout, self.training)
        y = x if self.post_norm else self.post_attention_layernorm(x)
        y, balance = self.mlp(y, weights) if isinstance(self.mlp, Mixture) else (self.mlp(y), None)
        x = x + F.dropout(self.post_feedforward_layernorm(y) if self.post_norm else y, self.dropout, self.training)
        return x, balance
