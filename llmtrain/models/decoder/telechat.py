"""TeleChat's folders, which differ from LLaMA's in names and a few options. Their remote code is never run."""

from collections.abc import Callable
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
from llmtrain.models.decoder.llama import LlamaFormat, read_decoder
from llmtrain.models.weights.base import Published, Weights
from llmtrain.models.weights.base_files import BaseFiles, without_code
from llmtrain.models.weights.published import PublishedFormat
from llmtrain.storage.tensor_files import LazyTensor
from llmtrain.system.console import logger

_PREFIX = "transformer."
# Pairs of our name and the published name.
_NAMES = (
    ("model.embed_tokens.", f"{_PREFIX}word_embeddings."),
    ("model.norm.", f"{_PREFIX}ln_f."),
    ("model.layers.", f"{_PREFIX}h."),
    (".self_attn.q_proj", ".self_attention.query"),
    (".self_attn.kv_proj", ".self_attention.key_value"),
    (".self_attn.o_proj", ".self_attention.dense"),
)
# Our config keys, and their published names.
_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_layers": "n_layer",
    "num_heads": "n_head",
    "intermediate_size": "ffn_hidden_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "layer_norm_epsilon",
    "context_length": "training_seqlen",
}


class TelechatFormat(PublishedFormat):
    NAME = "telechat"

    def recognises(self, settings: dict[str, Any]) -> bool:
        return settings.get("model_type") == "telechat"

    def published_name(self, name: str) -> str:
        for ours, theirs in _NAMES:
            name = name.replace(ours, theirs)
        return name

    def architecture(self, folder: Path, settings: dict[str, Any]) -> ModelConfig:
        for key in ("embed_layernorm", "apply_residual_connection_post_layernorm"):
            if settings.get(key):
                raise InputError(f"{folder / 'config.json'} sets {key}, which is supported only when false.")
        settings = {"tie_word_embeddings": True, "layer_norm_epsilon": 1e-5, "training_seqlen": 8192} | settings
        keys = {ours: settings[theirs] for ours, theirs in _KEYS.items()} | {
            "family": "telechat",
            "num_kv_heads": settings.get("num_key_value_heads") or 0,
            "rope_theta": settings.get("rope_theta") or 10000.0,
            # The first generation has this in its code: 4096 in 7B, whose head is tied, and 8192 in 12B.
            "base_length": settings.get("base_seqlen") or (4096 if settings["tie_word_embeddings"] else 8192),
            "attention_dropout": settings.get("attention_dropout") or None,
            "hidden_dropout": settings.get("hidden_dropout") or None,
        }
        return parse_model_config(keys)

    def read(self, folder: Path, config: ModelConfig, source: Published) -> Weights:
        weights = read_decoder(folder, config, source, _PREFIX, self.published_name)
        if weights.config == config:
            return weights
        # The head turned out to be untied, so the values that `architecture` derives from that flag change too.
        untied = (source.config or {}) | {"tie_word_embeddings": False}
        return replace(weights, config=self.architecture(folder, untied))

    def write(self, weights: Weights) -> Published:
        config = weights.config
        assert isinstance(config, TelechatConfig)
        theirs = weights.base_files().settings()
        # The authors' remote code reads these keys, so the base's values take precedence.
        remote_code_keys = {
            "auto_map": {
                "AutoConfig": "configuration_telechat.TelechatConfig",
                "AutoModelForCausalLM": "modeling_telechat.TelechatForCausalLM",
            },
            "seq_length": config.context_length,
            "logn": False,
            "flash_attn": True,
        }
        # vLLM runs both architecture names with one class, and the second has been registered for longer.
        is_first = theirs.get("architectures") == ["TeleChatForCausalLM"]
        settings = {key: theirs.get(key, usual) for key, usual in remote_code_keys.items()} | {
            "architectures": ["TeleChatForCausalLM" if is_first else "TeleChat2ForCausalLM"],
            "model_type": "telechat",
            **{published: getattr(config, ours) for ours, published in _KEYS.items()},
            "num_key_value_heads": config.num_kv_heads,
            "rope_theta": config.rope_theta,
            "base_seqlen": config.base_length,
            "attention_dropout": config.attention_dropout or 0.0,
            "hidden_dropout": config.hidden_dropout or 0.0,
            "embed_layernorm": False,
            "apply_residual_connection_post_layernorm": False,
        }
        tensors = {self.published_name(name): tensor for name, tensor in weights.tensors.items()}
        return Published(self.NAME, tensors, settings)

    def writers(self) -> dict[str, Callable[[Weights], Published]]:
        return {self.NAME: self.write, LlamaFormat.NAME: _write_as_llama}

    def with_context_length(self, settings: dict[str, Any], length: int) -> dict[str, Any]:
        """The logits depend on `training_seqlen`, so raise only the two keys that inference servers read."""
        if not self.recognises(settings):
            return super().with_context_length(settings, length)
        length = max(length, settings["seq_length"], settings.get("max_position_embeddings") or 0)
        return settings | {"seq_length": length, "max_position_embeddings": length}

    def warn_on_export(self, config: ModelConfig, format_name: str, base: BaseFiles) -> None:
        assert isinstance(config, TelechatConfig)
        if format_name == self.NAME and base.files == without_code(base.files):
            logger.warning("To load this in transformers, copy the authors' *.py files into it, or use --format llama.")
        if format_name == LlamaFormat.NAME and base.seq_len > (limit := config.context_length):
            logger.warning(f"As a LLaMA, this model gives different logits past model.context_length={limit} tokens.")


def _write_as_llama(weights: Weights) -> Published:
    """Write an equivalent LLaMA. They differ only past the context length, where TeleChat rescales its RoPE."""
    config = weights.config
    assert isinstance(config, TelechatConfig)
    tensors = {}
    for name, tensor in weights.tensors.items():
        if ".kv_proj." not in name:
            tensors[name] = tensor
            continue
        for half, part in enumerate(("k_proj", "v_proj")):
            shape, read_half = (tensor.shape[0] // 2, tensor.shape[1]), partial(_half, tensor, config.head_size, half)
            tensors[name.replace("kv_proj", part)] = LazyTensor(shape, tensor.dtype, read_half)
    shared = {key: getattr(config, key) for key in vars(DecoderConfig())}
    as_llama = replace(DecoderConfig(**shared), family="llama", rope_theta=config.rotary(1)[0])
    return LlamaFormat().write(Weights(weights.path, as_llama, tensors))


def _half(fused: LazyTensor, head_size: int, half: int) -> Tensor:
    return fused.read().unflatten(0, (-1, 2, head_size))[:, half].flatten(0, 1)
