"""What the user is told before the first step, and after the last."""

import torch

from llmtrain.config.compose import Job
from llmtrain.config.schema import Config
from llmtrain.data.batches import BatchLayout
from llmtrain.data.binidx.sidecar import format_field_names
from llmtrain.data.corpus import Corpus
from llmtrain.data.order import Phase
from llmtrain.distributed.world import World
from llmtrain.result import TrainResult
from llmtrain.system.console import format_bytes, format_count, format_stages, logger
from llmtrain.system.hardware import device_name
from llmtrain.system.process import shared_memory_bytes
from llmtrain.training.resolve.model import ModelSpec
from llmtrain.training.resolve.run import NothingToDo, ResolvedRun
from llmtrain.training.resume import changes
from llmtrain.training.resume.history import Start
from llmtrain.training.timeline import Timeline, has_decayed_too_early

Rows = list[tuple[str, str]]
_MANY_EPOCHS = 4
_SHARED_MEMORY_PER_RANK = 1 << 27


def announce(job: Job, run: ResolvedRun, world: World) -> None:
    config, scheduler = run.config, run.config.scheduler
    if job.is_trial and config.data.path is None:
        logger.info("This is a trial on the embedded corpus. For the real run, give data.path and no +debug.")
    rows = [("Run", f"{config.run.name}, in {config.run.dir}"), *_model_rows(run.spec, config)]
    rows += [*_data_rows(run.corpus, run.timeline, config), *_training_rows(run)]
    logger.info("\n".join(f"{title:<10} {text}" for title, text in rows))
    _announce_resume(run.start, config)
    _announce_order(run.start, run.timeline, config)
    if config.checkpoint.resume == "never" and not job.is_check:
        logger.info("checkpoint.resume=never starts afresh every time. Leave it out to resume after an interruption.")
    if scheduler.name == "constant" and any(scheduler.warmup_lengths.values()):
        logger.warning("scheduler=constant ignores the warm-up settings. Use scheduler=constant_with_warmup.")
    _warn_of_waste(run.layout, world)


def _model_rows(spec: ModelSpec, config: Config) -> Rows:
    model, parameters = config.model, spec.model.specs.values()
    total, trainable = sum(one.size for one in parameters), sum(one.size for one in parameters if one.trains)
    shape = f"{model.num_layers} layers of width {model.hidden_size}, vocabulary {model.vocab_size:,}"
    base = f", from {model.init_from}" if model.init_from else ""
    active = f", {total - idle:,} active" if (idle := spec.model.idle_parameters()) else ""
    rows = [("Model", f"{model.family}, {total:,} parameters{active}: {shape}{base}")]
    if lora := spec.adapters:
        rows.append(
            ("LoRA", f"rank {lora.rank}, alpha {lora.alpha:g}: {trainable:,} trainable parameters of {total:,}")
        )
        if not model.init_from:
            logger.warning("LoRA without model.init_from adapts random weights, and each checkpoint holds them all.")
    tokenizer = f"{spec.tokenizer.kind}, {spec.tokenizer.vocab_size:,} tokens" if spec.tokenizer else "none"
    template = f", chat template {config.data.template}" if config.data.format == "sft" else ""
    return [*rows, ("Tokenizer", f"{config.data.tokenizer or tokenizer}{template}")]


def _data_rows(corpus: Corpus, timeline: Timeline, config: Config) -> Rows:
    rows, seq_len, consumed = [], config.data.seq_len, timeline.order.consumed_through(timeline.steps)
    for share in corpus.shares:
        epochs = consumed[share.identity] / share.samples
        weight = f", {share.weight:.1%} of the batches" if len(corpus.shares) > 1 else ""
        if epochs > _MANY_EPOCHS:
            logger.warning(f"{share.name} is repeated {epochs:.3g} times. Expect overfitting: add data, or train less.")
        rows.append(("Data", f"{share.name}: {share.samples * seq_len:,} tokens{weight}, {epochs:.3g} epochs"))
    rows += [("Revision", f"{name} at {commit}") for name, commit in config.data.revisions.items()]
    if corpus.ignored_fields:
        rows.append(("Ignored", format_field_names(corpus.ignored_fields)))
    held_out, every = sum(map(len, corpus.validation)) * seq_len, config.eval.every
    validation = f"{held_out:,} tokens, every {format_count(every, 'step')}" if held_out and every else "none"
    return [*rows, ("Validation", validation)]


def _training_rows(run: ResolvedRun) -> Rows:
    config, timeline, device, backend = run.config, run.timeline, run.cluster.device, run.cluster.backend(run.config)
    warmup, stages = format_count(round(timeline.schedule.warmup), "warm-up step"), timeline.stages
    if config.scheduler.warmup_tokens or config.train.batch_ramp:
        warmup = format_count(round(timeline.schedule.warmup * timeline.step_tokens), "warm-up token")
    mode = f"{config.train.precision}, {'compiled' if config.train.compile else 'not compiled'}, {backend.description}"
    ranks = format_count(backend.world_size, "rank")
    memory = format_bytes(backend.estimate_memory(run.spec.model, run.layout).total_on(device))
    return [
        (
            "Length",
            f"{format_count(timeline.steps, 'step')}, {timeline.total_tokens:,} tokens, set by {timeline.limit}",
        ),
        ("Batch", f"{config.train.global_batch_size} sequences of {config.data.seq_len} tokens: {run.layout}"),
        *([("Ramp", format_stages(stages))] if len(stages) > 1 else []),
        ("Optimizer", f"{config.optimizer.name}, peak lr {config.optimizer.lr:g}, {config.scheduler.name}, {warmup}"),
        ("Device", f"{ranks} on {device_name(device)}, {mode}, about {memory} per rank"),
        ("Saves", "in the background" if config.checkpoint.background else "while training waits"),
    ]


