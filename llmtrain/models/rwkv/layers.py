"""Each version's time mixing (`att`) and channel mixing (`ffn`)."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain.config.families.rwkv import RwkvConfig
from llmtrain.models.layers.cpu.matmul import Matmul
from llmtrain.models.layers.linear import Linear, multiply
from llmtrain.models.rwkv.operator import Wkv

# e^-e^30 is 0 in any type, so this bound changes no result. Unbounded, `exp` overflows and the gradient is NaN.
_LARGEST_DECAY = 30.0


class Context(NamedTuple):
    starts: Tensor | None
    """[batch, time]: the tokens that begin a segment."""
    memory: dict[str, Tensor] | None
    """In generation, this layer's state, which it updates."""


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def _square(width: int) -> Linear:
    return Linear(width, width, bias=False)


def _log_decay(w: Tensor) -> Tensor:
    return -w.float().clamp(max=_LARGEST_DECAY).exp()


class Mixing(nn.Module):
    """The token shift: it blends each token with the one before, once for each letter of `channels` (r, k, v...)."""

    def __init__(self, config: RwkvConfig, channels: str) -> None:
        super().__init__()
        self.version = config.version
        self.prefix = {4: "time_mix_", 5: "time_mix_", 6: "time_maa_", 7: "x_"}[config.version]
        for channel in channels:
            self.register_parameter(self.prefix + channel, _parameter(1, 1, config.hidden_size))

    def previous(self, x: Tensor, context: Context) -> Tensor:
        """`x` one token earlier; zero at the start of a sequence or a segment."""
        first = torch.zeros_like(x[:, :1])
        if context.memory is not None:
            first, context.memory["last"] = context.memory.get("last", first), x[:, -1:]
        shifted = torch.cat([first, x[:, :-1]], 1)
        return shifted if context.starts is None else shifted.masked_fill(context.starts[..., None], 0)

    def blends(self, x: Tensor, previous: Tensor, channels: str) -> list[Tensor]:
        # Until version 5 the weight is that of the present token; from 6, that of the previous one.
        start, end = (previous, x) if self.version < 6 else (x, previous)
        difference = end - start
        return [torch.addcmul(start, difference, getattr(self, self.prefix + channel)) for channel in channels]


class ChannelMix(Mixing):
    def __init__(self, config: RwkvConfig) -> None:
        super().__init__(config, "k" if config.version == 7 else "kr")
        self.key = Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.receptance = None if config.version == 7 else _square(config.hidden_size)
        self.value = Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for_key, *for_gate = self.blends(x, self.previous(x, context), "k" if self.receptance is None else "kr")
        active = self.key(for_key).relu()
        output = self.value(active * active)
        return output if self.receptance is None else self.receptance(*for_gate).sigmoid() * output


class TimeMix(Mixing):
    """Returns its output and the first block's values, which version 7 passes to the later blocks."""

    matmul: Matmul | None = None

    def __init__(self, config: RwkvConfig, wkv: Wkv, channels: str) -> None:
        super().__init__(config, channels)
        self.wkv = wkv
        self.receptance, self.key, self.value, self.output = (_square(config.hidden_size) for _ in range(4))
        if config.version > 4:
            self.heads = config.num_heads
            self.ln_x = nn.GroupNorm(config.num_heads, config.hidden_size, eps=64e-5)

    def times(self, x: Tensor, matrix: Tensor) -> Tensor:
        """`x @ matrix` for a low-rank factor, with the same matrix multiplication as a `Linear` has."""
        return x @ matrix if self.matmul is None else multiply(x, matrix.T, self.matmul)

    def by_head(self, *tensors: Tensor) -> list[Tensor]:
        return [x.unflatten(-1, (self.heads, -1)) for x in tensors]

    def normalised(self, y: Tensor, like: Tensor) -> Tensor:
        """[batch, time, heads, head_size] to [batch, time, width], each head of each token normalised alone."""
        return self.ln_x(y.to(like.dtype).flatten(0, 1).flatten(1)).view_as(like)


class TimeMix4(TimeMix):
    def __init__(self, config: RwkvConfig, wkv: Wkv) -> None:
        super().__init__(config, wkv, "kvr")
        self.time_decay, self.time_first = _parameter(config.hidden_size), _parameter(config.hidden_size)

    def forward(self, x: Tensor, first_values: None, context: Context) -> tuple[Tensor, None]:
        k, v, r = self.blends(x, self.previous(x, context), "kvr")
        y = self.wkv(self.key(k), self.value(v), _log_decay(self.time_decay), self.time_first, **context._asdict())
        return self.output(self.receptance(r).sigmoid() * y.to(x.dtype)), None


