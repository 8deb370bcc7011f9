"""DeepSpeed's config for a run. Nothing here imports DeepSpeed."""

import json
from importlib import metadata
from typing import Any

import torch

from llmtrain.config.families.base import ModelConfig
from llmtrain.config.schema import Config
from llmtrain.config.validation import flatten
from llmtrain.data.batches import BatchLayout
from llmtrain.errors import InputError, did_you_mean

TESTED_RELEASE = "0.20.3"

# llmtrain controls these DeepSpeed settings. Each is listed with the key that the user should set instead.
_CONTROLLED_BY = {
    "optimizer": "optimizer.*",
    "scheduler": "scheduler.*",
    "train_batch_size": "train.global_batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.micro_batch_size",
    "gradient_clipping": "train.grad_clip",
    "fp16": "train.precision",
    "bf16": "train.precision",
    "bfloat16": "train.precision",
    "amp": "train.precision",
    "torch_autocast": "train.precision",
    "activation_checkpointing": "train.gradient_checkpointing",
    "compile": "train.compile",
    "checkpoint": "checkpoint.*",
    "zero_optimization.stage": "zero=",
    "zero_optimization.cpu_offload": "zero=",
    "zero_optimization.cpu_offload_param": "zero=",
    "zero_optimization.offload_optimizer.device": "zero=",
    "zero_optimization.offload_param.device": "zero=",
    "zero_optimization.compute_grad_norm": "train.grad_clip",
}
# Users may set only these sections. DeepSpeed ignores unknown sections, and the rest alter the training.
_SECTIONS = (
    *("zero_optimization", "data_types", "communication_data_type", "prescale_gradients", "gradient_predivide_factor"),
    *("disable_allgather", "comms_logger", "flops_profiler", "wall_clock_breakdown", "memory_breakdown", "dump_state"),
    *("steps_per_print", "timers"),
)
_REDUCTION, _ACCUMULATION = "communication_data_type", "data_types.grad_accum_dtype"
_TYPES = {
    **dict.fromkeys(("fp32", "float32", "float"), "fp32"),
    **dict.fromkeys(("bf16", "bfloat16", "bfloat"), "bf16"),
    **dict.fromkeys(("fp16", "float16", "half"), "fp16"),
}


def bucket_size(model: ModelConfig) -> int:
    """The bucket size in elements. DeepSpeed's default of 5e8 would allocate gigabytes even for a tiny model."""
    return min(max(4 * model.hidden_size**2, 1 << 16), 200_000_000)


def reduction_type(config: Config) -> str:
    """The dtype of the gradient reduction. In half precision, its error grows with the number of ranks."""
    return _chosen_type(config, _REDUCTION) or "fp32"


def accumulates_in_fp32(config: Config, layout: BatchLayout) -> bool:
    """Whether ZeRO keeps half-precision gradients in an fp32 buffer.

    Without one, it rounds the sums over micro-batches and over ranks to half precision.
    """
    if not config.zero.stage or config.train.precision == "fp32":
        return False
    if chosen := _chosen_type(config, _ACCUMULATION):
        return chosen == "fp32"
    return layout.accumulation_steps > 1 or (layout.data_parallel_size > 1 and reduction_type(config) == "fp32")


def _chosen_type(config: Config, key: str) -> str | None:
    if (value := flatten(config.zero.deepspeed).get(key)) is None:
        return None
    if (name := _TYPES.get(str(value).lower().removeprefix("torch."))) is None:
        raise InputError(f"zero.deepspeed.{key}={json.dumps(value)} is not a type. Use fp32, bf16 or fp16.")
    return name


