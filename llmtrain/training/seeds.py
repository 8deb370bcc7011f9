"""Randomness as a function of the seed, so that there is no generator to save."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from llmtrain.checkpoint.state import WEIGHT, NamedState
from llmtrain.files import checksum
from llmtrain.models.base import LanguageModel
from llmtrain.ranks import Ranks


def _derived(*parts: object) -> int:
    return int(checksum(repr(parts).encode())[:15], 16)


def draw_initial_weights(model: LanguageModel, state: NamedState, seed: int, ranks: Ranks) -> None:
    """Each parameter is drawn by one rank, on the CPU, from the seed and its name: the same on any layout."""

    def draw(name: str) -> torch.Tensor:
        return model.initial_value(name, state.specs[name].shape, torch.Generator().manual_seed(_derived(seed, name)))

    owned = ranks.deal({name: spec.size for name, spec in state.specs.items()})
    for name, value in ranks.share(owned, draw, lambda name: state.specs[name].shape):
        state.write(name, WEIGHT, value)


def seed_step(seed: int, step: int, ranks: Ranks) -> None:
    """For dropout."""
    on_gpu = ranks.device.type == "cuda"
    generator = torch.cuda.default_generators[ranks.device.index] if on_gpu else torch.default_generator
    generator.manual_seed(_derived(seed, step, ranks.rank))


@contextmanager
def own_randomness(device: torch.device, *, deterministic: bool) -> Iterator[None]:
    """Afterwards, torch's generators and its choice of kernels are as the caller had them."""
    before = torch.are_deterministic_algorithms_enabled()
    switches = deterministic and not before
    if switches:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
            yield
    finally:
        if switches:
            torch.use_deterministic_algorithms(False)
