"""`model=hf`: any causal language model of transformers."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from llmtrain.config.families.base import Family, ModelConfig
from llmtrain.config.values import ChangesLoss, Count, Free, Text


@dataclass
class HfConfig(ModelConfig):
    """A size of 0 means the transformers config's value. models/hf/ fills it in, because that needs transformers."""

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
        dropouts = {key: value for key, value in given.items() if "drop" in key and key in self.settings}
        return replace(self, init_from=wanted.init_from, settings=self.settings | dropouts)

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
