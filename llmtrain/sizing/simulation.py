"""`plan --simulate`: runs a step of the real model and engine as one rank, on fake tensors and a fake process group."""

import logging
import multiprocessing
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from llmtrain.data.batches import Batch, BatchLayout
from llmtrain.distributed.world import World
from llmtrain.engine.base import Backend
from llmtrain.engine.mesh.groups import process_groups
from llmtrain.errors import InputError, first_line
from llmtrain.models.base import LanguageModel
from llmtrain.sizing.fake_tensors import counting_fake_tensors
from llmtrain.sizing.memory import new_model
from llmtrain.sizing.stand_ins import standing_in_for
from llmtrain.system.rank_info import RankInfo

_PROCESSES = 2  # Each takes about half a gigabyte.


@dataclass(frozen=True)
class SimulatedRank:
    rank: int
    micro_batches: int
    """How many were run. The step's further ones only repeat them."""
    tensor_bytes: int
    """The most that the rank's tensors took at once."""


@dataclass(frozen=True)
class _SimulatedWorld(World):
    boxes_by_rank: Callable[[], Any] = list

    def all_gather(self, item: Any) -> Any:
        """All that an engine asks the other ranks is which parts of the parameters they hold."""
        return self.boxes_by_rank()


def simulate(backend: Backend, model: LanguageModel, layout: BatchLayout) -> list[SimulatedRank]:
    """Simulate the ranks that may need the most memory. New processes do it, since each needs a process group."""
    ranks = backend.ranks_to_simulate(model)
    with ProcessPoolExecutor(_PROCESSES, multiprocessing.get_context("spawn"), initializer=_isolate) as pool:
        try:
            return list(pool.map(partial(simulate_rank, backend, layout), ranks))
        except BrokenProcessPool:
            raise _cannot_simulate(backend, "its process was killed or crashed") from None


def simulate_rank(backend: Backend, layout: BatchLayout, rank: int) -> SimulatedRank:
    """The calling process must have no process group."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401  It registers the backend.

    with ExitStack() as stack:
        dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=backend.world_size)
        stack.callback(dist.destroy_process_group)
        stack.callback(process_groups.cache_clear)
        stack.enter_context(standing_in_for(backend.device))
        try:
            return _run_step(backend, layout, rank)
        except InputError:
            raise
        except Exception as error:  # Code that needs real values fails in many ways on fake ones.
            cause = error.__cause__ or error  # A pipeline wraps its stages' errors.
            raise _cannot_simulate(backend, f"{type(cause).__name__}: {first_line(cause)}") from error


def _run_step(backend: Backend, layout: BatchLayout, rank: int) -> SimulatedRank:
    config, model, untouched = backend.config, new_model(backend.config), new_model(backend.config)
    short, omitted_bytes = backend.steady_state(untouched, layout, rank)
    place = RankInfo(rank, backend.world_size)
    world = _SimulatedWorld(place, torch.device("cpu"), boxes_by_rank=partial(backend.boxes_by_rank, untouched))
    if config.parallel.devices > 1:
        process_groups(backend.mesh(rank), "cpu")  # Now, because a device mesh needs the real numbers of its ranks.
    with counting_fake_tensors() as counter:
        engine = backend.build_engine(model, short, world)
        model.set_up_training(replace(backend.run_options, compile=False))
        size, length = layout.micro_batch_size, config.data.seq_len
        batches = [
            Batch(
                torch.empty(size, length + 1, dtype=torch.int64),
                torch.empty(size, length),
                torch.empty(size, length, dtype=torch.int64) if config.data.needs_segments else None,
            )
            for _ in range(layout.accumulation_steps)
        ]
        engine.forward_backward(batches[: short.accumulation_steps], 1.0)
        engine.update(0.0, 1.0)
    return SimulatedRank(rank, short.accumulation_steps, counter.peak + omitted_bytes)


def _isolate() -> None:
    """Leave this machine's GPUs alone, and keep torch's remarks about fake tensors from the user."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)


def _cannot_simulate(backend: Backend, reason: str) -> InputError:
    return InputError(
        f"model.family={backend.config.model.family} could not be simulated ({reason}). Fake tensors have no values, "
        "so code that depends on values cannot run. Leave out --simulate for an estimate."
    )