def deepspeed_settings(config: Config, layout: BatchLayout, device: torch.device) -> dict[str, Any]:
    """Build DeepSpeed's config, with the user's `zero.deepspeed` merged in."""
    zero, on_gpu, bucket = config.zero, device.type == "cuda", bucket_size(config.model)
    # Stage 0 keeps fp32 weights under autocast and clips as `ReplicatedEngine` does.
    precision = config.train.dtype if zero.stage else "fp32"
    required: dict[str, Any] = {
        "train_batch_size": layout.micro_batch_size * layout.accumulation_steps * layout.data_parallel_size,
        "train_micro_batch_size_per_gpu": layout.micro_batch_size,
        "gradient_accumulation_steps": layout.accumulation_steps,
        "managed_gradient_accumulation": True,
        "gradient_clipping": config.train.grad_clip if zero.stage else 0.0,
        "bf16.enabled": precision == "bf16",
        "fp16.enabled": precision == "fp16",
        "fp16.loss_scale": 1.0,  # Static to DeepSpeed; `LossScale` sets it before each step.
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,  # For our Muon. DeepSpeed's clips the update, not the gradient.
        "zero_optimization.stage": zero.stage,
    }
    tunable: dict[str, Any] = {
        "zero_optimization.reduce_bucket_size": bucket,
        "zero_optimization.allgather_bucket_size": bucket,
        "zero_optimization.overlap_comm": on_gpu and layout.data_parallel_size > 1,
    }
    if zero.stage == 3:
        tunable |= {
            "zero_optimization.stage3_prefetch_bucket_size": bucket,
            "zero_optimization.stage3_param_persistence_threshold": 10 * config.model.hidden_size,
            "zero_optimization.stage3_max_live_parameters": 8 * bucket,
            "zero_optimization.stage3_max_reuse_distance": 4 * bucket,
            # The ranks divide each group's matrices for Muon, so a further split would leave most of them idle.
            "zero_optimization.sub_group_size": 1 << 60 if config.optimizer.name == "muon" else 4 * bucket,
        }
    for key, is_on in (("offload_optimizer", zero.offload_optimizer), ("offload_param", zero.offload_parameters)):
        if is_on:
            required[f"zero_optimization.{key}.device"] = "cpu"
            tunable[f"zero_optimization.{key}.pin_memory"] = on_gpu

    from_user = flatten(zero.deepspeed)
    for key, value in from_user.items():
        _refuse_contradiction(key, value, required)
    types = {
        _REDUCTION: reduction_type(config),
        _ACCUMULATION: "fp32" if accumulates_in_fp32(config, layout) else _chosen_type(config, _ACCUMULATION),
    }
    return _nested(tunable | from_user | types | required)


def _refuse_contradiction(key: str, value: Any, required: dict[str, Any]) -> None:
    if key in required and value == required[key]:
        return
    owner = next((ours for name, ours in _CONTROLLED_BY.items() if key == name or key.startswith(f"{name}.")), None)
    if key.startswith(("zero_optimization.offload_optimizer.", "zero_optimization.offload_param.")):
        owner = owner if f"{key.rpartition('.')[0]}.device" in required else "zero="
    if owner or any(ours == key or ours.startswith(f"{key}.") for ours in required):
        ours = f", which is {json.dumps(required[key])}" if key in required else ""
        raise InputError(
            f"zero.deepspeed.{key}={json.dumps(value)} contradicts llmtrain's own setting{ours}. "
            f"Remove it{f', and use {owner}' if owner else ''}."
        )
    if (section := key.partition(".")[0]) not in _SECTIONS:
        raise InputError(
            f"zero.deepspeed.{key} is not supported.{did_you_mean(section, _SECTIONS)} "
            f"The supported sections are {', '.join(_SECTIONS)}."
        )


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, leaf = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = value
    return tree


def check_settings(config: Config, layout: BatchLayout, device: torch.device) -> None:
    if config.zero.stage is None:
        return
    try:
        installed = metadata.version("deepspeed").partition("+")[0]
    except metadata.PackageNotFoundError:
        installed = "none"
    if installed != TESTED_RELEASE:
        raise InputError(
            f"llmtrain reads ZeRO's state through names that are private to DeepSpeed {TESTED_RELEASE}, and the "
            f"installed release is {installed}. Run `pip install deepspeed=={TESTED_RELEASE}`, or use zero=none."
        )
    deepspeed_settings(config, layout, device)
