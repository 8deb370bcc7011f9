"""LLaMA as Hugging Face folders publish it."""

from pathlib import Path
from typing import Any

import torch

from llmtrain.config.model import DecoderConfig, ModelConfig
from llmtrain.config.validation import parse_model_config
from llmtrain.errors import InputError
from llmtrain.models.weights import Published, Weights
from llmtrain.tensor_files import LazyTensor

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def is_llama2(published: dict[str, Any]) -> bool:
    """Later models of this type have options that our decoder lacks, and are left to transformers' code."""
    rope = published.get("rope_scaling") or published.get("rope_parameters") or {}
    usual_head = published["hidden_size"] // published["num_attention_heads"] if published.get("head_dim") else None
    return (
        (rope.get("rope_type") or rope.get("type")) in (None, "default")
        and published.get("hidden_act") in (None, "silu")
        and published.get("head_dim") == usual_head
    )


def architecture(folder: Path, published: dict[str, Any]) -> ModelConfig:
    rope = published.get("rope_scaling") or published.get("rope_parameters") or {}
    return parse_model_config(
        {
            "family": "llama",
            "vocab_size": published["vocab_size"],
            "hidden_size": published["hidden_size"],
            "num_layers": published["num_hidden_layers"],
            "num_heads": published["num_attention_heads"],
            "num_kv_heads": published.get("num_key_value_heads") or 0,
            "intermediate_size": published["intermediate_size"],
            "tie_embeddings": published.get("tie_word_embeddings", False),
            "norm_eps": published.get("rms_norm_eps", 1e-6),
            "rope_theta": rope.get("rope_theta") or published.get("rope_theta") or 10000.0,
            "context_length": published.get("max_position_embeddings", 2048),
            "qkv_bias": published.get("attention_bias", False),
            "attention_output_bias": published.get("attention_bias", False),
            "gate_up_bias": published.get("mlp_bias", False),
            "down_bias": published.get("mlp_bias", False),
            "attention_dropout": published.get("attention_dropout") or None,
        }
    )


def read(folder: Path, config: ModelConfig, source: Published) -> Weights:
    return Weights(folder, config, parameters_among(source.tensors, folder, config), source)


def write(weights: Weights) -> Published:
    config = weights.config
    assert isinstance(config, DecoderConfig)
    attention_bias, mlp_bias = config.qkv_bias or config.attention_output_bias, config.gate_up_bias or config.down_bias
    tensors = dict(weights.tensors)
    # transformers has biases on all of a layer's projections or on none.
    for name, tensor in weights.tensors.items():
        if name.endswith("_proj.weight") and (attention_bias if ".self_attn." in name else mlp_bias):
            tensors.setdefault(name.removesuffix("weight") + "bias", LazyTensor.zeros(tensor.shape[:1], tensor.dtype))
    published = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "intermediate_size": config.intermediate_size,
        "hidden_act": "silu",
        "tie_word_embeddings": config.tie_embeddings,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rotary(1)[0],
        "max_position_embeddings": config.context_length,
        "attention_bias": attention_bias,
        "mlp_bias": mlp_bias,
    }
    return Published("llama", tensors, published)


def parameters_among(stored: dict[str, LazyTensor], folder: Path, config: ModelConfig) -> dict[str, LazyTensor]:
    """Older checkpoints also store the rotary frequencies, and a tied matrix under either name or both."""
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(".inv_freq")}
    if isinstance(config, DecoderConfig) and config.tie_embeddings and HEAD in tensors:
        head = tensors.pop(HEAD)
        embedding = tensors.setdefault(EMBEDDING, head)
        if embedding is not head and not torch.equal(embedding.read(), head.read()):
            raise InputError(
                f"{folder / 'config.json'} ties the head to the embedding, but {HEAD} differs from it. "
                "Set tie_word_embeddings to false there."
            )
    return tensors
