"""`llmtrain plan`: a run's size, length and memory, on real or hypothetical devices. Nothing is allocated."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from llmtrain.config.compose import Job
from llmtrain.config.schema import Config
from llmtrain.data.batches import BatchLayout
from llmtrain.data.corpus import CorpusFiles
from llmtrain.engine import Alternative, alternatives
from llmtrain.engine.base import Backend
from llmtrain.errors import InputError
from llmtrain.inference.locating import base_of_adapter
from llmtrain.models.base import LanguageModel
from llmtrain.models.weights.base_files import CONFIG
from llmtrain.models.weights.merging import ADAPTER_CONFIG
from llmtrain.models.weights.published import published_architecture
from llmtrain.sizing import memory
from llmtrain.sizing.advice import Advisor
from llmtrain.sizing.disk import CheckpointSize
from llmtrain.sizing.memory import Cluster
from llmtrain.sizing.ranking import Candidate
from llmtrain.sizing.speed import CostModel
from llmtrain.storage import hub
from llmtrain.system.console import logger
from llmtrain.tokenizers import HUB_FILES, load_folder_tokenizer, load_tokenizer
from llmtrain.training.ramp import first_order
from llmtrain.training.resolve import auto
from llmtrain.training.resolve.model import ModelResolver
from llmtrain.training.timeline import Timeline


def plan(job: Job, cluster: Cluster, *, simulate: bool = False) -> dict[str, Any]:
    """Return the figures that `plan --json` prints."""
    config, model, timeline = _resolve_without_data(job, cluster.device)
    Advisor(model, config, cluster, job.overridden_keys).refuse_unsuitable_layout()
    layout = auto.batch_layout(model, config, cluster)
    config = auto.with_execution_settings(config, model, layout, cluster, timeline.total_tokens, saved=None)
    backend = cluster.backend(config)
    backend.check_settings(layout)

    specs, flops_per_token = model.specs.values(), model.flops_per_token(config.data.seq_len)
    size, traffic = CheckpointSize.of(model, config), backend.gradient_traffic(model, layout)
    need, libraries = backend.estimate_memory(model, layout), backend.library_bytes()
    snapshot = size.snapshot_bytes(cluster.size, 1) if config.checkpoint.background else 0
    saves_mid_run = 0 < config.checkpoint.every < timeline.steps or config.checkpoint.milestones
    snapshot_on_device = snapshot if cluster.device.type == "cpu" and saves_mid_run else 0
    peak, fits = (
        libraries + need.total_on(cluster.device) + snapshot_on_device,
        memory.fits(model, config, layout, cluster),
    )
    estimate, simulation = {"peak_bytes_per_device": peak, "fits": fits}, None
    if simulate:
        simulation = _simulate(model, config, layout, cluster)
        used = simulation["tensor_bytes"] + need.overhead
        peak, fits = libraries + used + snapshot_on_device, used <= cluster.memory.available

    # Whether the run is compiled depends on its engine, so layouts are compared with the key as it was given.
    undecided = replace(config, train=replace(config.train, compile=job.config.train.compile))
    advisor, costs = Advisor(model, undecided, cluster, job.overridden_keys), CostModel.of(model, config, cluster)
    return {
        "parameters": sum(spec.size for spec in specs),
        "active_parameters": sum(spec.size for spec in specs) - model.idle_parameters(),
        "trainable_parameters": sum(spec.size for spec in specs if spec.trains),
        "steps": timeline.steps,
        "tokens": timeline.total_tokens,
        "flops_per_token": flops_per_token,
        "flops": flops_per_token * timeline.total_tokens,
        "checkpoint_bytes": {
            "model": size.model,
            "optimizer": size.optimizer,
            "most_on_disk": size.peak_on_disk(config, timeline.steps),
        },
        "device": cluster.device.type,
        "devices": cluster.size,
        "precision": config.train.precision,
        "micro_batch_size": layout.micro_batch_size,
        "passes": layout.accumulation_steps,
        "layout": str(layout),
        "batch_stages": [{"batch_size": size, "steps": steps} for size, steps in timeline.stages],
        "description": backend.description,
        "reduction_type": traffic.precision,
        "reduced_bytes_per_step": traffic.bytes,
        "traffic_remark": traffic.remark,
        "bytes_per_device": vars(need) | {"libraries": libraries},
        "background_save_bytes": snapshot,
        "peak_bytes_per_device": peak,
        "available_bytes_per_device": cluster.memory.available + libraries,
        "fits": fits,
        "estimate": estimate,
        "simulation": simulation,
        "stages": [_describe(other, model, cluster, libraries) for other in alternatives(config)],
        "suggestion": advisor.cheapest_overrides,
        "advice": advisor.advice(),
        "speed": _speed(costs, cluster.backend(undecided), layout, timeline),
        "layouts": [_ranked(candidate, advisor, costs, timeline, libraries) for candidate in advisor.ranking()],
        "assumptions": costs.assumptions(),
    }


def _simulate(model: LanguageModel, config: Config, layout: BatchLayout, cluster: Cluster) -> dict[str, Any]:
    from llmtrain.sizing.simulation import simulate

    ranks = simulate(cluster.backend(config), model, layout)
    return {"tensor_bytes": max(rank.tensor_bytes for rank in ranks), "ranks": [asdict(rank) for rank in ranks]}


def _speed(costs: CostModel, backend: Backend, layout: BatchLayout, timeline: Timeline) -> dict[str, Any]:
    """The figures of a step are those of the full batch. The run's time includes its ramp."""
    cost, devices, cluster = costs.of_step(backend, layout), backend.world_size, costs.cluster
    stages = [(costs.of_step(backend, layout.with_batch_size(size)), steps) for size, steps in timeline.stages]
    hours = sum(stage.seconds * steps for stage, steps in stages) / 3600
    working = devices * min(layout.global_batch_size, layout.data_parallel_size) // layout.data_parallel_size
    return {
        "step_seconds": cost.seconds,
        "days": hours / 24,
        "gpu_hours": hours * devices,
        "mfu": cost.mfu,
        "sent_bytes_per_step": sum(cost.sent_bytes.values()),
        "sent_bytes_by_purpose": cost.sent_bytes,
        "pipeline_bubble": cost.bubble,
        "idle_devices": cluster.size - working,
        "padding_sequences": layout.padding,
    }


