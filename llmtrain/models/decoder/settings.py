"""Translates between the decoder's options and a transformers `config.json`, without importing transformers."""

import math
from typing import Any

from llmtrain.config.families.architectures import ARCHITECTURES
from llmtrain.config.families.llama import DecoderConfig
from llmtrain.models.weights.base_files import ids_in

Settings = dict[str, Any]

# Our keys that every architecture has, and their names there.
_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "intermediate_size": "intermediate_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "context_length": "max_position_embeddings",
}
# The keys that turn on biases, and our keys for those biases.
_BIASES: dict[str, tuple[str, ...]] = {"attention_bias": ("qkv_bias", "attention_output_bias")}
_BIAS_KEYS: dict[str, dict[str, tuple[str, ...]]] = {
    "llama": _BIASES | {"mlp_bias": ("gate_up_bias", "down_bias")},
    "qwen2_moe": {"qkv_bias": ("qkv_bias",)},
    "glm4_moe": {"attention_bias": ("qkv_bias",)},
    **dict.fromkeys(("qwen3", "olmo2", "qwen3_moe"), _BIASES),
}
_RAMP_KEYS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}

# What transformers assumes for a missing key.
_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "tie_word_embeddings": False,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
_MISTRAL = _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = _LLAMA | {"vocab_size": 151936, "max_position_embeddings": 32768, "sliding_window": 4096}
_QWEN_DENSE = _QWEN | {"intermediate_size": 22016, "num_key_value_heads": 32, "max_window_layers": 28}
_QWEN_MOE = _QWEN | {"hidden_size": 2048, "num_hidden_layers": 24, "norm_topk_prob": False}
_DEFAULTS: dict[str, Settings] = {
    "llama": _LLAMA,
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "ministral": _MISTRAL | {"sliding_window": 4096},
    "qwen2": _QWEN_DENSE,
    "qwen3": _QWEN_DENSE | {"head_dim": 128},
    "olmo2": _LLAMA | {"vocab_size": 50304, "rms_norm_eps": 1e-5, "pad_token_id": 1},
    "mixtral": _MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2},
    "qwen2_moe": _QWEN_MOE
    | {"intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16, "qkv_bias": True}
    | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
    | {"shared_expert_intermediate_size": 5632},
    "qwen3_moe": _QWEN_MOE
    | {"intermediate_size": 6144, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "glm4_moe": _MISTRAL
    | {"vocab_size": 151552, "intermediate_size": 10944, "num_hidden_layers": 46, "num_attention_heads": 96}
    | {"rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "router_aux_loss_coef": 0.0, "first_k_dense_replace": 1}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "n_shared_experts": 1},
}
# Settings that change what a model computes, each with the only value that the decoder has.
_ONLY_VALUES = {
    "hidden_act": "silu",
    "is_causal": True,
    "partial_rotary_factor": 1.0,
    "truncate": True,
    "router_jitter_noise": 0.0,
    "routed_scaling_factor": 1.0,
    "n_group": 1,
}


class Unsupported(Exception):
    """The config has an option that the decoder lacks. The message is that option."""


def read_settings(given: Settings) -> Settings:
    """Return the `model` keys of a `config.json` whose type is in `ARCHITECTURES`."""
    kind = "ministral" if given["model_type"] == "mistral" and "layer_types" in given else given["model_type"]
    settings = _DEFAULTS[kind] | given
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    for key, value in (settings | rope).items():
        if (value is not None or key == "truncate") and value != _ONLY_VALUES.get(key, value):
            raise Unsupported(f"{key}={value}")
    keys = {"family": "llama", "model_type": kind} | {ours: settings[theirs] for ours, theirs in _KEYS.items()}
    keys |= {key: keys[key] or 0 for key in ("num_kv_heads", "head_dim")} | ARCHITECTURES[kind].fixed
    for theirs, biases in _BIAS_KEYS.get(kind, {}).items():
        keys |= dict.fromkeys(biases, settings.get(theirs, False))
    if kind == "qwen2":
        keys["qkv_bias"] = True
    if kind == "glm4_moe" and settings.get("use_qk_norm"):
        keys["qk_norm"] = "head"
    # A padding token that also starts or ends a text does occur in the data, so its embedding must train.
    in_text = ids_in(settings.get("bos_token_id")) + ids_in(settings.get("eos_token_id"))
    padding = (n for n in ids_in(settings.get("pad_token_id")) if n not in in_text and n < settings["vocab_size"])
    keys |= {"padding_id": next(padding, None), "attention_dropout": settings.get("attention_dropout") or None}
    return keys | _read_rope(settings, rope) | _read_windows(settings, kind) | _read_experts(settings, kind)


def _read_rope(settings: Settings, rope: Settings) -> Settings:
    keys: Settings = {"rope_theta": rope.get("rope_theta") or settings["rope_theta"] or 10000.0}
    method = rope.get("rope_type") or rope.get("type") or "default"
    if method not in ("default", "linear", *_RAMP_KEYS):
        raise Unsupported(f"rope_type={method}")
    if method not in _RAMP_KEYS:
        return keys if method == "default" else keys | {"rope_scaling": method, "rope_factor": rope["factor"]}
    if "original_max_position_embeddings" in settings:  # transformers 4 and 5 disagree on what it overrides.
        raise Unsupported("original_max_position_embeddings outside its RoPE settings")
    original = rope.get("original_max_position_embeddings") or settings["max_position_embeddings"]
    factor = rope["factor"] or settings["max_position_embeddings"] / original
    keys |= {"rope_scaling": method, "rope_factor": factor, "rope_original_length": original}
    if method == "llama3":
        if rope["low_freq_factor"] >= rope["high_freq_factor"]:
            raise Unsupported("a low_freq_factor that is not below its high_freq_factor")
        return keys | {"rope_ramp": [rope[key] for key in _RAMP_KEYS[method]]}
    scale = rope.get("attention_factor")
    if scale is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        growth = 0.1 * math.log(max(factor, 1))
        scale = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    ramp = [rope.get("beta_slow") or 1, rope.get("beta_fast") or 32]
    return keys | {"rope_ramp": ramp, "rope_attention_factor": scale}


def _read_windows(settings: Settings, kind: str) -> Settings:
    free, window = (*ARCHITECTURES[kind].free, *ARCHITECTURES[kind].needed), settings.get("sliding_window")
    if kind == "qwen2_moe" and settings.get("use_sliding_window"):
        raise Unsupported("use_sliding_window=True")
    if (
        not window
        or "sliding_window" not in free
        or (kind.startswith("qwen") and not settings.get("use_sliding_window"))
    ):
        return {"model_type": "mistral"} if kind == "ministral" else {}
    layers, full = range(settings["num_hidden_layers"]), []
    if "full_attention_layers" in free and (types := settings.get("layer_types")):
        if others := set(types) - {"full_attention", "sliding_attention"}:
            raise Unsupported(f"the layer type {min(others)}")
        full = [layer for layer, one in zip(layers, types, strict=False) if one == "full_attention"]
    elif kind in ("qwen2", "qwen3"):
        full = list(layers[: settings["max_window_layers"]])
    return {"sliding_window": window, "full_attention_layers": full}


def _read_experts(settings: Settings, kind: str) -> Settings:
    if "num_experts" not in ARCHITECTURES[kind].needed:
        return {}
    layers, step = range(settings["num_hidden_layers"]), settings.get("decoder_sparse_step", 1)
    keys = {
        "num_experts": settings.get("num_local_experts") or settings.get("n_routed_experts") or settings["num_experts"],
        "experts_per_token": settings["num_experts_per_tok"],
        "expert_size": settings["intermediate_size" if kind == "mixtral" else "moe_intermediate_size"],
        "normalize_top_k": kind == "mixtral" or bool(settings.get("norm_topk_prob", True)),
        "router_aux_loss": settings.get("router_aux_loss_coef", 0.001),
        "router_z_loss": 0.0,
    }
    if kind == "glm4_moe":
        keys["dense_layers"] = list(layers[: settings["first_k_dense_replace"]])
        keys["shared_experts"] = settings["n_shared_experts"]
    elif kind != "mixtral":
        keys["dense_layers"] = [n for n in layers if n in (settings.get("mlp_only_layers") or ()) or (n + 1) % step]
    if kind == "qwen2_moe":
        keys["shared_experts"], rest = divmod(size := settings["shared_expert_intermediate_size"], keys["expert_size"])
        if rest or not size:
            raise Unsupported(f"shared_expert_intermediate_size={size}")
    if not keys["num_experts"] or len(keys.get("dense_layers", ())) == len(layers):
        raise Unsupported("no layer with experts")
    return keys


def published_biases(config: DecoderConfig) -> dict[str, bool]:
    """Our bias keys, as an export has them. One key of transformers turns on several, so some may be all zeros."""
    groups = _BIAS_KEYS.get(config.model_type or "", {}).values()
    biases = {key: any(getattr(config, other) for other in group) for group in groups for key in group}
    return {"qkv_bias": True} if config.model_type == "qwen2" else biases


def written_settings(config: DecoderConfig) -> Settings:
    kind, biases = config.model_type or "llama", published_biases(config)
    return {
        "architectures": [f"{ARCHITECTURES[kind].class_name}ForCausalLM"],
        "model_type": kind,
        **{theirs: getattr(config, ours) for ours, theirs in _KEYS.items()},
        "hidden_act": "silu",
        "rope_parameters": _written_rope(config),
        "rope_theta": config.rope_theta,
        "attention_dropout": config.attention_dropout or 0.0,
        **{theirs: biases[ours[0]] for theirs, ours in _BIAS_KEYS.get(kind, {}).items()},
        **_written_windows(config, kind),
        **(_written_experts(config, kind) if config.num_experts else {}),
    }


def _written_rope(config: DecoderConfig) -> Settings:
    rope = {
        "rope_type": config.rope_scaling.replace("none", "default"),
        "rope_theta": config.rope_theta,
        "factor": config.rope_factor,
        "original_max_position_embeddings": config.rope_original_length,
        "attention_factor": config.rope_attention_factor,
        "partial_rotary_factor": 1.0 if config.model_type == "glm4_moe" else None,
        **dict(zip(_RAMP_KEYS.get(config.rope_scaling, ()), config.rope_ramp or (), strict=True)),
    }
    return {key: value for key, value in rope.items() if value is not None}


def _written_windows(config: DecoderConfig, kind: str) -> Settings:
    windows = [config.window_of(layer) for layer in range(config.num_layers)]
    settings: Settings = {}
    if kind.startswith(("qwen", "mi")):
        settings["sliding_window"] = config.sliding_window or None
    if kind.startswith("qwen"):
        settings["use_sliding_window"] = bool(config.sliding_window)
    if "full_attention_layers" in ARCHITECTURES[kind].free:
        settings["layer_types"] = ["sliding_attention" if window else "full_attention" for window in windows]
    return settings


def _written_experts(config: DecoderConfig, kind: str) -> Settings:
    settings: Settings = {
        "num_experts_per_tok": config.experts_per_token,
        "router_aux_loss_coef": config.router_aux_loss,
    }
    if kind == "mixtral":
        return settings | {"num_local_experts": config.num_experts, "intermediate_size": config.expert_size}
    settings |= {"moe_intermediate_size": config.expert_size, "norm_topk_prob": config.normalize_top_k}
    if kind == "glm4_moe":
        sizes = {"n_routed_experts": config.num_experts, "n_shared_experts": config.shared_experts}
        layers = {"first_k_dense_replace": len(config.dense_layers), "use_qk_norm": config.qk_norm == "head"}
        return settings | sizes | layers | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
    settings |= {"num_experts": config.num_experts, "mlp_only_layers": config.dense_layers, "decoder_sparse_step": 1}
    if kind == "qwen2_moe":
        settings["shared_expert_intermediate_size"] = config.shared_experts * config.expert_size
    return settings
