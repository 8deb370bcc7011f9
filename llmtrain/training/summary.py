"""What the user is told before step 1, and after the last."""

import torch

from llmtrain.config.compose import Job
from llmtrain.config.schema import Config
from llmtrain.data.binidx.sidecar import listing_of
from llmtrain.distributed.world import World
from llmtrain.result import TrainResult
from llmtrain.sizing import memory
from llmtrain.system.formatting import counted, format_bytes
from llmtrain.system.hardware import device_name
from llmtrain.system.log import logger
from llmtrain.system.process import shared_memory_bytes
from llmtrain.training.resolve.run import NothingToDo, ResolvedRun
from llmtrain.training.resume import changes
from llmtrain.training.timeline import has_decayed_too_early

_MANY_EPOCHS = 4
_SHARED_MEMORY_A_RANK = 1 << 27


def announce(job: Job, setup: ResolvedRun, world: World) -> None:
    config, timeline, layout, schedule = setup.config, setup.timeline, setup.layout, setup.timeline.schedule
    model, train = config.model, config.train
    if job.is_trial and config.data.path is None:
        logger.info(
            "This is a trial: a few steps on the embedded corpus. For the real run, give data.path and no +debug."
        )
    parameters = sum(spec.size for spec in setup.model.specs.values())
    need = memory.estimate(setup.model, config, layout, world.device).on(world.device)
    tokens = timeline.tokens_through(timeline.steps)
    tokenizer = config.data.tokenizer or (
        f"{setup.tokenizer.kind}, {setup.tokenizer.vocab_size:,} tokens" if setup.tokenizer else "none"
    )
    rows = [
        ("Run", f"{config.run.name}, in {config.run.dir}"),
        (
            "Model",
            f"{model.family}, {parameters:,} parameters: {model.num_layers} layers of width {model.hidden_size}, "
            f"vocabulary {model.vocab_size:,}" + (f", from {model.init_from}" if model.init_from else ""),
        ),
        *_lora_rows(setup),
        *_data_rows(setup),
        ("Tokenizer", tokenizer + (f", chat template {config.data.template}" if config.data.format == "sft" else "")),
        ("Length", f"{counted(timeline.steps, 'step')}, {tokens:,} tokens, set by {timeline.limit}"),
        (
            "Batch",
            f"{layout.global_batch_size} sequences of {config.data.seq_len} tokens: {counted(layout.data_parallel_size, 'rank')} x "
            f"{counted(layout.accumulation_steps, 'pass')} x {counted(layout.micro_batch_size, 'row')}",
        ),
        (
            "Rate",
            f"{config.optimizer.name} at {schedule.peak:g}, {config.scheduler.name}, "
            f"{counted(schedule.warmup, 'warm-up step')}",
        ),
        (
            "Device",
            f"{device_name(world.device)}, {train.precision}, {'compiled' if train.compile else 'not compiled'}, "
            f"{'plain PyTorch' if config.zero.stage is None else f'ZeRO stage {config.zero.stage}'}, "
            f"about {format_bytes(need)} a rank",
        ),
    ]
    logger.info("\n".join(f"{title:<10} {text}" for title, text in rows))
    _announce_resume(setup)
    if config.checkpoint.resume == "never" and not job.is_check:
        logger.info("checkpoint.resume=never starts afresh every time: leave it out to go on after an interruption.")
    if config.scheduler.name == "constant" and (config.scheduler.warmup_steps or config.scheduler.warmup_ratio):
        logger.warning(
            "scheduler=constant has no warm-up, so its length is not used. scheduler=constant_with_warmup has one."
        )
    _warn_of_waste(setup, world)


def _lora_rows(setup: ResolvedRun) -> list[tuple[str, str]]:
    if not (adapters := setup.adapters):
        return []
    if not setup.config.model.init_from:
        logger.warning("LoRA without model.init_from adapts random weights, and each checkpoint holds them all.")
    specs = setup.model.specs.values()
    trained, whole = sum(spec.size for spec in specs if spec.trains), sum(spec.size for spec in specs)
    return [("LoRA", f"rank {adapters.rank}, alpha {adapters.alpha:g}: {trained:,} trainable parameters of {whole:,}")]


def _data_rows(setup: ResolvedRun) -> list[tuple[str, str]]:
    timeline, seq_len = setup.timeline, setup.config.data.seq_len
    drawn, shares = timeline.order.consumed_through(timeline.steps), setup.corpus.shares
    rows = []
    for share in shares:
        epochs = drawn[share.identity] / share.samples
        part = f", {share.weight:.1%} of the batches" if len(shares) > 1 else ""
        if epochs > _MANY_EPOCHS:
            logger.warning(
                f"{share.name} is repeated {epochs:.3g} times. Expect overfitting: add data, or train on it less."
            )
        rows.append(("Data", f"{share.name}: {share.samples * seq_len:,} tokens{part}, {epochs:.3g} epochs"))
    rows += [("Revision", f"{name} at {commit}") for name, commit in setup.config.data.revisions.items()]
    if ignored := setup.corpus.ignored_fields:
        rows.append(("Ignored", listing_of(ignored)))
    held_out = sum(map(len, setup.corpus.validation)) * seq_len
    every = setup.config.eval.every
    return [
        *rows,
        ("Validation", f"{held_out:,} tokens, every {counted(every, 'step')}" if held_out and every else "none"),
    ]


