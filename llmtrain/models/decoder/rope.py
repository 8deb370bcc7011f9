"""Rotary position embeddings (RoPE), with linear, Llama 3 and YaRN scaling."""

import math

import torch
from torch import Tensor

from llmtrain.config.families.llama import DecoderConfig

Rotation = tuple[Tensor, Tensor]


def rotation(positions: Tensor, config: DecoderConfig, length: int) -> Rotation:
    """The cosines and signed sines, [..., time, 1, head_size]. They are not buffers, which a cast would round."""
    theta, scale = config.rotary(length)
    angles = positions.float()[..., None, None] * frequencies_of(config, theta, positions.device)
    cos, sin = scale * angles.cos(), scale * angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def frequencies_of(config: DecoderConfig, theta: float, device: torch.device | None = None) -> Tensor:
    channels = torch.arange(0, config.head_size, 2, device=device, dtype=torch.float32)
    frequencies = 1.0 / theta ** (channels / config.head_size)
    if config.rope_factor:
        return torch.lerp(frequencies, frequencies / config.rope_factor, _stretched(frequencies, config))
    return frequencies


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Rotate each pair of channels (i, i + head_size / 2)."""
    swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return torch.addcmul(x * cos, swapped, signed_sin).to(x.dtype)


def _stretched(frequencies: Tensor, config: DecoderConfig) -> Tensor:
    """How much each frequency is stretched, from 0 to 1. The fast ones stay, since they tell neighbours apart."""
    if config.rope_scaling == "linear":
        return torch.ones_like(frequencies)
    assert config.rope_ramp and config.rope_original_length
    (slow, fast), turns_per_frequency = config.rope_ramp, config.rope_original_length / (2 * math.pi)
    if config.rope_scaling == "llama3":  # Its ramp is linear in the turns within the original context.
        return ((fast - frequencies * turns_per_frequency) / (fast - slow)).clamp(0, 1)
    # YaRN's ramp is linear in the index of the pair of channels.
    first, last = (config.head_size / 2 * math.log(turns_per_frequency / n, config.rope_theta) for n in (fast, slow))
    first, last = max(math.floor(first), 0), min(math.ceil(last), config.head_size - 1)
    return ((torch.arange(len(frequencies), device=frequencies.device) - first) / (last - first or 1e-3)).clamp(0, 1)
