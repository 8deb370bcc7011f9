"""Reading and writing LLaMA's Hugging Face folders."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from llmtrain.config.families.base import ModelConfig
from llmtrain.config.families.llama import DecoderConfig
from llmtrain.config.validation import parse_model_config
from llmtrain.models import build_model
from llmtrain.models.hf.published import HfFormat
from llmtrain.models.weights.base import Published, Tensors, Weights, are_equal, without_extras
from llmtrain.models.weights.published import PublishedFormat
from llmtrain.storage.tensor_files import LazyTensor

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Our keys that transformers has too, each with its name and its default there.
_KEYS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", 32000),
    "hidden_size": ("hidden_size", 4096),
    "num_layers": ("num_hidden_layers", 32),
    "num_heads": ("num_attention_heads", 32),
    "intermediate_size": ("intermediate_size", 11008),
    "tie_embeddings": ("tie_word_embeddings", False),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "context_length": ("max_position_embeddings", 2048),
}


class LlamaFormat(PublishedFormat):
    NAME = "llama"

    def recognises(self, settings: dict[str, Any]) -> bool:
        """Later models of this type have options that our decoder lacks, so transformers' code runs those."""
        if settings.get("model_type") != "llama":
            return False
        settings = dict(_KEYS.values()) | settings
        rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        usual_head = settings["hidden_size"] // settings["num_attention_heads"] if settings.get("head_dim") else None
        return (
            (rope.get("rope_type") or rope.get("type")) in (None, "default")
            and settings.get("hidden_act") in (None, "silu")
            and settings.get("head_dim") == usual_head
            and settings.get("is_causal", True)
        )

    def architecture(self, folder: Path, settings: dict[str, Any]) -> ModelConfig:
        rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        keys = {ours: settings.get(theirs, default) for ours, (theirs, default) in _KEYS.items()} | {
            "family": "llama",
            "num_kv_heads": settings.get("num_key_value_heads") or 0,
            "rope_theta": rope.get("rope_theta") or settings.get("rope_theta") or 10000.0,
            "qkv_bias": settings.get("attention_bias", False),
            "attention_output_bias": settings.get("attention_bias", False),
            "gate_up_bias": settings.get("mlp_bias", False),
            "down_bias": settings.get("mlp_bias", False),
            "attention_dropout": settings.get("attention_dropout") or None,
        }
        return parse_model_config(keys)

    def read(self, folder: Path, config: ModelConfig, source: Published) -> Weights:
        return read_decoder(folder, config, source, "model.")

    def write(self, weights: Weights) -> Published:
        config = weights.config
        assert isinstance(config, DecoderConfig)
        attention_bias = config.qkv_bias or config.attention_output_bias
        mlp_bias = config.gate_up_bias or config.down_bias
        tensors = dict(weights.tensors)
        # transformers has biases on all of a layer's projections or on none.
        for name, tensor in weights.tensors.items():
            if name.endswith("_proj.weight") and (attention_bias if ".self_attn." in name else mlp_bias):
                zeros = LazyTensor.zeros(tensor.shape[:1], tensor.dtype)
                tensors.setdefault(name.removesuffix("weight") + "bias", zeros)
        settings = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            **{theirs: getattr(config, ours) for ours, (theirs, _) in _KEYS.items()},
            "num_key_value_heads": config.num_kv_heads,
            "hidden_act": "silu",
            "rope_parameters": {"rope_type": "default", "rope_theta": config.rotary(1)[0]},
            "rope_theta": config.rotary(1)[0],
            "attention_dropout": config.attention_dropout or 0.0,
            "attention_bias": attention_bias,
            "mlp_bias": mlp_bias,
        }
        return Published("llama", tensors, settings)

    def for_peft(self, base: Weights) -> tuple[ModelConfig, Tensors, ModelConfig]:
        """Adapters are trained on transformers' LLaMA, which may have more biases than ours."""
        published = self.write(base)
        assert published.config
        runs_as = HfFormat().architecture(base.path, published.config)
        return self.architecture(base.path, published.config), published.tensors, runs_as


def read_decoder(
    folder: Path, config: ModelConfig, source: Published, prefix: str, published_name: Callable[[str], str] = str
) -> Weights:
    """Like transformers, accept names whose `prefix` is missing or doubled, and either name of a tied matrix."""
    assert isinstance(config, DecoderConfig)
    ours = {published_name(name): name for name in build_model(config.untied()).specs}
    tensors = {}
    for stored, tensor in source.tensors.items():
        others = (name for name in (prefix + stored, stored.removeprefix(prefix)) if name not in source.tensors)
        tensors[next((ours[name] for name in (stored, *others) if name in ours), stored)] = tensor
    if config.tie_embeddings and HEAD in tensors:
        if are_equal(tensors.setdefault(EMBEDDING, tensors[HEAD]), tensors[HEAD]):
            del tensors[HEAD]
        else:  # transformers trusts the tensors over the flag.
            config = config.untied()
    wanted = [name for name in ours.values() if name != HEAD or not config.tie_embeddings]
    return Weights(folder, config, without_extras(tensors, wanted, folder, published_name), source, published_name)
