"""The keys of a transformers config that describe rotary positions."""

from typing import Any

# What transformers 4 calls the base, where that is not `rope_theta`.
_BASE_KEYS = {
    "gpt_neox": "rotary_emb_base",
    "gpt_neox_japanese": "rotary_emb_base",
    "modernbert-decoder": "global_rope_theta",
}
# Architectures with RoPE settings per layer type, and transformers 4's key for the base of their sliding-window layers.
_LOCAL_BASE_KEYS = {
    "gemma3_text": "rope_local_base_freq",
    "gemma3n_text": "rope_local_base_freq",
    "modernbert-decoder": "local_rope_theta",
    "olmo3": None,
}


def with_transformers4_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Add the RoPE keys of transformers 4, which ignores `rope_parameters` and would silently use defaults."""
    config = {key: with_transformers4_keys(value) if _is_part(value) else value for key, value in config.items()}
    kind, rope = config.get("model_type", ""), config.get("rope_parameters") or {}
    older: dict[str, Any] = {}
    if kind in _LOCAL_BASE_KEYS and rope:
        if local := _LOCAL_BASE_KEYS[kind]:
            older[local] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" not in rope:
        return config
    scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
    method = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind in ("phi3", "phi4_multimodal") and method != "default":  # These accept no other key.
        scaling = {"type": method, "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
    elif method != "default":
        scaling["type"] = method
    older["rope_theta"] = older[_BASE_KEYS.get(kind, "rope_theta")] = rope["rope_theta"]
    older["rope_scaling"] = None if scaling.keys() <= {"rope_type", "type"} else scaling
    if "partial_rotary_factor" in rope:
        older["partial_rotary_factor"] = rope["partial_rotary_factor"]
        if kind.startswith("gpt_neox"):
            older["rotary_pct"] = rope["partial_rotary_factor"]
    return config | older


def with_context_length(config: dict[str, Any], length: int) -> dict[str, Any]:
    """Raise `max_position_embeddings` to `length`, unless the logits depend on it."""
    if _is_part(config.get("text_config")):
        return config | {"text_config": with_context_length(config["text_config"], length)}
    rope = config.get("rope_parameters") or {}
    kinds_of_layer = [value for value in rope.values() if isinstance(value, dict)] or [rope]
    # This never enlarges a table of learned positions, because no run can be longer than its table.
    if (config.get("max_position_embeddings") or length) < length and all(map(_ignores_the_length, kinds_of_layer)):
        return config | {"max_position_embeddings": length}
    return config


def _ignores_the_length(rope: dict[str, Any]) -> bool:
    method = rope.get("rope_type") or rope.get("type") or "default"
    return method in ("default", "linear") or (
        method in ("yarn", "llama3") and bool(rope.get("factor") and rope.get("original_max_position_embeddings"))
    )


def _is_part(value: Any) -> bool:
    """Whether it is the config of a part of the model, such as `text_config`."""
    return isinstance(value, dict) and "model_type" in value
