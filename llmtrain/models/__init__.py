"""The model code: the LLaMA-like `decoder/`, `rwkv/`, `hf/`, the shared `layers/`, LoRA and `weights/` on disk.

Start with `LanguageModel` in `base.py`, then read `decoder/model.py`. Families are listed in config/families/.
"""

from pkgutil import resolve_name

from llmtrain.config.families import family_named
from llmtrain.config.families.base import ModelConfig
from llmtrain.models.base import LanguageModel


def build_model(config: ModelConfig) -> LanguageModel:
    """Build the model on the meta device, where it takes no memory. Its `config` has every derived size."""
    assert config.vocab_size > 0, "the vocabulary is resolved before any weight exists"
    return resolve_name(family_named(config.family).model).on_meta_device(config.completed())
