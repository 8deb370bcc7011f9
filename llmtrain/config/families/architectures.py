"""Which of the decoder's options each architecture of transformers has. A model must fit one, to be exportable."""

import json
from dataclasses import dataclass, field
from typing import Any

from llmtrain.errors import InputError

# The options that only some architectures have, each at the value that turns it off.
_PLAIN = {
    "qkv_bias": False,
    "attention_output_bias": False,
    "gate_up_bias": False,
    "down_bias": False,
    "qk_norm": "none",
    "post_norm": False,
    "sliding_window": 0,
    "full_attention_layers": [],
    "num_experts": 0,
    "shared_experts": 0,
    "dense_layers": [],
    "normalize_top_k": True,
    "router": "softmax",
}
_ATTENTION_BIASES = ("qkv_bias", "attention_output_bias")
_WINDOWS = ("sliding_window", "full_attention_layers")
_ROUTING = ("dense_layers", "normalize_top_k")


@dataclass(frozen=True)
class Architecture:
    class_name: str
    free: tuple[str, ...]
    """The options that may have any value."""
    fixed: dict[str, Any] = field(default_factory=dict)
    """The options that are always on, with their values."""
    needed: dict[str, int] = field(default_factory=dict)
    """The options that may have any value but 0, each with a value to suggest."""


# By `model_type`, the simplest first.
ARCHITECTURES = {
    "llama": Architecture("Llama", (*_ATTENTION_BIASES, "gate_up_bias", "down_bias")),
    "mistral": Architecture("Mistral", ("sliding_window",)),
    "ministral": Architecture("Ministral", ("full_attention_layers",), needed={"sliding_window": 4096}),
    "qwen2": Architecture("Qwen2", ("qkv_bias", *_WINDOWS)),
    "qwen3": Architecture("Qwen3", (*_ATTENTION_BIASES, *_WINDOWS), {"qk_norm": "head"}),
    "olmo2": Architecture("Olmo2", _ATTENTION_BIASES, {"qk_norm": "all_heads", "post_norm": True}),
    "mixtral": Architecture("Mixtral", ("sliding_window",), needed={"num_experts": 8}),
    "qwen2_moe": Architecture("Qwen2Moe", ("qkv_bias", *_ROUTING), needed={"num_experts": 8, "shared_experts": 1}),
    "qwen3_moe": Architecture(
        "Qwen3Moe", (*_ATTENTION_BIASES, "sliding_window", *_ROUTING), {"qk_norm": "head"}, {"num_experts": 8}
    ),
    "glm4_moe": Architecture(
        "Glm4Moe", ("qkv_bias", "qk_norm", "shared_experts", *_ROUTING), {"router": "sigmoid"}, {"num_experts": 8}
    ),
}


def changes_for(config: Any, model_type: str) -> dict[str, Any]:
    """The keys to change, with their new values, for a completed `DecoderConfig` to fit this architecture."""
    architecture = ARCHITECTURES[model_type]
    wanted = {key: value for key, value in (_PLAIN | architecture.fixed).items() if key not in architecture.free}
    wanted |= {key: getattr(config, key) or value for key, value in architecture.needed.items()}
    if model_type == "llama" and config.hidden_size % config.num_heads:
        wanted["hidden_size"] = config.num_heads * config.head_dim
    if model_type == "glm4_moe":  # Its dense layers come first.
        wanted["dense_layers"] = list(range(len(set(config.dense_layers))))
        wanted["qk_norm"] = config.qk_norm.replace("all_heads", "head")
    return {key: value for key, value in wanted.items() if getattr(config, key) != value}


def architecture_for(config: Any) -> str:
    """The `model_type` of a completed `DecoderConfig`. If none fits, the error suggests the nearest ones."""
    changes = {name: changes_for(config, name) for name in ARCHITECTURES}
    if config.model_type:
        for name in changes.keys() - {config.model_type}:
            changes[name]["model_type"] = name
    # A mixture stays a mixture, and a dense model dense.
    nearest = sorted(changes, key=lambda name: ("num_experts" in changes[name], len(changes[name])))
    if not changes[nearest[0]]:
        return nearest[0]
    problem = (
        f"model.model_type={config.model_type} lacks" if config.model_type else "No architecture in transformers has"
    )
    remedies = {as_overrides(changes[name]): name for name in reversed(nearest)}  # Each for its simplest architecture.
    best = [f"{one} for {name}" for name in nearest if remedies[one := as_overrides(changes[name])] == name][:2]
    raise InputError(
        f"{problem} this combination of options, so the model could not be exported. Set {', or '.join(best)}."
    )


def as_overrides(changes: dict[str, Any]) -> str:
    values = {key: json.dumps(value, separators=(",", ":")).strip('"') for key, value in changes.items()}
    return " ".join(f"model.{key}={value}" for key, value in values.items())
