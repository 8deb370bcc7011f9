"""LLaMA: the options of the transformer decoder, and LLaMA 2's chat template."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from llmtrain.config.families.base import BuiltinTemplate, Family, ModelConfig, checked_heads, divisors, nearest
from llmtrain.config.values import BelowOne, ChangesLoss, Free, Positive, PositiveReal
from llmtrain.errors import InputError

_TEMPLATE = r"""
{%- for message in turns %}
    {%- if message.role == 'assistant' %}
        {{- ' ' + message.content + end_token }}
    {%- else %}
        {%- set opening = '<<SYS>>\n' + system + '\n<</SYS>>\n\n' if system and loop.first else '' %}
        {{- start_token + '[INST] ' + opening + message.content + ' [/INST]' }}
    {%- endif %}
{%- endfor %}
"""


@dataclass
class DecoderConfig(ModelConfig):
    FUSES_KEY_AND_VALUE: ClassVar[bool] = False

    family: str = "llama"
    tie_embeddings: bool = False
    """Use the embedding as the output head."""
    norm_eps: PositiveReal = 1e-5
    """Epsilon of the RMS norms."""
    rope_theta: PositiveReal = 10000.0
    """Base frequency of the rotary position embedding (RoPE)."""
    context_length: Positive = 4096
    """The `max_position_embeddings` of an export; it does not limit `data.seq_len`."""
    qkv_bias: bool = False
    """Biases on the query, key and value projections."""
    gate_up_bias: bool = False
    """Biases on the feed-forward layer's two input projections."""
    attention_output_bias: bool = False
    """A bias on attention's output projection."""
    down_bias: bool = False
    """A bias on the feed-forward layer's output projection."""
    init_std: Free[PositiveReal] = 0.02
    """Standard deviation of the initial weights, divided by sqrt(2 * num_layers) for the output projections."""
    attention_dropout: ChangesLoss[BelowOne | None] = None
    """Dropout on attention weights; by default 0, or that of `init_from`."""
    hidden_dropout: ChangesLoss[BelowOne | None] = None
    """Dropout on each branch before it joins the residual stream; by default 0, or that of `init_from`."""

    def untied(self) -> Self:
        return replace(self, tie_embeddings=False)

    def rotary(self, length: int) -> tuple[float, float]:
        """Return the rotary base, and the factor on the cosines and sines, for a sequence of this length."""
        return self.rope_theta, 1.0

    def completed(self) -> Self:
        width = self.hidden_size
        if width % 2:
            raise InputError(f"model.hidden_size={width} is odd, but rotary positions need pairs. Try {width + 1}.")
        # RoPE rotates pairs of channels, so the head size must be even.
        possible = divisors(width // 2)
        usual_size = 32 if width <= 128 else (64 if width < 2048 else 128)
        in_groups = [heads for heads in possible if heads % (self.num_kv_heads or 1) == 0]
        heads = checked_heads(self.num_heads or nearest(width // usual_size, in_groups or possible), width, possible)
        kv_heads = self.num_kv_heads or heads
        if heads % kv_heads:
            raise InputError(
                f"model.num_kv_heads={kv_heads} does not divide model.num_heads={heads}. "
                f"Try model.num_kv_heads={nearest(kv_heads, divisors(heads))}."
            )
        feed_forward = self.intermediate_size or math.ceil(8 * width / (3 * 32)) * 32
        return replace(self, num_heads=heads, num_kv_heads=kv_heads, intermediate_size=feed_forward)


FAMILY = Family(
    DecoderConfig,
    model="llmtrain.models.decoder.model:Decoder",
    published_format="llmtrain.models.decoder.llama:LlamaFormat",
    chat_templates={"llama2": BuiltinTemplate(_TEMPLATE, always_has_start_token=True)},
)
