"""Every use of a name that is private to DeepSpeed, and every patch to it. Recheck all of them on an upgrade."""

import logging
import os
import warnings
from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor

from llmtrain.distributed.sharding import Box, LocalShard
from llmtrain.distributed.world import World, ensure_process_group
from llmtrain.optim.optimizer import initial_state

_TORCH_LINEAR = F.linear
# Ranks wait in a collective during a save of any length. The heartbeat notices a dead peer, and the watchdog a hang.
GROUP_TIMEOUT = timedelta(days=30)


def start_deepspeed(world: World, *, verbose: bool) -> Any:
    """Import DeepSpeed, set it up for our device and process group, and return the module."""
    os.environ.setdefault("DS_ACCELERATOR", world.device.type)
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    # DeepSpeed logs its whole config and every skipped step. llmtrain reports what matters itself.
    logging.getLogger("DeepSpeed").setLevel(logging.INFO if verbose else logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # DeepSpeed would compile this op for a minute at first use, though only its inference engine uses it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    _import_muon_without_compiler()
    if world.device.type == "cpu":  # DeepSpeed allows fp16 only where it is native, but torch emulates it.
        get_accelerator().is_fp16_supported = lambda: True
    ensure_process_group(world)

    # DeepSpeed uses LOCAL_RANK as the GPU's index, which is wrong when srun shows each task only its own GPU.
    os.environ["LOCAL_RANK"] = str(world.info.local_rank if world.device.index is None else world.device.index)
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)
    deepspeed.comm.comm.cdb.new_group = _new_group
    return deepspeed


def _new_group(ranks: Iterable[int]) -> Any:
    """Create a group with our timeout. DeepSpeed passes none, so NCCL's default of 10 minutes would apply."""
    from deepspeed.comm.torch import _ensure_gloo_subgroup_split

    _ensure_gloo_subgroup_split()
    return torch.distributed.new_group(list(ranks), timeout=GROUP_TIMEOUT)


def _import_muon_without_compiler() -> None:
    """ZeRO imports DeepSpeed's Muon, whose decorators would spend seconds on loading torch's compiler."""
    from deepspeed.runtime import compiler

    real, compiler.compile = compiler.compile, lambda: compiler.dummy_decorator
    try:
        import_module("deepspeed.runtime.zero.muon.original_muon")
    finally:
        compiler.compile = real


