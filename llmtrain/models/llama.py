"""LLaMA as Hugging Face folders publish it."""

from pathlib import Path
from typing import Any

import torch

from llmtrain.config.validation import parse_model_config
from llmtrain.errors import InputError
from llmtrain.models.weights import Weights, tensors_in_folder
from llmtrain.tensor_files import LazyTensor

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def read_llama(folder: Path, published: dict[str, Any]) -> Weights:
    rope = published.get("rope_scaling") or published.get("rope_parameters") or {}
    config = parse_model_config(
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
    for key, value, supported in (
        ("rope scaling", rope.get("rope_type") or rope.get("type"), "default"),
        ("hidden_act", published.get("hidden_act"), "silu"),
        ("head_dim", published.get("head_dim"), config.hidden_size // config.num_heads),
    ):
        if value not in (None, supported):
            raise InputError(f"{folder / 'config.json'} has {key} {value}; the LLaMA2 decoder supports {supported}.")

    # Older checkpoints store the rotary frequencies, which follow from the config.
    tensors = {name: tensor for name, tensor in tensors_in_folder(folder).items() if not name.endswith(".inv_freq")}
    if published.get("tie_word_embeddings"):
        drop_tied_head(tensors, folder)
    return Weights(folder, config, tensors)


def drop_tied_head(tensors: dict[str, LazyTensor], folder: Path) -> None:
    """A tied matrix may be stored under either name, or under both."""
    if HEAD not in tensors:
        return
    head = tensors.pop(HEAD)
    if (embedding := tensors.setdefault(EMBEDDING, head)) is not head and not torch.equal(
        embedding.read(), head.read()
    ):
        raise InputError(
            f"{folder / 'config.json'} ties the head to the embedding, but {HEAD} differs from it. "
            "Set tie_word_embeddings to false there."
        )
