"""The `Family` record, and the `model` keys that all families have."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Self

from llmtrain.config.values import Count, Free, Positive, Text, resume_rules
from llmtrain.errors import InputError


@dataclass
class ModelConfig:
    """The `model` section. A family adds its own keys in a subclass.

    A key marked with an `OnResume` rule, such as `Free[...]`, is a training key. The others are the fixed architecture.
    """

    # A plug-in names its `LanguageModel` here. It becomes `Family.model`.
    MODEL: ClassVar[str]
    # The keys of the architecture that a context extension may change, although there are weights.
    CONTEXT_KEYS: ClassVar[tuple[str, ...]] = ()

    family: str = ""
    """Which model code runs; set by `model=`."""
    init_from: Free[Text | None] = None
    """Start from these weights, with their architecture and tokenizer: a run, checkpoint, folder, hub name or .pth."""
    vocab_size: Count = 0
    """Vocabulary size; 0 takes it from the tokenizer, else the data's `.meta.json`, else a full scan of the data."""
    hidden_size: Positive = 128
    """Width of the residual stream."""
    num_layers: Positive = 4
    """Number of blocks."""
    num_heads: Count = 0
    """Number of attention heads; 0 derives it from `hidden_size`."""
    num_kv_heads: Count = 0
    """Number of key and value heads, for grouped-query attention; 0 means `num_heads`."""
    intermediate_size: Count = 0
    """Width of the feed-forward layer; 0 derives it from `hidden_size`."""

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def expert_layers(self) -> list[int]:
        """The blocks whose experts llmtrain routes itself."""
        return []

    @property
    def uses_family_templates(self) -> bool:
        """Whether the family's own chat template suits this model, if its tokenizer has none."""
        return True

    @property
    def width_ratio(self) -> float:
        """Under muP, the width as a multiple of the one that the settings were tuned at."""
        return 1.0

    def completed(self) -> Self:
        """Return a copy with every derived size filled in and checked."""
        return self

    def exportable(self) -> Self:
        """Raise an `InputError` unless the completed model fits a published format, and record which one."""
        return self

    def is_context_key(self, dotted_key: str) -> bool:
        return any(f"{dotted_key}.".startswith(f"model.{key}.") for key in self.CONTEXT_KEYS)

    def with_context(self, changes: dict[str, Any]) -> Self:
        """Return a copy with new values for some of the `CONTEXT_KEYS`."""
        return replace(self, **changes)

    def for_run(self, peak_lr: float, seq_len: int) -> Self:
        """Return a copy with the defaults filled in that depend on the rest of the run."""
        return self

    def with_vocab_size(self, size: int) -> Self:
        return replace(self, vocab_size=size)

    def untied(self) -> Self:
        """Return a copy whose output head is not tied to the embedding."""
        return self

    def architecture(self) -> dict[str, Any]:
        """The keys that cannot change once there are weights."""
        return {key: value for key, value in asdict(self).items() if key not in resume_rules(type(self))}

    def with_training_keys(self, wanted: "ModelConfig") -> Self:
        """Return a copy that keeps this architecture and takes the training keys, such as dropout, from `wanted`."""
        given = {key: getattr(wanted, key) for key in resume_rules(type(wanted)) if hasattr(self, key)}
        return replace(self, **{key: value for key, value in given.items() if value is not None})


@dataclass(frozen=True)
class BuiltinTemplate:
    """A chat template in Jinja. data/chat/builtin.py defines the variables that it may use."""

    source: str
    always_has_start_token: bool = False
    scored_markers: tuple[str, ...] = ()
    """Tokens that open a turn and count towards the loss."""


@dataclass(frozen=True)
class Family:
    """Everything that is particular to a model family. Classes that need torch are given by import path."""

    config: type[ModelConfig]
    model: str
    """A subclass of `LanguageModel`."""
    published_format: str = "llmtrain.models.weights.published:PublishedFormat"
    """A subclass of `PublishedFormat`, which reads and writes the files that the family's authors publish."""
    chat_templates: Mapping[str, BuiltinTemplate] = field(default_factory=dict)
    """The keys are values of `data.template`. The first is the default for a tokenizer without a template."""
    required_template: Callable[[Mapping[str, int]], str] | None = None
    """Chooses the template for `data.template=auto` from the special tokens, even if the tokenizer has its own."""


def checked_heads(heads: int, width: int, possible: list[int]) -> int:
    if heads not in possible:
        problem = "does not divide" if width % heads else "gives heads of an odd size at"
        fit = nearest(heads, possible)
        raise InputError(f"model.num_heads={heads} {problem} model.hidden_size={width}. Try model.num_heads={fit}.")
    return heads


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, 4096) + 1) if number % divisor == 0]


def nearest(wanted: int, choices: list[int]) -> int:
    return min(choices, key=lambda choice: abs(choice - wanted))
