"""Settling what the config leaves open: precision, micro-batch, compilation and the learning rate."""

from dataclasses import replace

import torch

from llmtrain.checkpoint.state import TrainState
from llmtrain.config.schema import Config, Precision
from llmtrain.data.batches import BatchLayout
from llmtrain.distributed.world import World
from llmtrain.errors import InputError, first_line
from llmtrain.models.base import LanguageModel
from llmtrain.sizing.memory import Cluster, estimate
from llmtrain.system.hardware import DTYPES, is_fast
from llmtrain.system.log import logger

# Past this many tokens a pass, a larger micro-batch costs memory and gains next to nothing.
_TOKENS_A_PASS = {"cpu": 4096, "cuda": 32768}
_MEMORY_TO_FILL = {"cpu": 0.5, "cuda": 0.8}
# Work for one device that earns back the wait for the compiler: minutes on a GPU, half an hour on a CPU.
_FLOPS_WORTH_COMPILING = {"cpu": 2e14, "cuda": 3e16}
# In a narrower model the casts cost what the products gain, and a short run has little to gain for its rounding.
_WIDTH_WORTH_BF16_ON_A_CPU, _TOKENS_WORTH_BF16_ON_A_CPU = 256, 1_000_000


def with_precision_and_lr(config: Config, saved: TrainState | None, device: torch.device) -> Config:
    precision = config.train.precision
    if precision == "auto":
        precision = _kept(saved, "precision", device) or _fastest_precision(config, device)
    if not is_fast(DTYPES[precision], device):
        if device.type == "cuda":
            raise InputError(f"This GPU has no {precision}. Set train.precision=fp16.")
        logger.warning(f"This CPU emulates {precision}; train.precision=fp32 is faster here.")
    rate = config.optimizer.lr
    if rate is None and config.lora.rank:
        rate = 3e-4
    elif rate is None:
        rate = float(f"{min(0.4 / config.model.hidden_size, 3e-3) / (10 if config.model.init_from else 1):.1e}")
    return replace(
        config,
        model=config.model.for_run(rate, config.data.seq_len),
        train=replace(config.train, precision=precision),
        optimizer=replace(config.optimizer, lr=rate),
    )


def _fastest_precision(config: Config, device: torch.device) -> Precision:
    has_bf16 = is_fast(torch.bfloat16, device)
    if device.type == "cuda":
        return "bf16" if has_bf16 else "fp16"
    train = config.train
    limits = train.tokens, (train.steps or 0) * train.global_batch_size * config.data.seq_len
    tokens = min(filter(None, limits), default=0)  # The length of an epoch is not known yet.
    is_worth_it = config.model.hidden_size >= _WIDTH_WORTH_BF16_ON_A_CPU and tokens >= _TOKENS_WORTH_BF16_ON_A_CPU
    return "bf16" if has_bf16 and is_worth_it else "fp32"


def _kept(saved: TrainState | None, key: str, device: torch.device) -> Precision | None:
    """What `auto` chose when the run started, so that a resume on the same kind of device rounds the same way."""
    return saved.config["train"][key] if saved and saved.device == device.type else None


def batch_layout(model: LanguageModel, config: Config, devices: Cluster) -> BatchLayout:
    """Left open, the micro-batch follows the device's total memory, not what is free, so a resume picks the same."""
    size, kind = config.train.global_batch_size, devices.kind
    if config.train.micro_batch_size:
        return BatchLayout.of(size, devices.count, config.train.micro_batch_size)
    budget = _MEMORY_TO_FILL[kind.type] * devices.memory.total
    layout = BatchLayout.of(size, devices.count, max(_TOKENS_A_PASS[kind.type] // config.data.seq_len, 1))
    while layout.micro_batch_size > 1 and estimate(model, config, layout, kind).on(kind) > budget:
        layout = BatchLayout.of(size, devices.count, layout.micro_batch_size // 2)
    return layout


def wants_compiling(config: Config, saved: TrainState | None, flops: float, device: torch.device) -> bool:
    """`flops` is one device's share of the whole run."""
    if config.train.compile != "auto":
        return bool(config.train.compile)
    kept, is_long = _kept(saved, "compile", device), flops > _FLOPS_WORTH_COMPILING[device.type]
    # ZeRO-3's hooks break the graph at every layer.
    return bool(is_long if kept is None else kept) and config.zero.stage != 3


def can_compile(world: World) -> bool:
    problem = next(filter(None, world.all_gather(_compiler_problem(world.device))), None)
    if problem:
        logger.warning(
            f"torch.compile does not work here ({problem}), so the model runs uncompiled. It needs a C++ compiler."
        )
    return problem is None


def _compiler_problem(device: torch.device) -> str | None:
    torch.compiler.reset()  # The graphs of a sweep's earlier jobs would count towards the limit on recompiles.
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:  # Each part of the toolchain has error types of its own.
        return first_line(error)
    return None
