"""TeleChat 1 and 2: the decoder with other biases and rotary scaling, and both generations' chat templates."""

import math
from dataclasses import dataclass
from typing import Self

from llmtrain.config.families.architectures import as_overrides, changes_for
from llmtrain.config.families.base import BuiltinTemplate, Family
from llmtrain.config.families.llama import DecoderConfig
from llmtrain.config.values import Positive
from llmtrain.errors import InputError

_TEMPLATE_1 = r"""
{%- for message in turns %}
    {%- if message.role == 'assistant' %}
        {{- '<_bot>' + message.content + end_token }}
    {%- else %}
        {{- '<_user>' + (system + '\n' if system and loop.first else '') + message.content }}
    {%- endif %}
{%- endfor %}
{{- '<_bot>' if add_generation_prompt else '' }}
"""
_TEMPLATE_2 = r"""
{{- '<_system>' + system + '\n' }}
{%- for message in turns %}
    {%- if message.role == 'assistant' %}
        {{- '<_bot>' + message.content + end_token + ('' if loop.last else '\n') }}
    {%- else %}
        {{- '<_user>' + message.content }}
    {%- endif %}
{%- endfor %}
{{- '<_bot>' if add_generation_prompt else '' }}
"""
_TURN_MARKERS = ("<_user>", "<_bot>")  # The authors train on these too.


@dataclass
class TelechatConfig(DecoderConfig):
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

    def exportable(self) -> Self:
        needed = changes_for(self, "llama") | ({} if self.rope_scaling == "none" else {"rope_scaling": "none"})
        if self.head_dim * self.num_heads != self.hidden_size:
            needed["head_dim"] = 0
        if self.model_type:
            needed["model_type"] = None
        if needed:
            raise InputError(f"TeleChat's format lacks options that this model has. Set {as_overrides(needed)}.")
        return self


FAMILY = Family(
    TelechatConfig,
    model="llmtrain.models.decoder.model:Decoder",
    published_format="llmtrain.models.decoder.telechat:TelechatFormat",
    chat_templates={
        "telechat": BuiltinTemplate(_TEMPLATE_1, scored_markers=_TURN_MARKERS),
        "telechat2": BuiltinTemplate(_TEMPLATE_2, scored_markers=_TURN_MARKERS),
    },
    # Only the tokenizer tells the two generations apart.
    required_template=lambda special_ids: "telechat2" if special_ids.get("<_system>") == 6 else "telechat",
)
