"""The decoder as one of llama.cpp's architectures."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmtrain.config.families.architectures import as_overrides
from llmtrain.config.families.llama import DecoderConfig
from llmtrain.export.gguf.model import GgufModel, refuse, transformed
from llmtrain.models.decoder.llama import EMBEDDING, HEAD, LlamaFormat
from llmtrain.models.decoder.rope import frequencies_of
from llmtrain.models.weights.base import Tensors, Weights
from llmtrain.models.weights.published import to_published
from llmtrain.storage.tensor_files import LazyTensor

# What llama.cpp's graph of each architecture cannot change, with the value that it has there.
_DENSE = {"num_experts": 0}
_PRE_NORM = {"post_norm": False}
_FULL = {"sliding_window": 0}
_NO_BIASES = {"attention_output_bias": False, "gate_up_bias": False, "down_bias": False}
_ALL_ROUTED = {"dense_layers": [], "router": "softmax"}
_FIXED: dict[str, dict[str, Any]] = {
    "llama": _PRE_NORM | _FULL | _ALL_ROUTED | {"qk_norm": "none", "shared_experts": 0, "normalize_top_k": True},
    "qwen2": _DENSE | _PRE_NORM | _FULL | _NO_BIASES | {"qk_norm": "none"},
    "qwen3": _DENSE | _PRE_NORM | _FULL | _NO_BIASES | {"qk_norm": "head"},
    "olmo2": _DENSE | _FULL | _NO_BIASES | {"qk_norm": "all_heads", "post_norm": True, "qkv_bias": False},
    "qwen2moe": _FULL | _NO_BIASES | _ALL_ROUTED | {"qk_norm": "none", "normalize_top_k": False},
    "qwen3moe": _FULL | _NO_BIASES | _ALL_ROUTED | {"qk_norm": "head", "normalize_top_k": True},
    "glm4moe": _FULL | _NO_BIASES,
    "mimo2": _DENSE | _PRE_NORM | _NO_BIASES | {"qk_norm": "none", "qkv_bias": False, "rope_scaling": "none"},
}
# By `model_type`, the usual one first. Of those with Mistral's blocks, only mimo2 applies a sliding window.
_CANDIDATES = {
    "llama": ("llama",),
    "mistral": ("llama", "mimo2"),
    "ministral": ("llama", "mimo2"),
    "mixtral": ("llama",),
    "qwen2": ("qwen2", "llama", "mimo2"),
    "qwen3": ("qwen3",),
    "olmo2": ("olmo2",),
    "qwen2_moe": ("qwen2moe",),
    "qwen3_moe": ("qwen3moe", "glm4moe"),
    "glm4_moe": ("glm4moe",),
}
_OUTER_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_PROJECTIONS = ("gate", "up", "down")
_BLOCK_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in _PROJECTIONS},
    **{f"mlp.shared_expert{plural}.{part}_proj": f"ffn_{part}_shexp" for part in _PROJECTIONS for plural in ("", "s")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.gate": "ffn_gate_inp",
}


def convert_decoder(weights: Weights, context: int) -> GgufModel:
    config = weights.config
    assert isinstance(config, DecoderConfig)
    if config.rotary(context) != config.rotary(1):  # llama.cpp cannot rescale RoPE as a sequence grows.
        context = config.context_length
    if config.FUSES_KEY_AND_VALUE:
        plain, published = LlamaFormat(), to_published(weights, LlamaFormat.NAME)
        weights = plain.read(weights.path, plain.architecture(weights.path, published.config or {}), published)
        return convert_decoder(weights, context)
    if config.sliding_window >= context or not any(map(config.window_of, range(config.num_layers))):
        config = replace(config, sliding_window=0)
    architecture = _architecture(config)
    settings = {
        "context_length": context,
        "vocab_size": config.vocab_size,
        "block_count": config.num_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_heads,
        "attention.head_count_kv": config.num_kv_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "attention.layer_norm_rms_epsilon": config.norm_eps,
        "rope.dimension_count": config.head_size,
        "rope.freq_base": config.rope_theta,
    }
    model = GgufModel(architecture, dict(settings), _tensors(weights.tensors, config, architecture))
    _add_rope_scaling(model, config)
    if config.num_experts:
        _add_experts(model, config)
    if config.sliding_window:
        _add_windows(model, config)
    return model


def _add_windows(model: GgufModel, config: DecoderConfig) -> None:
    has_window = [bool(config.window_of(layer)) for layer in range(config.num_layers)]
    if all(has_window):  # llama.cpp needs one block with full attention, so add one that changes nothing.
        for name, tensor in list(model.tensors.items()):
            if name.startswith("blk.0."):
                model.tensors[f"blk.{len(has_window)}{name[5:]}"] = LazyTensor.zeros(tensor.shape, tensor.dtype)
        has_window.append(False)
    model.settings.update(
        {
            "block_count": len(has_window),
            "attention.sliding_window": config.sliding_window,
            "attention.sliding_window_pattern": has_window,
            "rope.freq_base_swa": config.rope_theta,
            "expert_feed_forward_length": 0,
        }
    )


def _architecture(config: DecoderConfig) -> str:
    assert config.model_type
    lacking = {name: _lacking(config, name) for name in _CANDIDATES[config.model_type]}
    if options := lacking[nearest := min(lacking, key=lambda name: len(lacking[name]))]:
        refuse(f"a {config.model_type} model with {as_overrides({key: getattr(config, key) for key in options})}")
    return nearest


def _lacking(config: DecoderConfig, architecture: str) -> list[str]:
    keys = [key for key, value in _FIXED[architecture].items() if getattr(config, key) != value]
    if architecture in ("qwen2", "qwen2moe", "olmo2") and config.num_heads * config.head_size != config.hidden_size:
        keys.append("head_dim")
    if architecture == "glm4moe" and sorted(config.dense_layers) != list(range(len(config.dense_layers))):
        keys.append("dense_layers")
    if architecture != "llama" and _needs_frequency_table(config):
        keys.append("rope_ramp" if config.rope_scaling == "yarn" else "rope_scaling")
    return keys


def _needs_frequency_table(config: DecoderConfig) -> bool:
    return config.rope_scaling == "llama3" or (config.rope_scaling == "yarn" and config.rope_ramp != (1, 32))


def _add_rope_scaling(model: GgufModel, config: DecoderConfig) -> None:
    if not (factor := config.rope_factor):
        return
    scale = config.rotary(1)[1]
    if _needs_frequency_table(config):
        plain, scaled = (frequencies_of(one, config.rope_theta) for one in (replace(config, rope_factor=None), config))
        model.tensors["rope_freqs.weight"] = LazyTensor(tuple(plain.shape), torch.float32, lambda: plain / scaled)
    else:
        model.settings.update({"rope.scaling.type": config.rope_scaling, "rope.scaling.factor": factor})
        if config.rope_original_length:  # Then it is YaRN, whose usual scale llama.cpp applies by itself.
            model.settings["rope.scaling.original_context_length"] = config.rope_original_length
            scale /= 1 + 0.1 * math.log(max(factor, 1))
    if scale != 1:
        model.settings["rope.scaling.attn_factor"] = scale


def _add_experts(model: GgufModel, config: DecoderConfig) -> None:
    settings, size, width = model.settings, config.expert_size, config.hidden_size
    settings |= {"expert_count": config.num_experts, "expert_used_count": config.experts_per_token}
    settings["feed_forward_length" if model.architecture == "llama" else "expert_feed_forward_length"] = size
    model.exact.update(name for name in model.tensors if "ffn_gate_inp" in name)
    if model.architecture == "qwen2moe":
        settings["expert_shared_feed_forward_length"] = config.shared_experts * size
    if model.architecture != "glm4moe":
        return
    settings |= {
        "expert_shared_count": config.shared_experts or 1,
        "leading_dense_block_count": len(config.dense_layers),
        "expert_weights_norm": config.normalize_top_k,
        "expert_gating_func": 1 if config.router == "softmax" else 2,
    }
    # Its graph always has a shared expert and a bias on the scores.
    shapes = {f"ffn_{part}_shexp.weight": (width, size) if part == "down" else (size, width) for part in _PROJECTIONS}
    for name, shape in (shapes | {"exp_probs_b.bias": (config.num_experts,)}).items():
        for layer in config.expert_layers:
            model.tensors.setdefault(f"blk.{layer}.{name}", LazyTensor.zeros(shape, torch.float32))


def _tensors(ours: Tensors, config: DecoderConfig, architecture: str) -> Tensors:
    names = dict(_BLOCK_NAMES)
    if architecture in ("olmo2", "glm4moe"):
        names["post_attention_layernorm"] = "post_attention_norm"
    if architecture in ("olmo2", "qwen2moe", "mimo2"):  # These cannot tie the head.
        ours = {HEAD: ours[EMBEDDING]} | ours
    tensors = {}
    for name, tensor in ours.items():
        module, _, leaf = name.rpartition(".")
        if module in _OUTER_NAMES:
            tensors[f"{_OUTER_NAMES[module]}.{leaf}"] = tensor
            continue
        layer, _, part = module.removeprefix("model.layers.").partition(".")
        if leaf == "gate_up_proj":
            for half, projection in enumerate(("gate", "up")):
                tensors[f"blk.{layer}.ffn_{projection}_exps.weight"] = transformed(tensor, partial(_half, half))
        elif leaf == "down_proj":
            tensors[f"blk.{layer}.ffn_down_exps.weight"] = tensor
        elif leaf == "e_score_correction_bias":
            tensors[f"blk.{layer}.exp_probs_b.bias"] = tensor
        elif architecture == "llama" and part.endswith(("q_proj", "k_proj")):
            tensors[f"blk.{layer}.{names[part]}.{leaf}"] = transformed(tensor, partial(_interleaved, config.head_size))
        else:
            tensors[f"blk.{layer}.{names[part]}.{leaf}"] = tensor
    return tensors


def _half(half: int, stacked: Tensor) -> Tensor:
    return stacked.chunk(2, 1)[half]


def _interleaved(head_size: int, rows: Tensor) -> Tensor:
    """llama.cpp's `llama` rotates neighbouring channels, where we rotate those half a head apart."""
    return rows.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
