"""The `model` group: one dataclass for each family's architecture."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from llmtrain.config.values import BelowOne, Count, Positive, PositiveReal, Real, Template, Text
from llmtrain.errors import InputError


@dataclass
class ModelConfig:
    """The `model` section. A family adds its own keys in a subclass."""

    # The `LanguageModel`, by name, so that a config can be checked without torch.
    MODEL: ClassVar[str]
    # These change how a model trains, not what its weights mean.
    TRAINING_KEYS: ClassVar[tuple[str, ...]] = ("init_from",)
    CHAT_TEMPLATE: ClassVar[Template] = "plain"

    family: str = ""
    """Which model code runs; set by `model=`."""
    init_from: Text | None = None
    """Start from these weights, with their architecture and tokenizer: a run, checkpoint, folder, hub name or .pth."""
    vocab_size: Count = 0
    """Rows of the embedding; 0 takes it from the tokenizer, else the data's sidecar, else a full scan of the data."""
    hidden_size: Positive = 128
    """Width of the residual stream."""
    num_layers: Positive = 4
    """Number of blocks."""
    num_heads: Count = 0
    """Heads; 0 derives them from the width."""
    num_kv_heads: Count = 0
    """Attention's key and value heads, each shared by a group of heads; 0 gives every head its own."""
    intermediate_size: Count = 0
    """Width of the feed-forward layer; 0 derives it from the width."""

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_heads

    def completed(self) -> Self:
        """This architecture with every derived size filled in and checked."""
        return self

    def for_run(self, peak_lr: float, seq_len: int) -> Self:
        """With the keys filled in whose default depends on the rest of the run."""
        return self

    def with_vocab_size(self, size: int) -> Self:
        return replace(self, vocab_size=size)

    def untied(self) -> Self:
        """With a head of its own."""
        return self

    def architecture(self) -> dict[str, Any]:
        """The keys that cannot change once there are weights."""
        return {key: value for key, value in asdict(self).items() if key not in self.TRAINING_KEYS}

    def trained_as(self, wanted: "ModelConfig") -> Self:
        """This architecture of existing weights, with the training keys that `wanted` sets."""
        given = {key: getattr(wanted, key) for key in wanted.TRAINING_KEYS if hasattr(self, key)}
        return replace(self, **{key: value for key, value in given.items() if value is not None})


