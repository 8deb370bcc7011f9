"""`llmtrain plan`: a run's size, length and memory, on these devices or described ones. Nothing is allocated."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from llmtrain.config.compose import Job
from llmtrain.data.batches import BatchLayout
from llmtrain.data.corpus import CorpusFiles
from llmtrain.data.order import Order, Phase
from llmtrain.engine.deepspeed.settings import check_settings, reduction_type
from llmtrain.errors import InputError
from llmtrain.inference.locating import base_of_adapter
from llmtrain.models.weights.base_files import CONFIG
from llmtrain.models.weights.merging import ADAPTER_CONFIG
from llmtrain.models.weights.published import published_architecture
from llmtrain.sizing import memory
from llmtrain.sizing.disk import CheckpointSize
from llmtrain.sizing.memory import Cluster
from llmtrain.storage import hub
from llmtrain.system.log import logger
from llmtrain.tokenizers import HUB_FILES, tokenizer_in
from llmtrain.training.resolve import auto
from llmtrain.training.resolve.model import ModelResolver
from llmtrain.training.timeline import Timeline


def plan(job: Job, devices: Cluster) -> dict[str, Any]:
    """The data is opened only where the vocabulary or the length depends on it, so it need not be on this machine."""
    blueprint = _without_downloading(job)
    config = blueprint.job.config
    try:
        files = CorpusFiles.find(config.data)
    except InputError:
        if config.train.epochs or not (config.model.vocab_size or config.model.init_from or config.data.tokenizer):
            raise
        files = CorpusFiles([], [])
    is_needed = config.train.epochs or not (config.model.vocab_size or config.model.init_from)
    tokenizer = blueprint.tokenizer(files) if is_needed else None
    config, model, _, corpus = blueprint.draft(files, tokenizer, devices.kind)

    shares = tuple(corpus().shares) if config.train.epochs else ()
    timeline = Timeline.of(config, Order(config.run.seed, [Phase(1, config.train.global_batch_size, shares)]))
    timeline.check_warmup()
    tokens, flops_per_token = timeline.tokens_through(timeline.steps), model.flops_per_token(config.data.seq_len)
    layout = auto.batch_layout(model, config, devices)
    compiles = auto.wants_compiling(config, None, flops_per_token * tokens / devices.count, devices.kind)
    config = replace(config, train=replace(config.train, compile=compiles))
    check_settings(config, layout, devices.kind)
    specs, size = model.specs.values(), CheckpointSize.of(model, config)
    need = memory.estimate(model, config, layout, devices.kind)
    saves_on_the_way = 0 < config.checkpoint.every < timeline.steps or config.checkpoint.milestones
    copy = memory.snapshot_bytes(size, devices.count, 1) if memory.may_save_in_background(config, devices.kind) else 0
    has_room_for_copy = need.on(devices.kind) + 2 * copy <= devices.memory.available
    copy_on_device = copy if devices.kind.type == "cpu" and saves_on_the_way and has_room_for_copy else 0
    libraries = memory.library_bytes(config, devices.kind)

    def stage(name: str) -> dict[str, Any]:
        staged = memory.with_stage(config, memory.STAGES[name])
        rows = memory.largest_micro_batch(model, staged, devices)
        one_row = BatchLayout.of(layout.global_batch_size, devices.count, 1)
        least = libraries + memory.estimate(model, staged, one_row, devices.kind).on(devices.kind)
        return {"zero": name, "peak_bytes_at_one_row": least, "largest_micro_batch_size": rows}

    return {
        "parameters": sum(spec.size for spec in specs),
        "trainable_parameters": sum(spec.size for spec in specs if spec.trains),
        "steps": timeline.steps,
        "tokens": tokens,
        "flops_per_token": flops_per_token,
        "flops": flops_per_token * tokens,
        "checkpoint_bytes": vars(size) | {"most_on_disk": size.most_on_disk(config, timeline.steps)},
        "device": devices.kind.type,
        "devices": devices.count,
        "precision": config.train.precision,
        "micro_batch_size": layout.micro_batch_size,
        "passes": layout.accumulation_steps,
        "reduction_type": reduction_type(config),
        "reduced_bytes_per_step": memory.reduced_bytes(model, config, layout),
        "bytes_per_device": vars(need) | {"libraries": libraries},
        "background_save_bytes": copy,
        "peak_bytes_per_device": libraries + need.on(devices.kind) + copy_on_device,
        "available_bytes_per_device": devices.memory.available + libraries,
        "fits": memory.fits(model, config, layout, devices),
        "stages": list(map(stage, memory.STAGES)),
        "suggestion": memory.cheapest_overrides(model, config, devices),
        "advice": memory.advice(model, config, devices),
    }


def _folder_with_config(name: str) -> Path:
    """An adapter has the architecture of its base."""
    folder = Path(name) if Path(name).is_dir() else hub.locate(name, [*HUB_FILES, ADAPTER_CONFIG], "model")
    is_adapter = (folder / ADAPTER_CONFIG).is_file() and not (folder / CONFIG).is_file()
    return _folder_with_config(base_of_adapter(folder)) if is_adapter else folder


def _without_downloading(job: Job) -> ModelResolver:
    """Of a model on the hub, only the small files are fetched. Without the hub, a recipe's preset stands in for it."""
    config, name = job.config, job.config.model.init_from
    if not name or not hub.is_name(name) or Path(name).exists():
        return ModelResolver.of_new_run(job)
    try:
        folder = _folder_with_config(name)
    except InputError as error:
        if "model.init_from" in job.typed_keys or not config.model.vocab_size:
            raise
        logger.warning(f"This plan is for the recipe's preset. {error}")
    else:
        model = published_architecture(folder, config.model.family).trained_as(config.model)
        config = replace(config, model=model)
        if config.train.epochs and not config.data.tokenizer and tokenizer_in(folder, config.data.eod_token):
            config = replace(config, data=replace(config.data, tokenizer=str(folder)))
    return ModelResolver(replace(job, config=config), None, None)
