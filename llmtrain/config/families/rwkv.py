"""The options of RWKV 4, 5.2, 6 and 7."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from llmtrain.config.families.base import Family, ModelConfig, checked_heads, divisors, nearest
from llmtrain.config.values import ChangesLoss, Count, Free, Positive, Real
from llmtrain.errors import InputError


@dataclass
class RwkvConfig(ModelConfig):
    family: str = "rwkv"
    version: Literal[4, 5, 6, 7] = 7
    """The RWKV version; 5 means 5.2."""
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
    l2wrap: ChangesLoss[Real] = 1e-4
    """L2Wrap: pulls each position's largest logit towards 0. It changes the gradient, not the loss."""
    embedding_init: Free[Real | None] = None
    """The bound x of the embedding's initial U(-x, x); by default 1e-4, or in version 4 the peak learning rate."""
    context_length: Free[Positive | None] = None
    """Size of the `copy_mask` that RWKV-LM expects beside `head_qk`; by default `data.seq_len`."""

    def completed(self) -> Self:
        width, version = self.hidden_size, self.version
        if version != 4 and (self.pre_ffn or self.head_qk):
            raise InputError(f"model.pre_ffn and model.head_qk are only for RWKV-4, but model.version={version}.")
        heads = 0
        if version > 4:
            usual = nearest(width // (64 if width >= 128 else 32), divisors(width))
            heads = checked_heads(self.num_heads or usual, width, divisors(width))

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


FAMILY = Family(
    RwkvConfig, model="llmtrain.models.rwkv.model:Rwkv", published_format="llmtrain.models.rwkv.published:RwkvFormat"
)
