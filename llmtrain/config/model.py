"""The `model` group: one dataclass for each family's architecture."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from llmtrain.config.values import BelowOne, Count, Positive, PositiveReal, Text
from llmtrain.errors import InputError

# These change how a model trains, not what its weights mean.
_TRAINING_KEYS = ("init_from", "init_std", "attention_dropout", "hidden_dropout")


@dataclass
class ModelConfig:
    family: str = "llama"
    """Which model code runs; set by `model=`."""
    init_from: Text | None = None
    """Start from these weights, with their architecture and tokenizer: a run, a checkpoint, a folder or a hub name."""
    vocab_size: Count = 0
    """Rows of the embedding; 0 takes it from the tokenizer, else from a full scan of the data."""
    hidden_size: Positive = 128
    """Width of the residual stream."""
    num_layers: Positive = 4
    """Number of blocks."""
    num_heads: Count = 0
    """Attention heads; 0 derives them from the width."""
    num_kv_heads: Count = 0
    """Key and value heads, each shared by a group of heads; 0 gives every head its own."""
    intermediate_size: Count = 0
    """Width of the feed-forward layer; 0 derives it from the width."""

    def completed(self) -> Self:
        """This architecture with every derived size filled in and checked."""
        return self

    def architecture(self) -> dict[str, Any]:
        """The keys that cannot change once there are weights."""
        return {key: value for key, value in asdict(self).items() if key not in _TRAINING_KEYS}

    def training_keys(self) -> dict[str, Any]:
        """The keys that are set here and may differ from those that some weights were trained with."""
        return {key: value for key, value in asdict(self).items() if key in _TRAINING_KEYS and value is not None}


@dataclass
class DecoderConfig(ModelConfig):
    tie_embeddings: bool = False
    """Use the embedding as the output head."""
    norm_eps: PositiveReal = 1e-5
    """Epsilon of the RMS norms."""
    rope_theta: PositiveReal = 10000.0
    """Base of the rotary position encoding."""
    context_length: Positive = 4096
    """The context that the model is meant for; recorded for other tools, and no limit here."""
    qkv_bias: bool = False
    """Biases on the query, key and value projections."""
    gate_up_bias: bool = False
    """Biases on the feed-forward layer's two input projections."""
    attention_output_bias: bool = False
    """A bias on attention's output projection."""
    down_bias: bool = False
    """A bias on the feed-forward layer's output projection."""
    init_std: PositiveReal = 0.02
    """Deviation of the initial weights; projections into the residual stream get it over sqrt(2 * layers)."""
    attention_dropout: BelowOne | None = None
    """Dropout on attention weights; unset is none, or that of `init_from`."""
    hidden_dropout: BelowOne | None = None
    """Dropout on each branch before it joins the residual stream; unset is none, or that of `init_from`."""

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_heads

    def completed(self) -> Self:
        width = self.hidden_size
        if width % 2:
            raise InputError(f"model.hidden_size={width} is odd, but rotary positions need pairs. Try {width + 1}.")
        # Rotary positions turn pairs of channels, so a head's size is even.
        possible = divisors(width // 2)
        heads = self.num_heads or _default_heads(width, possible, self.num_kv_heads or 1)
        if heads not in possible:
            problem = "does not divide" if width % heads else "gives heads of an odd size at"
            raise InputError(
                f"model.num_heads={heads} {problem} model.hidden_size={width}. "
                f"Try model.num_heads={nearest(heads, possible)}."
            )
        kv_heads = self.num_kv_heads or heads
        if heads % kv_heads:
            raise InputError(
                f"model.num_kv_heads={kv_heads} does not divide model.num_heads={heads}. "
                f"Try model.num_kv_heads={nearest(kv_heads, divisors(heads))}."
            )
        feed_forward = self.intermediate_size or -(-8 * width // (3 * 32)) * 32
        return replace(self, num_heads=heads, num_kv_heads=kv_heads, intermediate_size=feed_forward)


def _default_heads(width: int, possible: list[int], kv_heads: int) -> int:
    head_size = 32 if width <= 128 else 64 if width < 2048 else 128
    return nearest(width // head_size, [heads for heads in possible if heads % kv_heads == 0] or possible)


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, 4096) + 1) if number % divisor == 0]


def nearest(wanted: int, choices: list[int]) -> int:
    return min(choices, key=lambda choice: abs(choice - wanted))


MODEL_CONFIGS: dict[str, type[ModelConfig]] = {"llama": DecoderConfig}