class TimeMix5(TimeMix):
    def __init__(self, config: RwkvConfig, wkv: Wkv, channels: str = "kvrg") -> None:
        super().__init__(config, wkv, channels)
        self.gate = _square(config.hidden_size)
        self.time_decay = _parameter(config.num_heads, config.head_size)
        self.time_faaaa = _parameter(config.num_heads, config.head_size)

    def decay_and_blends(self, x: Tensor, previous: Tensor) -> list[Tensor]:
        return [_log_decay(self.time_decay).flatten().expand_as(x), *self.blends(x, previous, "kvrg")]

    def forward(self, x: Tensor, first_values: None, context: Context) -> tuple[Tensor, None]:
        g, k, v, r, gate = self.decay_and_blends(x, self.previous(x, context))
        inputs = self.by_head(self.receptance(r), self.key(k), self.value(v), g)
        y = self.wkv(*inputs, self.time_faaaa, **context._asdict())
        return self.output(self.normalised(y, x) * F.silu(self.gate(gate))), None


class TimeMix6(TimeMix5):
    """Version 5, with blends and a decay that depend on the token."""

    def __init__(self, config: RwkvConfig, wkv: Wkv) -> None:
        super().__init__(config, wkv, "xwkvrg")
        width, mix_rank, decay_rank = config.hidden_size, config.mix_rank, config.decay_rank
        self.time_maa_w1, self.time_maa_w2 = _parameter(width, 5 * mix_rank), _parameter(5, mix_rank, width)
        self.time_decay = _parameter(1, 1, width)
        self.time_decay_w1, self.time_decay_w2 = _parameter(width, decay_rank), _parameter(decay_rank, width)

    def decay_and_blends(self, x: Tensor, previous: Tensor) -> list[Tensor]:
        for_shifts, *fixed = self.blends(x, previous, "xwkvrg")
        shifts, difference = self.times(for_shifts, self.time_maa_w1).tanh().chunk(5, -1), previous - x
        w, *blends = (
            blend + difference * self.times(shift, up)
            for blend, shift, up in zip(fixed, shifts, self.time_maa_w2, strict=True)
        )
        w = self.times(self.times(w, self.time_decay_w1).tanh(), self.time_decay_w2)
        return [_log_decay(self.time_decay.float() + w), *blends]


class TimeMix7(TimeMix):
    def __init__(self, config: RwkvConfig, wkv: Wkv) -> None:
        super().__init__(config, wkv, "rwkvag")
        width = config.hidden_size
        self.w0, self.a0, self.v0, self.k_k, self.k_a = (_parameter(1, 1, width) for _ in range(5))
        self.w1, self.w2 = _parameter(width, config.decay_rank), _parameter(config.decay_rank, width)
        self.a1, self.a2 = _parameter(width, config.rate_rank), _parameter(config.rate_rank, width)
        self.v1, self.v2 = _parameter(width, config.value_rank), _parameter(config.value_rank, width)
        self.g1, self.g2 = _parameter(width, config.gate_rank), _parameter(config.gate_rank, width)
        self.r_k = _parameter(config.num_heads, config.head_size)

    def forward(self, x: Tensor, first_values: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        for_r, for_w, for_k, for_v, for_a, for_g = self.blends(x, self.previous(x, context), "rwkvag")
        r, k, v, times = self.receptance(for_r), self.key(for_k), self.value(for_v), self.times
        g = -math.exp(-0.5) * (self.w0.float() + times(times(for_w, self.w1).tanh(), self.w2)).sigmoid()
        rate = (self.a0 + times(times(for_a, self.a1), self.a2)).sigmoid()
        # The first block mixes its values with themselves. That changes nothing, and leaves no parameter unused.
        first_values = v if first_values is None else first_values
        v = v + (first_values - v) * (self.v0 + times(times(for_v, self.v1), self.v2)).sigmoid()

        r, erased, k, v, g, rate = self.by_head(r, k * self.k_k, k * (1 + (rate - 1) * self.k_a), v, g, rate)
        erased = F.normalize(erased.float(), dim=-1)
        y = self.wkv(r, k, v, g, -erased, erased * rate, **context._asdict())
        own = ((r * k * self.r_k).sum(-1, keepdim=True) * v).flatten(-2)
        gate = times(times(for_g, self.g1).sigmoid(), self.g2)
        return self.output((self.normalised(y, x) + own) * gate), first_values


TIME_MIXES = {4: TimeMix4, 5: TimeMix5, 6: TimeMix6, 7: TimeMix7}
