"""Folders of any other architecture that transformers has."""

import re
from pathlib import Path
from typing import Any

from llmtrain.config.model import HfConfig, ModelConfig
from llmtrain.errors import InputError, first_line
from llmtrain.models import build_model
from llmtrain.models.weights import Published, Weights
from llmtrain.tensor_files import LazyTensor

# Masks and rotary tables that older releases stored, and that follow from the config.
_DERIVED = re.compile(r".*(\.inv_freq|\.position_ids|\.masked_bias|\.causal_mask|att(n|ention)\.bias)")


def architecture(folder: Path, published: dict[str, Any]) -> ModelConfig:
    if not published.get("model_type"):
        raise KeyError("model_type")
    return build_model(HfConfig(vocab_size=published["vocab_size"], config=str(folder), settings=published)).config


def read(folder: Path, config: ModelConfig, source: Published) -> Weights:
    model: Any = build_model(config)
    parameters = dict(model.named_parameters())
    canonical = {id(parameter): name for name, parameter in parameters.items()}
    names = {name: canonical[id(parameter)] for name, parameter in model.named_parameters(remove_duplicate=False)}

    tensors: dict[str, LazyTensor] = {}
    for stored, tensor in source.tensors.items():
        # A base model's folder has no prefix, and a tied parameter may stand under any of its names.
        name = names.get(stored) or names.get(f"{model.inner.base_model_prefix}.{stored}")
        if name or not _DERIVED.fullmatch(stored):
            tensors.setdefault(name or stored, tensor)
    if parameters.keys() - tensors.keys() and tensors.keys() - parameters.keys():
        tensors = _converted(folder, type(model.inner))
    return Weights(folder, model.config, tensors, source)


def _converted(folder: Path, model_class: Any) -> dict[str, LazyTensor]:
    """transformers renames or merges some architectures' tensors as it loads them. That takes the whole model."""
    try:
        loaded, report = model_class.from_pretrained(folder, output_loading_info=True, weights_only=True)
    except Exception as error:  # transformers raises many types here.
        raise InputError(f"transformers cannot load the weights in {folder}: {first_line(error)}.") from None
    tensors = {
        name: LazyTensor(tuple(parameter.shape), parameter.dtype, parameter.detach)
        for name, parameter in loaded.named_parameters()
        if name not in report["missing_keys"]
    }
    return tensors | {name: LazyTensor.zeros((), loaded.dtype) for name in report["unexpected_keys"]}


def write(weights: Weights) -> Published:
    assert isinstance(weights.config, HfConfig)
    return Published("hf", weights.tensors, weights.config.settings)
