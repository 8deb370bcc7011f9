"""How much memory a run needs on each device, worked out before any of it is allocated."""

from dataclasses import dataclass, replace

import torch

from llmtrain.config.schema import Config, ZeroConfig
from llmtrain.console import format_bytes
from llmtrain.data.batches import BatchLayout
from llmtrain.engine.settings import accumulates_in_fp32, bucket_size
from llmtrain.errors import InputError
from llmtrain.hardware import DTYPES, Memory, gpu_memory, host_memory
from llmtrain.models.base import LanguageModel
from llmtrain.ranks import Ranks


@dataclass(frozen=True)
class Need:
    """Bytes for one rank."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    offloaded: int = 0
    """In host memory, beside the rest on the device."""

    @property
    def on_device(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations

    def on(self, device: torch.device) -> int:
        return self.on_device + (self.offloaded if device.type == "cpu" else 0)


def estimate(model: LanguageModel, config: Config, layout: BatchLayout, device: torch.device) -> Need:
    """`model` is on the meta device. The process's own libraries and the allocator's slack are left out."""
    specs, zero = model.parameter_specs().values(), config.zero
    whole, trained = sum(spec.size for spec in specs), sum(spec.size for spec in specs if spec.trains)
    shard, width = trained // layout.world_size, DTYPES[config.train.precision].itemsize
    activations = _activations(model, config, layout.rows * config.data.seq_len, device)
    if not zero.stage:
        autocast_copy = 2 * trained if width == 2 and not config.train.gradient_checkpointing else 0
        return Need(4 * trained + width * (whole - trained) + autocast_copy, 4 * trained, 8 * trained, activations)

    accumulator = 4 if accumulates_in_fp32(config, layout) else width
    own_weights = width * whole // (layout.world_size if zero.stage == 3 else 1)
    gathered = 2 * width * max(spec.size for spec in specs) if zero.stage == 3 else 0
    in_flight = 2 * width * bucket_size(model.config) + (width * trained if zero.stage == 1 else 0)
    if zero.offload_optimizer:
        moved = own_weights if zero.offload_parameters else 0
        return Need(own_weights + gathered - moved, in_flight, 0, activations, (16 + accumulator) * shard + moved)
    summed = accumulator * shard if zero.stage > 1 else 4 * trained * accumulates_in_fp32(config, layout)
    # Stages 1 and 2 update from an fp32 copy of the rank's part.
    copied = 4 * shard if zero.stage < 3 and not accumulates_in_fp32(config, layout) else 0
    return Need(own_weights + gathered, in_flight + summed + copied, 12 * shard, activations)


def _activations(model: LanguageModel, config: Config, tokens: int, device: torch.device) -> int:
    width, shape = DTYPES[config.train.precision].itemsize, model.config
    # Under autocast the residual stream stays in fp32.
    residual = shape.hidden_size * (width if config.zero.stage else 4)
    block = model.block_activation_bytes(width) + 2 * (residual - shape.hidden_size * width)
    kept = shape.num_layers * (residual if config.train.gradient_checkpointing else block)
    return tokens * (kept + block) + model.logit_bytes(tokens, width, device)


def room(ranks: Ranks) -> Memory:
    """One rank's share of its device's memory."""
    return gpu_memory(ranks.device) if ranks.device.type == "cuda" else _host_share(ranks)


def _host_share(ranks: Ranks) -> Memory:
    host, neighbours = host_memory(), ranks.place.local_size
    return Memory(host.total // neighbours, host.available // neighbours)


def refuse_if_too_large(model: LanguageModel, config: Config, layout: BatchLayout, ranks: Ranks) -> None:
    need, device = estimate(model, config, layout, ranks.device), ranks.device
    parts = ", ".join(f"{part} {format_bytes(size)}" for part, size in vars(need).items() if size)
    for needed, available, where in (
        (need.on(device), room(ranks).available, "GPU memory" if device.type == "cuda" else "memory"),
        (need.offloaded, _host_share(ranks).available, "host memory"),
    ):
        if needed > available:
            parameters = sum(spec.size for spec in model.parameter_specs().values())
            each = f" on each of {ranks.world_size} ranks" if ranks.world_size > 1 else ""
            raise InputError(
                f"{parameters:,} parameters need about {format_bytes(needed)} of {where}{each} "
                f"({parts}), and {format_bytes(available)} is available.\n"
                f"{advice(model, config, layout, ranks)}\n"
                "To try the recipe here, add +debug=tiny. To start regardless, set train.memory_check=false."
            )


def advice(model: LanguageModel, config: Config, layout: BatchLayout, ranks: Ranks) -> str:
    """The cheapest changes that make the run fit on these devices, or else how many it takes."""
    available, on_host = room(ranks).available, _host_share(ranks).available

    def fits(config: Config, layout: BatchLayout) -> bool:
        need = estimate(model, config, layout, ranks.device)
        return need.on(ranks.device) <= available and need.offloaded <= on_host

    one_row = BatchLayout.of(layout.global_size, layout.world_size, 1)
    frugal = replace(config, train=replace(config.train, gradient_checkpointing=True))
    smaller = ["train.micro_batch_size=1"] * (layout.rows > 1)
    recompute = smaller + ["train.gradient_checkpointing=true"] * (not config.train.gradient_checkpointing)
    options = [(smaller, config), (recompute, frugal)]
    for name, zero in {
        "stage2": ZeroConfig(2),
        "stage3": ZeroConfig(3),
        "stage2_offload": ZeroConfig(2, offload_optimizer=True),
        "stage3_offload": ZeroConfig(3, offload_optimizer=True, offload_parameters=True),
    }.items():
        options.append(([*recompute, f"zero={name}"] if zero != config.zero else [], replace(frugal, zero=zero)))
    for overrides, candidate in options:
        if overrides and fits(candidate, one_row):
            return f"It should fit with: {' '.join(overrides)}"

    sharded = replace(frugal, zero=ZeroConfig(3))
    counts = (layout.world_size << doublings for doublings in range(1, 12))
    count = next((n for n in counts if fits(sharded, BatchLayout.of(layout.global_size, n, 1))), None)
    more = f"{count} devices with this much memory each, with zero=stage3 {' '.join(recompute)}".strip()
    return f"Use a smaller model or data.seq_len, or {more if count else 'larger devices'}."