def build_cpu_adam(groups: list[dict[str, Any]], betas: tuple[float, float], eps: float) -> torch.optim.Optimizer:
    """Build DeepSpeedCPUAdam. The first call on a machine compiles it."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam
    from deepspeed.ops.op_builder import CPUAdamBuilder
    from torch.utils.cpp_extension import _get_build_directory

    folder = Path(_get_build_directory("cpu_adam", verbose=False))
    with FileLock(folder / "llmtrain.lock"):
        (folder / "lock").unlink(missing_ok=True)  # A killed build leaves it behind, and torch then waits for ever.
        CPUAdamBuilder().load(verbose=False)
    optimizer = DeepSpeedCPUAdam(groups, lr=0.0, betas=betas, eps=eps)
    optimizer.register_step_pre_hook(_reset_beta_powers)
    return optimizer


def _reset_beta_powers(optimizer: Any, *_: object) -> None:
    """The op updates beta^step by multiplication, but after a resume by `pow`, which rounds differently.

    A dummy update with other betas makes it use `pow` at every step.
    """
    scratch = [torch.zeros(1) for _ in range(4)]
    optimizer.ds_opt_adam.adam_update(optimizer.opt_id, 1, 0.0, 0.123, 0.123, 1.0, 0.0, True, *scratch)


def limit_allreduce(engine: Any, elements: int) -> None:
    """Limit the all-reduce bucket size. Stage 0, and stage 1 in bf16, have no setting for it and would use 2 GB."""
    engine.allreduce_gradients = partial(engine.allreduce_gradients, elements)


def divide_after_summing(engine: Any, world_size: int) -> None:
    """Stages 1 and 2 divide by the number of ranks before they convert to fp32, which rounds, and underflows in fp16.

    Their other paths (bf16 at stage 1, and `reduce_scatter: false`) convert first, as stage 3 does.
    """
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    zero = engine.optimizer
    if isinstance(zero, DeepSpeedZeroOptimizer) and zero.reduce_scatter:
        add_up, zero.gradient_average = zero.allreduce_bucket, False
        zero.allreduce_bucket = lambda *arguments, **options: add_up(*arguments, **options).div_(world_size)


def shut_down(engine: Any) -> None:
    engine.destroy()
    F.linear = _TORCH_LINEAR  # Stage 3 replaces it for the rest of the process.


class ZeroState:
    """ZeRO stages 1 to 3 keep the master weights in flat fp32 buffers, which are partitioned over the ranks."""

    def __init__(self, engine: Any, optimizer: torch.optim.Optimizer, world: World, *, has_int_step: bool) -> None:
        self._zero, self._rank = engine.optimizer, world.rank
        self._is_stage3 = engine.zero_optimization_stage() == 3
        self._flat_of: dict[Any, Tensor] = {}
        for flat, group, parameters in self._flat_masters(optimizer):
            flat.detach().zero_()  # Loading never writes the padding.
            # Before the first step there are no moments to load into.
            optimizer.state[flat] = initial_state(flat, group) | ({"step": 0} if has_int_step else {})
            self._flat_of |= dict.fromkeys(parameters, flat)

    def _flat_masters(self, optimizer: torch.optim.Optimizer) -> list[tuple[Tensor, dict[str, Any], list[Any]]]:
        """Each flat fp32 buffer, with its parameter group and the parameters that it holds a part of."""
        zero, groups = self._zero, optimizer.param_groups
        if self._is_stage3:
            flats = enumerate(zero.fp32_partitioned_groups_flat)
            return [(flat, groups[zero.sub_group_to_group_id[n]], zero.fp16_groups[n]) for n, flat in flats]
        members = zero.bf16_groups if hasattr(zero, "bf16_groups") else zero.bit16_groups
        return [(group["params"][0], group, parameters) for group, parameters in zip(groups, members, strict=True)]

    def local_shard(self, parameter: Any) -> LocalShard:
        flat = self._flat_of.get(parameter)  # A frozen parameter has no master copy.
        if self._is_stage3:
            start = self._rank * parameter.ds_tensor.numel()
            stop = min(start + parameter.ds_tensor.numel(), parameter.ds_numel)
            boxes = Box.covering(parameter.ds_shape, start, stop)
            if flat is None:
                return LocalShard(parameter.ds_tensor, boxes)
            return LocalShard(flat, boxes, self._zero.grad_position[self._zero.get_param_id(parameter)][1])
        if flat is None:
            return LocalShard(parameter, [Box.whole(parameter.shape)])
        if (mapping := parameter._hp_mapping) is None:
            return LocalShard(flat, [])
        part = mapping.lp_fragment_address
        boxes = Box.covering(parameter.shape, part.start, part.start + part.numel)
        return LocalShard(flat, boxes, mapping.hp_fragment_address.start)

    def set_loss_scale(self, scale: float) -> None:
        if hasattr(self._zero, "loss_scaler"):  # Stage 1's optimizer for bf16 has none, and needs none.
            self._zero.loss_scaler.cur_scale = scale

    @torch.no_grad()
    def update_compute_weights(self) -> None:
        """Copy the master weights into the model's own, which would otherwise follow only at the next update."""
        if not self._is_stage3:
            self._zero.update_lp_params()
            return
        for parameter in self._zero.module.parameters():
            parameter.partition()  # Drop any gathered copy.
        for number in range(len(self._zero.fp16_groups)):
            self._zero._reassign_or_swap_out_partitioned_parameters(number)
