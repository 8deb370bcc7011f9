"""The model families. Each states its own initialisation, parameter groups, costs and published names."""

from collections.abc import Callable
from typing import Any

import torch

from llmtrain.config.model import ModelConfig
from llmtrain.models.base import LanguageModel
from llmtrain.models.decoder import Decoder

_FAMILIES: dict[str, Callable[[Any], LanguageModel]] = {"llama": Decoder}


def build_model(config: ModelConfig) -> LanguageModel:
    """The model on the meta device: every name and shape, and no memory."""
    assert config.vocab_size > 0, "the vocabulary is resolved before any weight exists"
    with torch.device("meta"):
        return _FAMILIES[config.family](config.completed())
