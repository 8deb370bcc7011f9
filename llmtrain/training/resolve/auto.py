"""The rules behind `auto`, and behind the defaults that depend on the model and the devices."""

from dataclasses import replace
from typing import Any

import torch

from llmtrain.checkpoint.state import TrainState
from llmtrain.config.schema import Config, Precision
from llmtrain.data.batches import BatchLayout
from llmtrain.distributed.world import World
from llmtrain.errors import InputError, first_line
from llmtrain.models.base import LanguageModel
from llmtrain.sizing.disk import CheckpointSize
from llmtrain.sizing.memory import Cluster
from llmtrain.system import cpu
from llmtrain.system.console import logger
from llmtrain.system.hardware import DTYPES, is_native_dtype

_MAX_MICRO_BATCH_TOKENS = {"cuda": 32768, "cpu": cpu.MAX_MICRO_BATCH_TOKENS}
_MEMORY_TO_FILL = {"cuda": 0.8, "cpu": cpu.MEMORY_TO_FILL}
_FLOPS_WORTH_COMPILING = {"cuda": 3e16, "cpu": cpu.FLOPS_WORTH_COMPILING}  # A few minutes of work on a GPU.


def with_precision_and_lr(config: Config, saved: TrainState | None, device: torch.device) -> Config:
    precision = config.train.precision
    if precision == "auto":
        precision = _earlier_choice(saved, "precision", device) or _fastest_precision(config, device)
    train = replace(config.train, precision=precision)
    if not is_native_dtype(DTYPES[train.dtype], device) or (precision == "fp8" and device.type == "cpu"):
        if device.type == "cuda":
            raise InputError(f"This GPU has no {precision}. Set train.precision=fp16.")
        logger.warning(f"This CPU emulates {precision}; train.precision=fp32 is faster here.")
    tf32 = precision != "fp32" if config.train.tf32 == "auto" else config.train.tf32
    lr = _default_lr(config) if config.optimizer.lr is None else config.optimizer.lr
    return replace(
        config,
        model=config.model.for_run(lr, config.data.seq_len),
        train=replace(train, tf32=tf32),
        optimizer=replace(config.optimizer, lr=lr),
    )


def _default_lr(config: Config) -> float:
    if config.lora.rank:
        return 3e-4
    from_scratch = min(0.4 * config.model.width_ratio / config.model.hidden_size, 3e-3)
    return float(f"{from_scratch / 10 if config.model.init_from else from_scratch:.1e}")


def _fastest_precision(config: Config, device: torch.device) -> Precision:
    has_bf16 = is_native_dtype(torch.bfloat16, device)
    if device.type == "cuda":
        return "bf16" if has_bf16 else "fp16"
    train = config.train
    limits = train.tokens, (train.steps or 0) * train.global_batch_size * config.data.seq_len
    tokens = min(filter(None, limits), default=0)  # The length of an epoch is not known yet.
    return "bf16" if has_bf16 and cpu.is_bf16_worthwhile(config.model.hidden_size, tokens) else "fp32"


def _earlier_choice(saved: TrainState | None, key: str, device: torch.device) -> Any:
    """What `auto` chose when the run started, so that a resume on the same kind of device rounds the same way."""
    return saved.config["train"][key] if saved and saved.device == device.type else None


def batch_layout(model: LanguageModel, config: Config, cluster: Cluster) -> BatchLayout:
    """The default micro-batch size follows the total memory, not the free memory, so that a resume picks the same."""
    backend, device = cluster.backend(config), cluster.device
    if config.train.micro_batch_size:
        return backend.batch_layout(config.train.micro_batch_size)
    budget = _MEMORY_TO_FILL[device.type] * cluster.memory.total
    layout = backend.batch_layout(backend.preferred_micro_batch_size(_MAX_MICRO_BATCH_TOKENS[device.type]))
    while layout.micro_batch_size > 1 and backend.estimate_memory(model, layout).total_on(device) > budget:
        layout = backend.batch_layout(layout.micro_batch_size // 2)
    return layout


def with_execution_settings(
    config: Config, model: LanguageModel, layout: BatchLayout, cluster: Cluster, tokens: int, saved: TrainState | None
) -> Config:
    """Decide the micro-batch size, compilation and background saves of a run of `tokens` tokens."""
    compile, background = config.train.compile, config.checkpoint.background
    if compile == "auto":
        flops_per_device = model.flops_per_token(config.data.seq_len) * tokens / cluster.size
        if (compile := _earlier_choice(saved, "compile", cluster.device)) is None:
            compile = flops_per_device > _FLOPS_WORTH_COMPILING[cluster.device.type]
        compile = bool(compile) and cluster.backend(config).benefits_from_compiling
    if background == "auto":
        background = _has_room_for_snapshot(config, model, layout, cluster)
    return replace(
        config,
        train=replace(config.train, micro_batch_size=layout.micro_batch_size, compile=compile),
        checkpoint=replace(config.checkpoint, background=background),
    )


def _has_room_for_snapshot(config: Config, model: LanguageModel, layout: BatchLayout, cluster: Cluster) -> bool:
    """A background save may take half of the host memory that training leaves free on rank 0's node."""
    backend, on_cpu = cluster.backend(config), cluster.device.type == "cpu"
    if on_cpu and backend.shards_weights:  # The snapshot would put the whole model on one device after all.
        return False
    need = backend.estimate_memory(model, layout)
    free = cluster.host.available - (need.total_on(cluster.device) if on_cpu else need.offloaded)
    snapshot = CheckpointSize.of(model, config).snapshot_bytes(cluster.size, cluster.ranks_per_node)
    return 2 * snapshot <= free * cluster.ranks_per_node


def confirmed_on_all_ranks(config: Config, unresolved_config: Config, world: World) -> Config:
    """Collective. Compile only if all ranks can, take rank 0's job id and save mode, and record the local ranks."""
    compile = config.train.compile and _can_compile(world)
    job_id, background = world.run_on_rank0(lambda: (unresolved_config.run.job_id, config.checkpoint.background))
    return replace(
        config,
        run=replace(config.run, job_id=job_id, devices=world.info.local_size),
        train=replace(config.train, compile=compile),
        checkpoint=replace(config.checkpoint, background=background),
    )


def _can_compile(world: World) -> bool:
    torch.compiler.reset()  # The graphs of a sweep's earlier jobs would count towards the limit on recompiles.
    problem = None
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=world.device))
    except Exception as error:  # Each part of the toolchain has error types of its own.
        problem = first_line(error)
    if problem := next(filter(None, world.all_gather(problem)), None):
        logger.warning(f"torch.compile fails here ({problem}), so the model runs uncompiled. It needs a C++ compiler.")
    return problem is None
