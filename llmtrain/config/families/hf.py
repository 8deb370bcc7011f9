"""`model=hf`: any causal language model of transformers."""

import re
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self

from llmtrain.config.families.base import Family, ModelConfig
from llmtrain.config.values import ChangesLoss, Count, Free, Text
from llmtrain.errors import InputError, did_you_mean

_TRAINING_KEY = re.compile("drop|aux_loss_coef")
_ROPE_KEYS = (
    *("rope_theta", "rope_type", "type", "factor", "original_max_position_embeddings", "partial_rotary_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
)


@dataclass
class HfConfig(ModelConfig):
    """A size of 0 means the transformers config's value. models/hf/ fills it in, because that needs transformers."""

    CONTEXT_KEYS = ("settings.rope_parameters",)

    family: str = "hf"
    hidden_size: Count = 0
    num_layers: Count = 0
    config: Free[Text] = "gpt2"
    """The architecture: a transformers model type, a hub name, a folder or a `config.json`."""
    settings: ChangesLoss[dict[str, Any]] = field(default_factory=dict)
    """Keys of the transformers config to change, as in `model.settings.attn_pdrop=0`."""

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | {"settings": self.settings}

    def with_training_keys(self, wanted: ModelConfig) -> Self:
        given = wanted.settings if isinstance(wanted, HfConfig) else {}
        changed = {key: value for key, value in given.items() if _TRAINING_KEY.search(key) and key in self.settings}
        return replace(self, init_from=wanted.init_from, settings=self.settings | changed)

    def with_context(self, changes: dict[str, Any]) -> Self:
        text = self.settings.get("text_config") or self.settings
        rope = deepcopy(text.get("rope_parameters"))
        if not (rope and changes):
            return self
        for key, value in changes.items():
            *path, leaf = key.split(".")[2:] or [""]
            if leaf not in _ROPE_KEYS:
                raise InputError(
                    f"model.{key} is not a RoPE setting.{did_you_mean(leaf, _ROPE_KEYS)} "
                    f"They are {', '.join(_ROPE_KEYS)}."
                )
            reduce(lambda part, name: part.setdefault(name, {}), path, rope)[leaf] = value
        if rope.get("rope_type") in ("yarn", "llama3"):  # Then an export can state a longer context.
            rope.setdefault("original_max_position_embeddings", text.get("max_position_embeddings"))
        return self._with(rope_parameters=rope)

    def with_vocab_size(self, size: int) -> Self:
        return self if size == self.vocab_size else replace(self._with(vocab_size=size), vocab_size=size)

    def untied(self) -> Self:
        return self._with(tie_word_embeddings=False)

    def _with(self, **changes: Any) -> Self:
        """Change `settings`, and also the `text_config` in which a multimodal model keeps them."""
        if text := self.settings.get("text_config"):
            changes = changes | {"text_config": text | changes}
        return replace(self, settings=self.settings | changes)


FAMILY = Family(
    HfConfig, model="llmtrain.models.hf.model:HfModel", published_format="llmtrain.models.hf.published:HfFormat"
)