@dataclass
class DecoderConfig(ModelConfig):
    MODEL = "llmtrain.models.decoder.model:Decoder"
    TRAINING_KEYS = ("init_from", "init_std", "attention_dropout", "hidden_dropout")
    CHAT_TEMPLATE: ClassVar[Template] = "llama2"
    FUSES_KEY_AND_VALUE: ClassVar[bool] = False

    family: str = "llama"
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

    def untied(self) -> Self:
        return replace(self, tie_embeddings=False)

    def rotary(self, length: int) -> tuple[float, float]:
        """For a sequence of that length: the rotary base, and a factor on the cosines and sines."""
        return self.rope_theta, 1.0

    def completed(self) -> Self:
        width = self.hidden_size
        if width % 2:
            raise InputError(f"model.hidden_size={width} is odd, but rotary positions need pairs. Try {width + 1}.")
        # Rotary positions turn pairs of channels, so a head's size is even.
        possible = _divisors(width // 2)
        usual_size = 32 if width <= 128 else 64 if width < 2048 else 128
        in_groups = [heads for heads in possible if heads % (self.num_kv_heads or 1) == 0]
        heads = _checked_heads(self.num_heads or _nearest(width // usual_size, in_groups or possible), width, possible)
        kv_heads = self.num_kv_heads or heads
        if heads % kv_heads:
            raise InputError(
                f"model.num_kv_heads={kv_heads} does not divide model.num_heads={heads}. "
                f"Try model.num_kv_heads={_nearest(kv_heads, _divisors(heads))}."
            )
        feed_forward = self.intermediate_size or -(-8 * width // (3 * 32)) * 32
        return replace(self, num_heads=heads, num_kv_heads=kv_heads, intermediate_size=feed_forward)


@dataclass
class TelechatConfig(DecoderConfig):
    CHAT_TEMPLATE: ClassVar[Template] = "telechat"
    FUSES_KEY_AND_VALUE = True

    family: str = "telechat"
    context_length: Positive = 8192
    """TeleChat's `training_seqlen`: past it, the rotary base and scale follow the sequence's length."""
    attention_output_bias: bool = True
    down_bias: bool = True
    base_length: Positive = 8192
    """TeleChat's `base_seqlen`: the rotary base grows each time the context doubles past it."""

    def rotary(self, length: int) -> tuple[float, float]:
        length = max(length, self.context_length)
        stretch = max(2 ** math.ceil(math.log2(length / self.base_length) + 1) - 1, 1)
        theta = self.rope_theta * stretch ** (self.head_size / max(self.head_size - 2, 1))
        return theta, 1 + 0.1 * math.log(length / self.context_length)

    def completed(self) -> Self:
        if self.qkv_bias or self.gate_up_bias or not (self.attention_output_bias and self.down_bias):
            raise InputError("TeleChat has model.attention_output_bias and model.down_bias, and no other bias.")
        return super().completed()


@dataclass
class RwkvConfig(ModelConfig):
    MODEL = "llmtrain.models.rwkv.model:Rwkv"
    TRAINING_KEYS = ("init_from", "l2wrap", "embedding_init", "context_length")

    family: str = "rwkv"
    version: Literal[4, 5, 6, 7] = 7
    """RWKV's generation; 5 is 5.2."""
    pre_ffn: bool = False
    """Version 4: the first block has a second feed-forward layer in place of time mixing."""
    head_qk: Count = 0
    """Version 4: width of the head that copies earlier tokens; 0 is none."""
    mix_rank: Count = 0
    """Version 6: rank of the token shift's mix; 0 is 32."""
    decay_rank: Count = 0
    """Versions 6 and 7: rank of the decay; 0 derives it."""
    rate_rank: Count = 0
    """Version 7: rank of the in-context learning rate, `a`; 0 derives it."""
    value_rank: Count = 0
    """Version 7: rank of the mix with the first block's values; 0 derives it."""
    gate_rank: Count = 0
    """Version 7: rank of the output gate; 0 derives it."""
    l2wrap: Real = 1e-4
    """L2Wrap: pulls each position's largest logit towards 0. It changes the gradient, not the loss."""
    embedding_init: Real | None = None
    """The embedding starts uniform within plus and minus this; unset is 1e-4, or in version 4 the peak rate."""
    context_length: Positive | None = None
    """Size of the `copy_mask` that RWKV-LM expects beside `head_qk`; unset is `data.seq_len`."""

    def completed(self) -> Self:
        width, version = self.hidden_size, self.version
        if version != 4 and (self.pre_ffn or self.head_qk):
            raise InputError(f"model.pre_ffn and model.head_qk belong to RWKV-4, and model.version={version}.")
        heads = 0
        if version > 4:
            usual = _nearest(width // (64 if width >= 128 else 32), _divisors(width))
            heads = _checked_heads(self.num_heads or usual, width, _divisors(width))

        def rank(given: int, derived: float, versions: tuple[int, ...]) -> int:
            return (given or max(round(derived / 32), 1) * 32) if version in versions else 0

        usual_feed_forward = 4 * width if version in (4, 7) else max(7 * width // 64 * 32, 32)
        return replace(
            self,
            num_heads=heads,
            num_kv_heads=0,
            intermediate_size=self.intermediate_size or usual_feed_forward,
            mix_rank=rank(self.mix_rank, 32, (6,)),
            decay_rank=rank(self.decay_rank, 64 if version == 6 else 1.8 * width**0.5, (6, 7)),
            rate_rank=rank(self.rate_rank, 1.8 * width**0.5, (7,)),
            value_rank=rank(self.value_rank, 1.3 * width**0.5, (7,)),
            gate_rank=rank(self.gate_rank, 0.6 * width**0.8, (7,)),
        )

    def for_run(self, peak_lr: float, seq_len: int) -> Self:
        usual = peak_lr if self.version == 4 and peak_lr else 1e-4
        spread = usual if self.embedding_init is None else self.embedding_init
        return replace(self, embedding_init=spread, context_length=self.context_length or seq_len)


@dataclass
class HfConfig(ModelConfig):
    """Sizes that are 0 are those of the transformers config. Completing this needs transformers: see models/hf.py."""

    MODEL = "llmtrain.models.hf.model:HfModel"
    TRAINING_KEYS = ("init_from", "config")

    family: str = "hf"
    hidden_size: Count = 0
    num_layers: Count = 0
    config: Text = "gpt2"
    """The architecture: a transformers model type, a hub name, a folder or a `config.json`."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Keys of the transformers config to change, as in `model.settings.attn_pdrop=0`."""

    def trained_as(self, wanted: ModelConfig) -> Self:
        given = wanted.settings if isinstance(wanted, HfConfig) else {}
        dropouts = {key: value for key, value in given.items() if "drop" in key and key in self.settings}
        return replace(self, init_from=wanted.init_from, settings=self.settings | dropouts)

    def with_vocab_size(self, size: int) -> Self:
        return self if size == self.vocab_size else replace(self._with(vocab_size=size), vocab_size=size)

    def untied(self) -> Self:
        return self._with(tie_word_embeddings=False)

    def _with(self, **changes: Any) -> Self:
        """A model that also sees or hears has these settings in its text part."""
        if text := self.settings.get("text_config"):
            changes = changes | {"text_config": text | changes}
        return replace(self, settings=self.settings | changes)


def _checked_heads(heads: int, width: int, possible: list[int]) -> int:
    if heads not in possible:
        problem = "does not divide" if width % heads else "gives heads of an odd size at"
        raise InputError(
            f"model.num_heads={heads} {problem} model.hidden_size={width}. "
            f"Try model.num_heads={_nearest(heads, possible)}."
        )
    return heads


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, 4096) + 1) if number % divisor == 0]


def _nearest(wanted: int, choices: list[int]) -> int:
    return min(choices, key=lambda choice: abs(choice - wanted))


MODEL_CONFIGS: dict[str, type[ModelConfig]] = {
    kind.family: kind for kind in (DecoderConfig, TelechatConfig, RwkvConfig, HfConfig)
}
