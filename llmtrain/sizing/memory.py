"""How much memory a run needs on each device, worked out before any of it is allocated."""

from bisect import bisect_left
from dataclasses import dataclass, replace

import torch

from llmtrain.config.schema import Config, ZeroConfig
from llmtrain.data.batches import BatchLayout
from llmtrain.distributed.world import World
from llmtrain.engine.deepspeed.settings import accumulates_in_fp32, bucket_size, reduction_type
from llmtrain.errors import InputError
from llmtrain.models.base import LanguageModel
from llmtrain.models.options import RunOptions
from llmtrain.optim.optimizer import state_slots
from llmtrain.sizing.disk import CheckpointSize
from llmtrain.system.formatting import format_bytes
from llmtrain.system.hardware import DTYPES, Memory, gpu_memory, host_memory

# From the cheapest. Stage 0 saves nothing over plain PyTorch.
STAGES = {
    "none": ZeroConfig(),
    "stage1": ZeroConfig(1),
    "stage2": ZeroConfig(2),
    "stage3": ZeroConfig(3),
    "stage2_offload": ZeroConfig(2, offload_optimizer=True),
    "stage3_offload": ZeroConfig(3, offload_optimizer=True, offload_parameters=True),
}
_MIB = 1 << 20


@dataclass(frozen=True)
class Cluster:
    kind: torch.device
    count: int
    memory: Memory
    """For one rank's model. On a CPU it is the same as `host`."""
    host: Memory
    """One rank's share."""

    @staticmethod
    def here(kind: torch.device, count: int, on_this_node: int) -> "Cluster":
        whole = host_memory()
        host = Memory(whole.total // on_this_node, whole.available // on_this_node)
        return Cluster(kind, count, gpu_memory(kind) if kind.type == "cuda" else host, host)

    @staticmethod
    def of(world: World) -> "Cluster":
        """Collective. The smallest rank's memory counts for all."""
        mine = Cluster.here(world.device, world.size, world.info.local_size)
        memories, hosts = zip(*world.all_gather((mine.memory, mine.host)), strict=True)
        memory, host = (Memory(min(m.total for m in ms), min(m.available for m in ms)) for ms in (memories, hosts))
        return replace(mine, memory=memory, host=host)


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes for one rank."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    offloaded: int = 0
    """In host memory, beside the rest on the device."""
    passing: int = 0
    """What the start needs for a moment beyond the rest, and the gaps that the allocator leaves."""

    @property
    def on_device(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.passing

    def on(self, device: torch.device) -> int:
        return self.on_device + (self.offloaded if device.type == "cpu" else 0)


def estimate(model: LanguageModel, config: Config, layout: BatchLayout, device: torch.device) -> MemoryEstimate:
    """`model` is on the meta device. The process's libraries are left out."""
    need, zero = _in_a_step(model, config, layout, device), config.zero
    # DistributedDataParallel regroups its buckets once, and then has them twice.
    at_the_start = 2 * need.gradients if zero.stage is None and layout.data_parallel_size > 1 else 0
    gaps = 0
    if device.type == "cpu":
        largest = 4 * max(spec.size for spec in model.specs.values())
        at_the_start = max(at_the_start, 0 if config.model.init_from else model.INIT_MEMORY_FACTOR * largest)
        # ZeRO frees and allocates much of its state at every step.
        gaps = int(model.heap_gaps * need.activations) + (need.on(device) // 16 if zero.stage else 0)
    return replace(need, passing=max(at_the_start - need.gradients - need.activations, gaps))


def _in_a_step(model: LanguageModel, config: Config, layout: BatchLayout, device: torch.device) -> MemoryEstimate:
    specs, zero = model.specs.values(), config.zero
    whole, trained = sum(spec.size for spec in specs), sum(spec.size for spec in specs if spec.trains)
    state = sum(4 * spec.size * len(state_slots(spec, config.optimizer)) for spec in specs if spec.trains)
    shard, width = trained // layout.data_parallel_size, DTYPES[config.train.precision].itemsize
    activations = _activations(model, config, layout.micro_batch_size * config.data.seq_len, device)
    if not zero.stage:
        autocast_copy = 2 * trained if width == 2 and config.train.gradient_checkpointing != 1 else 0
        return MemoryEstimate(4 * trained + width * (whole - trained) + autocast_copy, 4 * trained, state, activations)

    masters_and_state = 4 * shard + state // layout.data_parallel_size
    in_fp32 = accumulates_in_fp32(config, layout)
    accumulator = 4 if in_fp32 else width
    own_weights = width * whole // (layout.data_parallel_size if zero.stage == 3 else 1)
    gathered = 2 * width * max(spec.size for spec in specs) if zero.stage == 3 else 0
    unreduced = trained if zero.stage == 1 else 2 * max(spec.size for spec in specs if spec.trains)
    in_flight = width * unreduced + _reduction_buffers(model, config)
    summed = accumulator * shard if zero.stage > 1 else 4 * trained * in_fp32
    if zero.offload_optimizer:
        moved = own_weights if zero.offload_parameters else 0
        stays = in_fp32 and zero.stage < 3  # These stages keep their fp32 sum on the device, even when they offload.
        offloaded = masters_and_state + (4 if stays else 4 + accumulator) * shard + moved
        return MemoryEstimate(own_weights + gathered - moved, in_flight + summed * stays, 0, activations, offloaded)
    # Stages 1 and 2 update from an fp32 copy of the rank's part.
    copied = 4 * shard if zero.stage < 3 and not in_fp32 else 0
    return MemoryEstimate(own_weights + gathered, in_flight + summed + copied, masters_and_state, activations)


def _reduction_buffers(model: LanguageModel, config: Config) -> int:
    """Two buckets, and a message's copy in the type of the reduction. A tensor larger than a bucket is sent whole."""
    width, sent = DTYPES[config.train.precision].itemsize, DTYPES[reduction_type(config)].itemsize
    bucket = bucket_size(model.config)
    message = max(bucket, *(spec.size for spec in model.specs.values() if spec.trains))
    # Stage 3 keeps its buckets in the type of the reduction.
    return 2 * bucket * (sent if config.zero.stage == 3 else width) + (sent * message if sent != width else 0)


def reduced_bytes(model: LanguageModel, config: Config, layout: BatchLayout) -> int:
    """The gradients that a rank hands to reductions in a step. Stages 2 and 3 reduce after every micro-batch."""
    if layout.data_parallel_size == 1:
        return 0
    trained = sum(spec.size for spec in model.specs.values() if spec.trains)
    return (
        DTYPES[reduction_type(config)].itemsize
        * trained
        * (layout.accumulation_steps if config.zero.stage in (2, 3) else 1)
    )


def _activations(model: LanguageModel, config: Config, tokens: int, device: torch.device) -> int:
    width, shape = DTYPES[config.train.precision].itemsize, model.config
    # Under autocast the residual stream stays in fp32.
    residual = shape.hidden_size * (width if config.zero.stage else 4)
    block = model.block_activation_bytes(width) + 2 * (residual - shape.hidden_size * width)
    block += model.attention_bytes(RunOptions.of(config, device))
    again = RunOptions.of(config, device).checkpointed_blocks(shape.num_layers)
    kept = len(again) * residual + (shape.num_layers - len(again)) * block
    # The last block's gradients, and what is recomputed for them. Earlier blocks use the room that later ones free.
    at_work = block * (2 if shape.num_layers - 1 in again else 1)
    return tokens * (kept + at_work) + model.logit_bytes(tokens, width, device)


def library_bytes(config: Config, device: torch.device) -> int:
    """What the process takes before it has a model: on a GPU CUDA's context, on a CPU the imports."""
    if device.type == "cuda":
        return 1024 * _MIB
    uses_transformers = bool(config.lora.rank) or config.model.family == "hf"
    more = 100 * (config.zero.stage is not None) + 60 * uses_transformers + 120 * (config.train.compile is True)
    return _MIB * (430 + more)


def may_save_in_background(config: Config, device: torch.device) -> bool:
    """Left open, not where the copy would undo ZeRO-3's point: that no device holds the whole model."""
    wanted = config.checkpoint.background
    return not (device.type == "cpu" and config.zero.stage == 3) if wanted == "auto" else bool(wanted)


def snapshot_bytes(size: CheckpointSize, world_size: int, world: int) -> int:
    """Host memory for a save in the background, on the first `ranks` ranks together."""
    return size.model + size.optimizer * world // world_size


def fits(model: LanguageModel, config: Config, layout: BatchLayout, devices: Cluster) -> bool:
    need = estimate(model, config, layout, devices.kind)
    return need.on(devices.kind) <= devices.memory.available and need.offloaded <= devices.host.available


def largest_micro_batch(model: LanguageModel, config: Config, devices: Cluster) -> int:
    """0 where not one sequence fits."""
    size = config.train.global_batch_size

    def layout(rows: int) -> BatchLayout:
        return BatchLayout.of(size, devices.count, rows)

    choices = range(1, layout(size).micro_batch_size + 1)
    most = bisect_left(choices, True, key=lambda rows: not fits(model, config, layout(rows), devices))
    return most and layout(most).micro_batch_size


def with_stage(config: Config, zero: ZeroConfig) -> Config:
    """As after `zero=`: the user's own DeepSpeed settings stay, since they change what a stage needs."""
    return replace(config, zero=replace(zero, deepspeed=config.zero.deepspeed if zero.stage else {}))


def cheapest_overrides(model: LanguageModel, config: Config, devices: Cluster) -> list[str] | None:
    """The cheapest stage that fits, with its largest micro-batch. Sharding is tried first, offloading last."""
    frugal = replace(config, train=replace(config.train, gradient_checkpointing=True))
    for offloads in (False, True):
        for candidate, recomputes in ((config, []), (frugal, ["train.gradient_checkpointing=true"])):
            for name, zero in STAGES.items():
                if zero.offload_optimizer != offloads:
                    continue
                if rows := largest_micro_batch(model, with_stage(candidate, zero), devices):
                    return [f"zero={name}", f"train.micro_batch_size={rows}", *recomputes]
    return None


def advice(model: LanguageModel, config: Config, devices: Cluster) -> str:
    """What makes the run fit on these devices, or else how many it takes."""
    if overrides := cheapest_overrides(model, config, devices):
        return f"It should fit with: {' '.join(overrides)}"
    sharded = with_stage(replace(config, train=replace(config.train, gradient_checkpointing=True)), STAGES["stage3"])
    counts = (devices.count << doublings for doublings in range(1, 12))
    count = next((n for n in counts if largest_micro_batch(model, sharded, replace(devices, count=n))), None)
    more = f"{count} devices with this much memory each, with zero=stage3 train.gradient_checkpointing=true"
    return f"Use a smaller model or data.seq_len, or {more if count else 'larger devices'}."


def advice_after_running_out(model: LanguageModel, config: Config, layout: BatchLayout, devices: Cluster) -> str:
    """Whatever the estimate said, there is less room than this layout needs."""
    less = min(devices.memory.available, int(0.85 * estimate(model, config, layout, devices.kind).on(devices.kind)))
    return advice(model, config, replace(devices, memory=replace(devices.memory, available=less)))


def refuse_if_too_large(model: LanguageModel, config: Config, layout: BatchLayout, devices: Cluster) -> None:
    need = estimate(model, config, layout, devices.kind)
    parts = ", ".join(f"{part} {format_bytes(size)}" for part, size in vars(need).items() if size)
    for needed, available, where in (
        (need.on(devices.kind), devices.memory.available, "GPU memory" if devices.kind.type == "cuda" else "memory"),
        (need.offloaded, devices.host.available, "host memory"),
    ):
        if needed > available:
            parameters = sum(spec.size for spec in model.specs.values())
            each = f" on each of {devices.count} ranks" if devices.count > 1 else ""
            raise InputError(
                f"{parameters:,} parameters need about {format_bytes(needed)} of {where}{each} "
                f"({parts}), and {format_bytes(available)} is available.\n"
                f"{advice(model, config, devices)}\n"
                "To try the recipe here, add +debug=tiny. To start regardless, set train.memory_check=false."
            )
