"""DeepSpeed: stage 0, which replicates everything, and ZeRO stages 1 to 3, which partition it."""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from llmtrain.config.schema import Config, OptimizerConfig
from llmtrain.config.validation import flatten
from llmtrain.data.batches import Batch, BatchLayout
from llmtrain.distributed.world import World
from llmtrain.engine.base import Engine, LossModule
from llmtrain.engine.deepspeed.internals import (
    ZeroState,
    build_cpu_adam,
    divide_after_summing,
    limit_allreduce,
    shut_down,
    start_deepspeed,
)
from llmtrain.engine.deepspeed.settings import accumulates_in_fp32, bucket_size, deepspeed_settings, reduction_type
from llmtrain.engine.replicated import ReplicatedEngine
from llmtrain.errors import InputError, first_line
from llmtrain.models.base import LanguageModel
from llmtrain.optim import optimizer
from llmtrain.system.console import logger


class Stage0Engine(ReplicatedEngine):
    """DeepSpeed averages the gradients, and the rest is as in `ReplicatedEngine`.

    DeepSpeed's own half-precision optimizer for this stage runs a dummy first step and cannot accumulate in fp32.
    """

    def __init__(self, model: LanguageModel, config: Config, layout: BatchLayout, world: World) -> None:
        self._config, self._layout = config, layout
        super().__init__(model, config, world)

    def _wrap(self, module: LossModule) -> nn.Module:
        with _starting_deepspeed(self._config, self._layout, self._world) as (deepspeed, settings):
            self._engine = deepspeed.initialize(model=module, optimizer=self._optimizer, config=settings)[0]
        limit_allreduce(self._engine, bucket_size(self._config.model))
        return self._engine

    def _accumulate(self, batches: Sequence[Batch], total_weight: Tensor, loss_scale: float) -> Tensor:
        return _run_micro_batches(self._engine, batches, loss_scale * self._world.size / total_weight)

    def update(self, lr: float, loss_scale: float) -> Tensor:
        norm = self._prepare_step(lr, loss_scale)
        self._engine.step()
        return norm

    def close(self) -> None:
        shut_down(self._engine)


class ZeroEngine(Engine):
    """The model's parameters are in the compute precision; ZeRO holds the fp32 master weights."""

    def __init__(self, model: LanguageModel, config: Config, layout: BatchLayout, world: World) -> None:
        super().__init__(model, config, world)
        with _starting_deepspeed(config, layout, world) as (deepspeed, settings):
            for module in model.allocate_by_module(world.device, lambda _: self._dtype):
                if config.zero.stage == 3:  # Partitioned at once, so no rank ever holds the whole model.
                    deepspeed.zero.Init(module=module, config_dict_or_path=settings)
            self._parameters = model.parameters_by_name()
            groups = optimizer.parameter_groups(self._parameters, self.specs, config.optimizer)
            # Stages 1 and 2 copy a whole group at a time. Stage 3 splits groups itself, but not evenly enough for Muon.
            shapes = {self._parameters[name]: spec.shape for name, spec in self.specs.items() if spec.trains}
            limit = max(sum(map(math.prod, shapes.values())) // 8, 1 << 20)
            if config.zero.stage != 3 or config.optimizer.name == "muon":
                groups = [part for group in groups for part in optimizer.split_group(group, shapes, world.size, limit)]
            offloads_adam = config.zero.offload_optimizer and config.optimizer.name == "adamw"
            cpu_adam = _cpu_adam(groups, config.optimizer, world) if offloads_adam else None
            self._optimizer = cpu_adam or optimizer.build_optimizer(groups, config.optimizer)
            module = LossModule(model, autocast=torch.float32)
            self._module = self._engine = deepspeed.initialize(
                model=module, optimizer=self._optimizer, config=settings
            )[0]
        limit_allreduce(self._engine, bucket_size(config.model))
        if accumulates_in_fp32(config, layout) and reduction_type(config) == "fp32":
            divide_after_summing(self._engine, world.size)
        self._state = ZeroState(self._engine, self._optimizer, world, has_int_step=cpu_adam is not None)
        self._set_shards({name: self._state.local_shard(parameter) for name, parameter in self._parameters.items()})

    def _accumulate(self, batches: Sequence[Batch], total_weight: Tensor, loss_scale: float) -> Tensor:
        self._state.set_loss_scale(loss_scale)  # DeepSpeed multiplies by it, and divides by it again.
        return _run_micro_batches(self._engine, batches, self._world.size / total_weight)

    def update(self, lr: float, loss_scale: float) -> Tensor:
        optimizer.set_lr(self._optimizer, lr)
        self._engine.step()
        norm = self._engine.get_global_grad_norm() if self._engine.was_step_applied() else math.inf
        return torch.as_tensor(norm).to(self._world.device, torch.float32).reshape(())

    def finish_loading(self) -> None:
        self._state.update_compute_weights()

    def close(self) -> None:
        shut_down(self._engine)


def _run_micro_batches(engine: Any, batches: Sequence[Batch], factor: Tensor) -> Tensor:
    """DeepSpeed averages over the ranks, so `factor` must include their number to get the sum."""
    total = torch.zeros_like(factor)
    for number, batch in enumerate(batches):
        if number:
            engine.step()  # This only counts a micro-batch. The `step` after the last one is the update.
        engine.set_gradient_accumulation_boundary(number == len(batches) - 1)  # A ramp changes their number.
        loss = engine(*batch)
        engine.backward(loss * factor, scale_wrt_gas=False)
        total += loss.detach()
    return total


@contextmanager
def _starting_deepspeed(config: Config, layout: BatchLayout, world: World) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield DeepSpeed and its settings. If the user has added settings, blame a failure to start on those."""
    reports = ("comms_logger", "flops_profiler", "wall_clock_breakdown", "memory_breakdown", "dump_state")
    deepspeed = start_deepspeed(world, verbose=any(config.zero.deepspeed.get(report) for report in reports))
    try:
        yield deepspeed, deepspeed_settings(config, layout, world.device)
    except Exception as error:  # DeepSpeed checks its config with assertions, pydantic and whatever fails first.
        if not config.zero.deepspeed or isinstance(error, torch.OutOfMemoryError):
            raise
        keys = ", ".join(f"zero.deepspeed.{key}" for key in flatten(config.zero.deepspeed))
        reason = " ".join(str(error).partition("[type=")[0].split())
        raise InputError(f"DeepSpeed did not start with {keys}: {reason}. Fix or remove that.") from None


def _cpu_adam(groups: list[dict[str, Any]], config: OptimizerConfig, world: World) -> torch.optim.Optimizer | None:
    """DeepSpeed's Adam for offloaded state, or None if some rank cannot compile it."""
    logger.info("Loading DeepSpeedCPUAdam. Its first use on a machine compiles it, which takes about a minute.")
    # The build needs ninja, which is installed beside this Python but is on PATH only in an activated environment.
    if (scripts := str(Path(sys.executable).parent)) not in (path := os.environ.get("PATH", "")).split(os.pathsep):
        os.environ["PATH"] = os.pathsep.join([path, scripts])
    adam = problem = None
    try:
        with redirect_stdout(StringIO()):
            adam = build_cpu_adam(groups, config.betas, config.eps)
    except Exception as error:  # A missing compiler, ninja or CUDA toolkit each has an error type of its own.
        problem = first_line(error.__cause__ or error)
    if problem := next(filter(None, world.all_gather(problem)), None):
        logger.warning(f"DeepSpeedCPUAdam could not be compiled ({problem}). Falling back to torch's fused AdamW.")
        return None
    return adam
