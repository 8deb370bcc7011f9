"""The model families. Each states its own initialisation, parameter groups, costs and published names."""

from pkgutil import resolve_name

from llmtrain.config.families import family_named
from llmtrain.config.families.base import ModelConfig
from llmtrain.models.base import LanguageModel


def build_model(config: ModelConfig) -> LanguageModel:
    """The model on the meta device: every name and shape, and no memory. Its `config` has nothing left to derive."""
    assert config.vocab_size > 0, "the vocabulary is resolved before any weight exists"
    return resolve_name(family_named(config.family).model).on_meta_device(config.completed())
