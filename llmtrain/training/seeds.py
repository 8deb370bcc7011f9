"""Randomness as a function of the seed, so that a checkpoint needs no RNG state."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from llmtrain.distributed.world import World
from llmtrain.models import lora
from llmtrain.models.base import LanguageModel
from llmtrain.storage.files import checksum
from llmtrain.storage.tensor_files import LazyTensor


def derived_seed(*parts: object) -> int:
    return int(checksum(repr(parts).encode())[:15], 16)


def initial_weights(model: LanguageModel, seed: int) -> dict[str, LazyTensor]:
    """Each weight is initialised when it is read, on the CPU, from the seed and its name. Sharding cannot affect it."""
    specs = model.specs

    def initialise(name: str) -> torch.Tensor:
        shape, generator = specs[name].shape, torch.Generator().manual_seed(derived_seed(seed, name))
        adapter = lora.initial_value(name, shape, generator)
        return model.initial_value(name, shape, generator) if adapter is None else adapter

    return {name: LazyTensor(spec.shape, torch.float32, partial(initialise, name)) for name, spec in specs.items()}


def seed_dropout(seed: int, step: int, world: World) -> None:
    on_gpu = world.device.type == "cuda"
    generator = torch.cuda.default_generators[world.device.index] if on_gpu else torch.default_generator
    generator.manual_seed(derived_seed(seed, step, world.rank))


@contextmanager
def isolated_randomness(device: torch.device, *, deterministic: bool) -> Iterator[None]:
    """Restore torch's generators and its deterministic mode afterwards, for callers of the Python API."""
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