def _announce_resume(start: Start, config: Config) -> None:
    if start.resumed:
        logger.info(f"Resuming from step {start.step}: {start.resumed.checkpoint.folder}")
    if not (newest := start.history.newest_state):
        return
    if newest.step > start.step and has_decayed_too_early(newest, config):
        logger.info(f"The run is now longer, so it resumes from step {start.step}, before its learning rate decayed.")
    elif newest.step > start.step:
        logger.info(
            f"Step {newest.step} has no usable optimizer state, so the run resumes from step {start.step} and redoes "
            f"{format_count(newest.step - start.step, 'step')}. checkpoint.final_optimizer=true would keep it."
        )
    if changed := changes.announcements(start.state or newest, config):
        logger.info(f"Changed since the checkpoint, and applied: {'; '.join(changed)}")
        if config.checkpoint.resume != "auto" and start.origin and not start.history.origin:
            logger.warning(
                f"The run has already started from checkpoint.resume={config.checkpoint.resume}, so the change "
                f"applies from step {start.step + 1}. To apply it from that checkpoint, fork it into a new run.dir."
            )
    if (stop_at := config.train.stop_at) and stop_at <= start.step:
        logger.warning(f"The run is already past train.stop_at={stop_at}, so that has no effect.")


def _announce_order(start: Start, timeline: Timeline, config: Config) -> None:
    phases, skipped = timeline.order.phases, timeline.order.skipped
    if saved := start.state:
        if reason := changes.explain_changed_tokens(saved, config, list(phases[-1].shares)):
            logger.warning(f"{reason} With checkpoint.new_data=true, the run continues on the corrected tokens.")
        if saved.format_version == 1 and timeline.scheduler_steps_through(saved.step) != saved.step:
            logger.warning("This run has changed its batch size. Its learning rate now follows tokens, not steps.")
        if len(phases) > len(saved.phases):
            is_recut = phases[-1].seq_len != saved.phases[-1].seq_len
            position = (
                "is cut and shuffled anew, and keeps its count of epochs" if is_recut else "continues where it was"
            )
            logger.info(f"A new phase starts at step {saved.step + 1}; each source {position}.")
            _warn_of_new_splits(saved.phases, phases[-1])
    if skipped:
        logger.info(f"Batches that are skipped: {', '.join(f'{first} to {last}' for first, last in skipped)}.")


def _warn_of_new_splits(earlier_phases: list[Phase], new_phase: Phase) -> None:
    earlier = [share for phase in earlier_phases for share in phase.shares]
    for share in new_phase.shares:
        has_same_tokens = any(share.source[0] == one.source[0] for one in earlier)
        if has_same_tokens and all(share.source != one.source for one in earlier):
            logger.warning(f"{share.name} starts a new epoch: its held-out part has changed, and may have been seen.")


def _warn_of_waste(layout: BatchLayout, world: World) -> None:
    if layout.padding:
        padded = layout.global_batch_size + layout.padding
        logger.warning(
            f"train.global_batch_size={layout.global_batch_size} splits unevenly, so {layout.padding} of {padded} "
            f"sequences per step are padding. The result is the same, but a batch of {padded} would cost no more."
        )
    local_ranks = world.info.local_size
    if local_ranks > 1 and (shared := shared_memory_bytes()) < _SHARED_MEMORY_PER_RANK * local_ranks:
        logger.warning(
            f"/dev/shm has only {format_bytes(shared)}, and NCCL fails with a bus error when that runs out. "
            "In Docker, add --shm-size=8g."
        )
    if world.device.type == "cuda" and (idle := torch.cuda.device_count() - local_ranks) > 0:
        logger.warning(f"This node has {format_count(idle, 'idle GPU')}. Start one rank per GPU (run.devices=auto).")


def announce_nothing_to_do(outcome: NothingToDo) -> None:
    step, folder = outcome.newest.state.step, outcome.newest.checkpoint.folder
    if outcome.is_finished:
        logger.info(f"This run has already finished, at step {step}; nothing was changed. The model is in {folder}")
        logger.info("To continue, raise its length. To restart, change run.name or add checkpoint.resume=never.")
    else:
        logger.info(f"This run is already at train.stop_at={step}, in {folder}. Raise or remove that key to continue.")
    if outcome.changes:
        logger.warning(f"No step is left to apply these changes to: {'; '.join(outcome.changes)}")


def announce_result(result: TrainResult, config: Config) -> None:
    if result.finished:
        logger.info(f"Finished at step {result.step}. The model is in {result.checkpoint}")
        return
    to_remove = ["train.stop_at"] if result.step == config.train.stop_at else []
    if config.checkpoint.resume == "never":
        to_remove.append("checkpoint.resume=never")
    without = f" without {' and '.join(to_remove)}" if to_remove else ""
    logger.info(f"Stopped at step {result.step}, saved in {result.checkpoint}. The same command{without} resumes.")
