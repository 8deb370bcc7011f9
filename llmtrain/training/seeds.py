"""Randomness as a function of the seed, so that there is no generator to save."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch

from llmtrain.distributed.world import World
from llmtrain.models import lora
from llmtrain.models.base import LanguageModel
from llmtrain.optim.parameters import ParameterSpec
from llmtrain.storage.files import checksum
from llmtrain.storage.tensor_files import LazyTensor


def derived_seed(*parts: object) -> int:
    return int(checksum(repr(parts).encode())[:15], 16)


def initial_weights(model: LanguageModel, specs: Mapping[str, ParameterSpec], seed: int) -> dict[str, LazyTensor]:
    """Each is drawn when it is read, on the CPU, from the seed and its name: the same on any layout."""

    def draw(name: str) -> torch.Tensor:
        shape, generator = specs[name].shape, torch.Generator().manual_seed(derived_seed(seed, name))
        adapter = lora.initial_value(name, shape, generator)
        return model.initial_value(name, shape, generator) if adapter is None else adapter

    return {name: LazyTensor(spec.shape, torch.float32, partial(draw, name)) for name, spec in specs.items()}


def seed_step(seed: int, step: int, world: World) -> None:
    """For dropout."""
    on_gpu = world.device.type == "cuda"
    generator = torch.cuda.default_generators[world.device.index] if on_gpu else torch.default_generator
    generator.manual_seed(derived_seed(seed, step, world.rank))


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
