"""TeleChat's folders. Their code is never run: they differ from LLaMA's in names and in a few options."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from llmtrain.config.families.base import ModelConfig
from llmtrain.config.families.llama import DecoderConfig
from llmtrain.config.families.telechat import TelechatConfig
from llmtrain.config.validation import parse_model_config
from llmtrain.errors import InputError
from llmtrain.models.decoder import llama
from llmtrain.models.weights.base import Published, Weights
from llmtrain.storage.tensor_files import LazyTensor

_PREFIX = "transformer."
# Ours, and theirs.
_NAMES = (
    ("model.embed_tokens.", f"{_PREFIX}word_embeddings."),
    ("model.norm.", f"{_PREFIX}ln_f."),
    ("model.layers.", f"{_PREFIX}h."),
    (".self_attn.q_proj", ".self_attention.query"),
    (".self_attn.kv_proj", ".self_attention.key_value"),
    (".self_attn.o_proj", ".self_attention.dense"),
)


def published_name(name: str) -> str:
    for ours, theirs in _NAMES:
        name = name.replace(ours, theirs)
    return name


def architecture(folder: Path, published: dict[str, Any]) -> ModelConfig:
    for key in ("embed_layernorm", "apply_residual_connection_post_layernorm"):
        if published.get(key):
            raise InputError(f"{folder / 'config.json'} sets {key}, which is supported only when false.")
    tied = published.get("tie_word_embeddings", True)
    return parse_model_config(
        {
            "family": "telechat",
            "vocab_size": published["vocab_size"],
            "hidden_size": published["hidden_size"],
            "num_layers": published["n_layer"],
            "num_heads": published["n_head"],
            "num_kv_heads": published.get("num_key_value_heads") or 0,
            "intermediate_size": published["ffn_hidden_size"],
            "tie_embeddings": tied,
            "norm_eps": published.get("layer_norm_epsilon", 1e-5),
            "rope_theta": published.get("rope_theta") or 10000.0,
            "context_length": published.get("training_seqlen", 8192),
            # The first generation has this in its code: 4096 in 7B, whose head is tied, and 8192 in 12B.
            "base_length": published.get("base_seqlen") or (4096 if tied else 8192),
            "attention_dropout": published.get("attention_dropout") or None,
            "hidden_dropout": published.get("hidden_dropout") or None,
        }
    )


def read(folder: Path, config: ModelConfig, source: Published) -> Weights:
    weights = llama.decoder_weights(folder, config, source, _PREFIX, published_name)
    if weights.config == config:
        return weights
    # The head is its own after all, and what `architecture` inferred from the flag must be inferred again.
    return replace(weights, config=architecture(folder, (source.config or {}) | {"tie_word_embeddings": False}))


def write(weights: Weights) -> Published:
    config = weights.config
    assert isinstance(config, TelechatConfig)
    theirs = weights.base_files().settings()
    # The base's own code needs the base's own values of these.
    for_the_code = {
        "auto_map": {
            "AutoConfig": "configuration_telechat.TelechatConfig",
            "AutoModelForCausalLM": "modeling_telechat.TelechatForCausalLM",
        },
        "seq_length": config.context_length,
        "logn": False,
        "flash_attn": True,
    }
    # vLLM runs both of its names with one class, and the second has been registered for longer.
    is_first = theirs.get("architectures") == ["TeleChatForCausalLM"]
    published = {key: theirs.get(key, usual) for key, usual in for_the_code.items()} | {
        "architectures": ["TeleChatForCausalLM" if is_first else "TeleChat2ForCausalLM"],
        "model_type": "telechat",
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "n_layer": config.num_layers,
        "n_head": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "ffn_hidden_size": config.intermediate_size,
        "tie_word_embeddings": config.tie_embeddings,
        "layer_norm_epsilon": config.norm_eps,
        "rope_theta": config.rope_theta,
        "training_seqlen": config.context_length,
        "base_seqlen": config.base_length,
        "attention_dropout": config.attention_dropout or 0.0,
        "hidden_dropout": config.hidden_dropout or 0.0,
        "embed_layernorm": False,
        "apply_residual_connection_post_layernorm": False,
    }
    return Published("telechat", {published_name(name): tensor for name, tensor in weights.tensors.items()}, published)


def write_as_llama(weights: Weights) -> Published:
    """The same model up to its context length; past it, TeleChat's rotation changes and LLaMA's does not."""
    config = weights.config
    assert isinstance(config, TelechatConfig)
    tensors = {}
    for name, tensor in weights.tensors.items():
        if ".kv_proj." not in name:
            tensors[name] = tensor
            continue
        for half, part in enumerate(("k_proj", "v_proj")):
            read_half = partial(_half, tensor, config.head_size, half)
            tensors[name.replace("kv_proj", part)] = LazyTensor(
                (tensor.shape[0] // 2, tensor.shape[1]), tensor.dtype, read_half
            )
    shared = {key: getattr(config, key) for key in vars(DecoderConfig())}
    as_llama = replace(DecoderConfig(**shared), family="llama", rope_theta=config.rotary(1)[0])
    return llama.write(Weights(weights.path, as_llama, tensors))


def _half(fused: LazyTensor, head_size: int, half: int) -> Tensor:
    return fused.read().unflatten(0, (-1, 2, head_size))[:, half].flatten(0, 1)