def _announce_resume(setup: ResolvedRun) -> None:
    newest, start, done = setup.history.newest, setup.start, setup.steps_done
    if start:
        logger.info(f"Resuming from step {done}: {start.checkpoint.folder}")
    if newest and newest.state.step > done and has_decayed_too_early(newest.state, setup.config):
        logger.info(f"The run is now longer, so it resumes from step {done}, before its learning rate began to decay.")
    elif newest and newest.state.step > done:
        logger.info(
            f"Step {newest.state.step} has no usable optimizer state, so the run goes on from step {done} and redoes "
            f"{counted(newest.state.step - done, 'step')}. checkpoint.final_optimizer=true keeps it at a run's end."
        )
    if newest and (changed := changes.announcements((start or newest).state, setup.config)):
        logger.info(f"Changed since the checkpoint, and applied: {'; '.join(changed)}")
        if setup.config.checkpoint.resume != "auto" and setup.origin and not setup.history.origin:
            logger.warning(
                f"The run has already started from checkpoint.resume={setup.config.checkpoint.resume}, so the change "
                f"applies from step {done + 1}. To apply it from that checkpoint, fork it into a new run.dir."
            )
    if start and (reason := changes.reading_change(start.state, setup.config, setup.corpus.shares)):
        logger.warning(f"{reason} With checkpoint.new_data=true, the run continues on the corrected tokens.")
    if start and start.state.format_version == 1 and setup.timeline.scheduler_steps_through(done) != done:
        logger.warning(
            "The batch size has changed in this run, and its learning rate now follows the tokens, not the steps."
        )
    if start and len(setup.timeline.order.phases) > len(start.state.phases):
        logger.info(f"A new phase starts at step {done + 1}; each source goes on where it was.")
        earlier = {share.fingerprint for phase in start.state.phases for share in phase.shares}
        for share in setup.timeline.order.phases[-1].shares:
            if share.fingerprint in earlier and all(
                share.identity != one.identity for p in start.state.phases for one in p.shares
            ):
                logger.warning(
                    f"{share.name} starts a new epoch: its held-out part has changed, and may have been seen."
                )
    if skipped := setup.timeline.order.skipped:
        logger.info(f"Batches that are skipped: {', '.join(f'{first} to {last}' for first, last in skipped)}.")
    if (stop_at := setup.config.train.stop_at) and stop_at <= done:
        logger.warning(f"train.stop_at={stop_at} is already behind this run, so it has no effect.")


def _warn_of_waste(setup: ResolvedRun, world: World) -> None:
    layout = setup.layout
    if layout.padding:
        whole = layout.global_batch_size + layout.padding
        logger.warning(
            f"train.global_batch_size={layout.global_batch_size} splits unevenly, so {layout.padding} of {whole} rows a step "
            f"are padding. The result is the same, but a batch of {whole} would cost no more."
        )
    if world.info.local_size > 1 and (shared := shared_memory_bytes()) < _SHARED_MEMORY_A_RANK * world.info.local_size:
        logger.warning(
            f"/dev/shm has only {format_bytes(shared)}, and NCCL ends with a bus error when that runs out. "
            "In Docker, add --shm-size=8g."
        )
    if world.device.type == "cuda" and (idle := torch.cuda.device_count() - world.info.local_size) > 0:
        logger.warning(
            f"{counted(idle, 'visible GPU')} on this node will be idle. Start one rank a GPU, or set run.devices=auto."
        )


def announce_nothing_to_do(outcome: NothingToDo) -> None:
    step, folder = outcome.saved.state.step, outcome.saved.checkpoint.folder
    if outcome.is_finished:
        logger.info(f"This run has already finished, at step {step}; nothing was changed. The model is in {folder}")
        logger.info(
            "To go on, raise its length. To start again, choose another run.name or add checkpoint.resume=never."
        )
    else:
        logger.info(f"This run already stands at train.stop_at={step}, in {folder}. Raise or remove that key to go on.")
    if outcome.changes:
        logger.warning(f"No step is left to apply these changes to: {'; '.join(outcome.changes)}")


def announce_result(result: TrainResult, config: Config) -> None:
    if result.finished:
        logger.info(f"Finished at step {result.step}. The model is in {result.checkpoint}")
        return
    in_the_way = ["train.stop_at"] * (result.step == config.train.stop_at)
    in_the_way += ["checkpoint.resume=never"] * (config.checkpoint.resume == "never")
    without = f" without {' and '.join(in_the_way)}" if in_the_way else ""
    logger.info(
        f"Stopped at step {result.step}, saved in {result.checkpoint}. To go on, run the same command{without}."
    )
