"""The authors' initial weights. Every block starts as the identity."""

import math

import torch
from torch import Tensor, nn

from llmtrain.config.families.rwkv import RwkvConfig

_ZERO = ("att.output.weight", "ffn.value.weight", "ffn.receptance.weight", "head_q.weight")


def initial_value(config: RwkvConfig, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    layer = 0
    if name.startswith("blocks."):
        _, number, name = name.replace("ffnPre.", "ffn.").split(".", 2)
        layer = int(number)
    if name == "att.ln_x.weight":
        return torch.full(shape, ((layer + 1) / config.num_layers) ** 0.7)
    if name.startswith("ln") or name.endswith(".bias"):
        return torch.full(shape, float(name.endswith(".weight")))
    if (vector := _vectors(config, layer).get(name)) is not None:
        return vector.float().reshape(shape)
    return _matrix(config, name, shape, generator)


def _matrix(config: RwkvConfig, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    if name == "emb.weight" or name.endswith("_w2"):
        embedding_bound = 1e-4 if config.embedding_init is None else config.embedding_init
        bound = embedding_bound if name == "emb.weight" else 0.01
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)
    tallness = math.sqrt(max(shape[0] / shape[1], 1))
    gains = {"head.weight": 0.5 * tallness, "head_k.weight": 0.1 * tallness, "att.value.weight": 1.0}
    if config.version == 4:
        gains |= {"att.receptance.weight": 0.0, "att.key.weight": 0.0, "ffn.key.weight": tallness}
    else:
        gains |= {"att.receptance.weight": 1.0, "att.key.weight": 0.1, "att.gate.weight": 0.1, "ffn.key.weight": 1.0}
    if name in _ZERO or name.endswith("1") or gains.get(name) == 0:
        return torch.zeros(shape)
    gain = 0.1 * tallness if name.endswith("2") else gains[name]
    # In fp64, so that the factorisation's rounding, which depends on the thread count, does not reach the weights.
    return nn.init.orthogonal_(torch.empty(shape, dtype=torch.float64), gain, generator).float()


def _vectors(config: RwkvConfig, layer: int) -> dict[str, Tensor]:
    width = config.hidden_size
    channel = torch.arange(width, dtype=torch.float64)
    depth = layer / max(config.num_layers - 1, 1)  # From 0 to 1.
    height = 1 - layer / config.num_layers  # From 1 to nearly 0.
    ramp, full_ramp = channel / width, channel / max(width - 1, 1)
    zigzag = (channel + 1) % 3 - 1

    if config.version == 7:
        in_head = 2 * (channel % config.head_size) / max(config.head_size - 1, 1) - 1
        curve, centred = in_head * in_head.abs(), full_ramp - 0.5
        powers = {"r": 0.2, "g": 0.2, "k": 0.7, "v": 0.7, "w": 0.9, "a": 0.9}
        return {f"att.x_{letter}": 1 - ramp ** (power * height) for letter, power in powers.items()} | {
            "ffn.x_k": 1 - ramp ** (height**4),
            "att.w0": -5.5 + 6 * full_ramp ** (1 + depth**0.3) + 2.5 * curve,
            "att.a0": -0.19 + 0.3 * curve + 0.4 * centred,
            "att.v0": 0.73 - 0.4 * centred,
            "att.k_k": 0.71 - 0.1 * centred,
            "att.k_a": torch.full_like(ramp, 1.02),
            "att.r_k": torch.full_like(ramp, -0.04),
        }

    present = dict.fromkeys("xwk", ramp**height) | dict.fromkeys("rg", ramp ** (height / 2))
    present["v"] = ramp**height + 0.3 * depth
    rising = full_ramp ** (0.7 + 1.3 * depth)
    return (
        {f"att.time_mix_{letter}": weight for letter, weight in present.items()}
        | {f"att.time_maa_{letter}": 1 - weight for letter, weight in present.items()}
        | dict.fromkeys(("ffn.time_mix_k", "ffn.time_mix_r"), ramp**height)
        | dict.fromkeys(("ffn.time_maa_k", "ffn.time_maa_r"), 1 - ramp ** (height**3))
        | {
            "att.time_decay": -5 + 8 * rising if config.version == 4 else -6 + 5 * rising,
            "att.time_first": math.log(0.3) + zigzag / 2,
            "att.time_faaaa": depth * (1 - full_ramp) + zigzag / 10,
        }
    )
