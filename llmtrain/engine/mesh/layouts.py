"""Which `parallel.*` sizes suit a model and a number of devices."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from llmtrain.config.families.base import divisors
from llmtrain.config.schema import ParallelConfig
from llmtrain.errors import InputError
from llmtrain.models.base import LanguageModel

_DEVICES_IN_A_NODE = 8


def problem_with(parallel: ParallelConfig, model: LanguageModel) -> str | None:
    """Why the model cannot be split in this way, if it cannot."""
    config, sizes = model.config, parallel.sizes
    for axis, size in sizes.items():
        if size > 1 and axis not in model.PARALLEL_AXES:
            supported = " and ".join(f"parallel.{axis}" for axis in model.PARALLEL_AXES)
            return f"model.family={config.family} does not support parallel.{axis}, only {supported}"
    if parallel.tensor > 1:
        if config.num_heads % parallel.tensor or config.num_kv_heads % parallel.tensor:
            heads = f"model.num_heads={config.num_heads} and model.num_kv_heads={config.num_kv_heads}"
            return f"parallel.tensor={parallel.tensor} must divide {heads}"
        if parallel.tensor > min(config.vocab_size, config.intermediate_size):
            return f"parallel.tensor={parallel.tensor} is larger than model.vocab_size or model.intermediate_size"
    if parallel.context > 1 and config.num_heads % (parallel.tensor * parallel.context):
        both = f"parallel.context={parallel.context} times parallel.tensor={parallel.tensor}"
        return f"{both} must divide model.num_heads={config.num_heads}"
    experts = getattr(config, "num_experts", 0)
    if parallel.expert > 1 and not experts:
        return "parallel.expert needs a mixture of experts on llmtrain's own decoder, with model.num_experts"
    if experts % (parallel.expert * parallel.tensor):
        both = f"parallel.expert={parallel.expert} times parallel.tensor={parallel.tensor}"
        return f"{both} must divide model.num_experts={experts}"
    if (stages := parallel.pipeline * parallel.virtual_stages) > config.num_layers:
        both = f"parallel.pipeline={parallel.pipeline} times parallel.virtual_stages={parallel.virtual_stages}"
        return f"{both} gives {stages} stages, but model.num_layers={config.num_layers}"
    return None


def valid_layouts(model: LanguageModel, devices: int, virtual_stages: int = 1) -> Iterator[ParallelConfig]:
    """Every layout that works, including the one with replicas only."""
    for tensor, context, pipeline in product(divisors(devices), repeat=3):
        if devices % (tensor * context * pipeline) == 0:
            parallel = ParallelConfig(1, tensor, context, pipeline, virtual_stages if pipeline > 1 else 1)
            if problem_with(parallel, model) is None:
                experts = getattr(model.config, "num_experts", 0) // tensor or 1
                for shard in divisors(devices // parallel.devices):
                    yield from (replace(parallel, shard=shard, expert=n) for n in divisors(math.gcd(shard, experts)))


def check_layout(parallel: ParallelConfig, model: LanguageModel, devices: int) -> None:
    """Raise an `InputError` that suggests the nearest layout that works."""
    if scalars := [name for name, spec in model.specs.items() if not spec.shape]:
        raise InputError(f"parallel.shard cannot shard the scalar parameter {scalars[0]}. Use zero=stage3 instead.")
    problem, other_remedy = problem_with(parallel, model), ""
    if problem is None and devices % parallel.devices:
        problem = f"{' '.join(parallel.overrides())} needs a multiple of {parallel.devices} devices, not {devices}"
        on_one_node = f" (on one node, run.devices={parallel.devices})" * (parallel.devices <= _DEVICES_IN_A_NODE)
        other_remedy = f", or use {parallel.devices} devices{on_one_node}"
    if problem is None:
        return

    def distance(other: ParallelConfig) -> tuple[float, int]:
        ratios = [*(size / parallel.sizes[axis] for axis, size in other.sizes.items()), other.expert / parallel.expert]
        # Keeping the number of ranks that share a model keeps its memory per rank, so that counts double.
        spread = sum(abs(math.log(ratio)) for ratio in (*ratios, (other.devices / parallel.devices) ** 2))
        return round(spread, 6), -other.virtual_stages * other.shard

    layouts = [*valid_layouts(model, devices, parallel.virtual_stages), *valid_layouts(model, devices)]
    raise InputError(f"{problem}. Try {' '.join(min(layouts, key=distance).overrides(parallel))}{other_remedy}.")
