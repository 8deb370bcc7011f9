"""The options of the transformer decoder, which runs LLaMA and its relatives, and LLaMA 2's chat template."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from llmtrain.config.families.architectures import ARCHITECTURES, architecture_for
from llmtrain.config.families.base import BuiltinTemplate, Family, ModelConfig, checked_heads, divisors, nearest
from llmtrain.config.values import (
    Announced,
    BelowOne,
    ChangesLoss,
    Count,
    Free,
    OneOrMany,
    Positive,
    PositiveReal,
    Real,
    one_of,
)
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
_ROPE_SCALING_KEYS = ("rope_factor", "rope_original_length", "rope_ramp", "rope_attention_factor")
_EXPERT_KEYS = (
    *("experts_per_token", "expert_size", "shared_experts", "dense_layers"),
    *("normalize_top_k", "router", "router_aux_loss", "router_z_loss"),
)
# The keys that must be left at their defaults, for each kind of scaling.
_UNUSED_ROPE_KEYS = {"none": _ROPE_SCALING_KEYS, "linear": _ROPE_SCALING_KEYS[1:], "llama3": _ROPE_SCALING_KEYS[3:]}


@dataclass
class DecoderConfig(ModelConfig):
    FUSES_KEY_AND_VALUE: ClassVar[bool] = False
    CONTEXT_KEYS = ("context_length", "rope_theta", "rope_scaling", *_ROPE_SCALING_KEYS)

    family: str = "llama"
    model_type: Annotated[str, one_of(*ARCHITECTURES)] | None = None
    """The transformers architecture of an export; by default the simplest one that has the model's options."""
    head_dim: Count = 0
    """Size of an attention head; 0 is `hidden_size / num_heads`."""
    tie_embeddings: bool = False
    """Use the embedding as the output head."""
    padding_id: Count | None = None
    """A token whose embedding gets no gradient as an input, like `padding_idx` in transformers."""
    norm_eps: PositiveReal = 1e-5
    """Epsilon of the RMS norms."""
    qk_norm: Literal["none", "head", "all_heads"] = "none"
    """An RMS norm on queries and keys: over each head, as in Qwen3, or over all heads together, as in OLMo 2."""
    post_norm: bool = False
    """Normalise the output of attention and of the feed-forward layer instead of their input, as in OLMo 2."""
    sliding_window: Count = 0
    """A token attends to at most this many tokens, itself included; 0 is no limit."""
    full_attention_layers: OneOrMany[Count] = field(default_factory=list)
    """The blocks, counted from 0, that have no sliding window."""
    rope_theta: PositiveReal = 10000.0
    """Base frequency of the rotary position embedding (RoPE)."""
    rope_scaling: Literal["none", "linear", "llama3", "yarn"] = "none"
    """How RoPE is stretched to a longer context: `linear`, `llama3` or `yarn`."""
    rope_factor: PositiveReal | None = None
    """The factor by which `rope_scaling` stretches the context."""
    rope_original_length: Positive | None = None
    """For `llama3` and `yarn`, the context before it was stretched; by default the base's, if that is unambiguous."""
    rope_ramp: tuple[PositiveReal, PositiveReal] | None = None
    """Stretching fades out between these numbers of turns in the original context; [1,4], or for `yarn` [1,32]."""
    rope_attention_factor: PositiveReal | None = None
    """The factor by which `yarn` scales queries and keys; by default 1 + 0.1 ln(`rope_factor`)."""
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
    num_experts: Count = 0
    """Routed experts in each block's feed-forward layer; 0 is a dense model."""
    experts_per_token: Positive = 2
    """The number of routed experts that each token uses (top-k)."""
    expert_size: Count = 0
    """Width of an expert; 0 divides `intermediate_size` among the experts that a token uses."""
    shared_experts: Count = 0
    """Further experts, which every token uses."""
    dense_layers: OneOrMany[Count] = field(default_factory=list)
    """The blocks, counted from 0, that have a dense feed-forward layer instead of experts."""
    normalize_top_k: bool = True
    """Scale the scores of a token's experts so that they add up to 1."""
    router: Literal["softmax", "sigmoid"] = "softmax"
    """How experts are scored. `sigmoid` also balances them with a bias on each score, as in DeepSeek-V3."""
    router_aux_loss: ChangesLoss[Real | None] = None
    """Weight of the load-balancing loss; by default that of `init_from`, else 0.01, or 0 with `router=sigmoid`."""
    router_z_loss: ChangesLoss[Real | None] = None
    """Weight of the router's z-loss; by default 0.001, or 0 with `router=sigmoid` or published weights."""
    init_std: Free[PositiveReal] = 0.02
    """Standard deviation of the initial weights, divided by sqrt(2 * num_layers) for the output projections."""
    embedding_init_std: Free[PositiveReal | None] = None
    """Standard deviation of the initial embedding; by default `init_std`."""
    mup_base_width: Announced[Positive | None] = None
    """Use muP: `optimizer.lr` and `init_std` are those of a model of this width, and are scaled to `hidden_size`."""
    attention_dropout: ChangesLoss[BelowOne | None] = None
    """Dropout on attention weights; by default 0, or that of `init_from`."""
    hidden_dropout: ChangesLoss[BelowOne | None] = None
    """Dropout on each branch before it joins the residual stream; by default 0, or that of `init_from`."""

    @property
    def head_size(self) -> int:
        return self.head_dim or super().head_size

    @property
    def expert_layers(self) -> list[int]:
        return [layer for layer in range(self.num_layers) if self.num_experts and layer not in self.dense_layers]

    @property
    def uses_family_templates(self) -> bool:
        """LLaMA 2's template would be foreign to the later architectures."""
        is_plain = self.qk_norm == self.rope_scaling == "none" and not (self.sliding_window or self.num_experts)
        return is_plain and self.model_type in (None, "llama")

    @property
    def width_ratio(self) -> float:
        return self.hidden_size / (self.mup_base_width or self.hidden_size)

    def window_of(self, layer: int) -> int:
        return 0 if layer in self.full_attention_layers else self.sliding_window

    def untied(self) -> Self:
        return replace(self, tie_embeddings=False)

    def rotary(self, length: int) -> tuple[float, float]:
        """Return the rotary base, and the factor on the cosines and sines, for a sequence of this length."""
        if self.rope_scaling != "yarn":
            return self.rope_theta, 1.0
        return self.rope_theta, self.rope_attention_factor or 1 + 0.1 * math.log(max(self.rope_factor or 1, 1))

    def before_stretching(self, wanted: "DecoderConfig", trained_length: Callable[[], int]) -> Self:
        """If `wanted` needs a default `rope_original_length`, return a copy whose `context_length` is that."""
        if wanted.rope_scaling not in ("llama3", "yarn") or wanted.rope_original_length or self.rope_original_length:
            return self
        if 0 < (trained := trained_length()) < self.context_length:
            raise InputError(
                f"model.rope_scaling={wanted.rope_scaling} needs model.rope_original_length. The model states a "
                f"context of {self.context_length}, but llmtrain trained it at {trained}. "
                "Set it to the longest length that the model ever trained at."
            )
        return replace(self, context_length=max(self.context_length, trained))

    def with_context(self, changes: dict[str, Any]) -> Self:
        scaling = changes.get("rope_scaling", self.rope_scaling)
        kept = dict.fromkeys(_ROPE_SCALING_KEYS) if scaling != self.rope_scaling else {}
        if scaling in ("llama3", "yarn"):
            kept["rope_original_length"] = self.rope_original_length or self.context_length
        return super().with_context(kept | {key: value for key, value in changes.items() if value is not None})

    def completed(self) -> Self:
        for key in ("full_attention_layers", "dense_layers"):
            if (last := max(getattr(self, key), default=0)) >= self.num_layers:
                raise InputError(f"model.{key} has {last}, but the blocks are 0 to {self.num_layers - 1}. Remove it.")
        if not self.sliding_window:
            self._refuse_unused(["full_attention_layers"], "model.sliding_window=0")
        if (self.padding_id or 0) >= self.vocab_size > 0:
            raise InputError(f"model.padding_id={self.padding_id} is not in the vocabulary of {self.vocab_size}.")
        return self._with_sizes()._with_rope_scaling()._with_experts()

    def exportable(self) -> Self:
        return replace(self, model_type=architecture_for(self))

    def _with_sizes(self) -> Self:
        width = self.hidden_size
        if (size := self.head_dim or width) % 2:
            key = "head_dim" if self.head_dim else "hidden_size"
            raise InputError(f"model.{key}={size} is odd, but rotary positions need pairs. Try {size + 1}.")
        if self.head_dim:
            heads = self.num_heads or max(width // self.head_dim, self.num_kv_heads, 1)
        else:
            possible = divisors(width // 2)  # RoPE rotates pairs of channels, so the head size must be even.
            usual_size = 32 if width <= 128 else (64 if width < 2048 else 128)
            in_groups = [heads for heads in possible if heads % (self.num_kv_heads or 1) == 0]
            heads = self.num_heads or nearest(width // usual_size, in_groups or possible)
            checked_heads(heads, width, possible)
        kv_heads = self.num_kv_heads or heads
        if heads % kv_heads:
            raise InputError(
                f"model.num_kv_heads={kv_heads} does not divide model.num_heads={heads}. "
                f"Try model.num_kv_heads={nearest(kv_heads, divisors(heads))}."
            )
        return replace(
            self,
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=self.head_dim or width // heads,
            intermediate_size=self.intermediate_size or math.ceil(8 * width / (3 * 32)) * 32,
        )

    def _with_rope_scaling(self) -> Self:
        kind = self.rope_scaling
        self._refuse_unused(_UNUSED_ROPE_KEYS.get(kind, ()), f"model.rope_scaling={kind}")
        if kind != "none" and not self.rope_factor:
            raise InputError(f"model.rope_scaling={kind} needs model.rope_factor, the new context over the old one.")
        if kind in ("none", "linear"):
            return self
        if self.rope_theta <= 1:
            raise InputError(f"model.rope_scaling={kind} needs a model.rope_theta above 1, such as 10000.")
        slow, fast = self.rope_ramp or (1.0, 32.0 if kind == "yarn" else 4.0)
        if slow >= fast:
            raise InputError(f"model.rope_ramp=[{slow:g},{fast:g}] must rise. Try [1,4], or leave it out.")
        original = self.rope_original_length or self.context_length
        return replace(self, rope_ramp=(slow, fast), rope_original_length=original)

    def _with_experts(self) -> Self:
        if not self.num_experts:
            self._refuse_unused(_EXPERT_KEYS, "model.num_experts=0")
            return self
        if not self.expert_layers:
            raise InputError("model.dense_layers names every block. Leave one out, or set model.num_experts=0.")
        if self.experts_per_token > self.num_experts:
            raise InputError(
                f"model.experts_per_token={self.experts_per_token} exceeds model.num_experts={self.num_experts}. "
                "Lower it, or add experts."
            )
        active, is_softmax = self.experts_per_token + self.shared_experts, self.router == "softmax"
        return replace(
            self,
            expert_size=self.expert_size or math.ceil(self.intermediate_size / (8 * active)) * 8,
            router_aux_loss=0.01 * is_softmax if self.router_aux_loss is None else self.router_aux_loss,
            router_z_loss=0.001 * is_softmax if self.router_z_loss is None else self.router_z_loss,
        )

    def _refuse_unused(self, keys: Iterable[str], reason: str) -> None:
        usual = DecoderConfig()
        if key := next((key for key in keys if getattr(self, key) != getattr(usual, key)), None):
            raise InputError(f"model.{key} has no effect with {reason}. Change that, or leave model.{key} out.")


FAMILY = Family(
    DecoderConfig,
    model="llmtrain.models.decoder.model:Decoder",
    published_format="llmtrain.models.decoder.llama:LlamaFormat",
    chat_templates={"llama2": BuiltinTemplate(_TEMPLATE, always_has_start_token=True)},
)