def _ranked(
    candidate: Candidate, advisor: Advisor, costs: CostModel, timeline: Timeline, libraries: int
) -> dict[str, Any]:
    backend, layout, cluster = candidate.backend, candidate.layout, advisor.cluster
    return {
        "overrides": advisor.overrides_for(candidate),
        "description": backend.description,
        "devices": backend.world_size,
        "micro_batch_size": layout.micro_batch_size,
        "gradient_checkpointing": backend.config.train.gradient_checkpointing,
        "peak_bytes_per_device": libraries + backend.estimate_memory(advisor.model, layout).total_on(cluster.device),
    } | _speed(costs, backend, layout, timeline)


def _describe(other: Alternative, model: LanguageModel, cluster: Cluster, libraries: int) -> dict[str, Any]:
    backend = cluster.backend(other.config)
    smallest = backend.estimate_memory(model, backend.batch_layout(1)).total_on(cluster.device)
    return {
        other.group: other.option,
        "override": f"{other.group}={other.option}",
        "peak_bytes_at_one_row": libraries + smallest,
        "largest_micro_batch_size": memory.largest_micro_batch(model, other.config, cluster),
    }


def _resolve_without_data(job: Job, device: torch.device) -> tuple[Config, LanguageModel, Timeline]:
    """The data is opened only if the vocabulary or the length depends on it, so it need not be on this machine."""
    resolver = _without_downloading(job)
    config = resolver.job.config
    needs_tokenizer = config.train.epochs or not (config.model.vocab_size or config.model.init_from)
    if config.data.tokenizer and resolver.base and Path(config.data.tokenizer).exists():  # It may add tokens.
        needs_tokenizer = True
    try:
        files = CorpusFiles.find(config.data)
    except InputError:
        if config.train.epochs or (needs_tokenizer and not config.data.tokenizer):
            raise
        files = CorpusFiles([], [])
    config, spec, open_corpus = resolver.resolve(files, resolver.tokenizer(files) if needs_tokenizer else None, device)
    shares = tuple(open_corpus().shares) if config.train.epochs else ()
    timeline = Timeline.of(config, first_order(config, shares))
    timeline.check_lengths()
    return config, spec.model, timeline


def _folder_with_config(name: str) -> Path:
    """Find the folder with the model's `config.json`. For an adapter, that is its base's."""
    folder = Path(name) if Path(name).is_dir() else hub.locate(name, [*HUB_FILES, ADAPTER_CONFIG], "model")
    is_adapter = (folder / ADAPTER_CONFIG).is_file() and not (folder / CONFIG).is_file()
    return _folder_with_config(base_of_adapter(folder)) if is_adapter else folder


def _with_added_tokens(config: Config) -> Config:
    """A larger tokenizer grows the base's vocabulary. Like the data, it need not be on this machine."""
    data, lora, old = config.data, config.lora, config.model.vocab_size
    with suppress(InputError):
        if (
            data.tokenizer
            and (new := load_tokenizer(data.tokenizer, data.eod_token, data.split_pattern).vocab_size) > old
        ):
            lora = replace(lora, train_tokens_from=lora.train_tokens_from or old) if lora.rank else lora
            return replace(config, model=config.model.with_vocab_size(new), lora=lora)
    return config


def _without_downloading(job: Job) -> ModelResolver:
    """Fetch only the small files of a model on the hub. If the hub is unreachable, use the recipe's preset."""
    config, name = job.config, job.config.model.init_from
    if not name or not hub.is_name(name) or Path(name).exists():
        return ModelResolver.of_new_run(job)
    try:
        folder = _folder_with_config(name)
    except InputError as error:
        if "model.init_from" in job.overridden_keys or not config.model.vocab_size:
            raise
        logger.warning(f"This plan is for the recipe's preset. {error}")
    else:
        model = published_architecture(folder, config.model.family).with_training_keys(config.model)
        config = _with_added_tokens(replace(config, model=model))
        if config.train.epochs and not config.data.tokenizer and load_folder_tokenizer(folder, config.data.eod_token):
            config = replace(config, data=replace(config.data, tokenizer=str(folder)))
    return ModelResolver(replace(job, config=config), None, None)
