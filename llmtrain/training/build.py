"""Creates the trainer of a resolved run. After this, no code depends on the family, data format or engine."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from llmtrain.checkpoint import load, retention
from llmtrain.checkpoint.parts import WritePlan
from llmtrain.checkpoint.save import CheckpointWriter, static_files
from llmtrain.checkpoint.starting_points import link_starting_point
from llmtrain.checkpoint.state import TrainState
from llmtrain.config.compose import Job
from llmtrain.config.validation import to_plain
from llmtrain.data.batches import Batches, Collator
from llmtrain.distributed.mesh import Axis
from llmtrain.distributed.world import World
from llmtrain.engine.base import Engine
from llmtrain.engine.loss_scale import LossScale
from llmtrain.errors import InputError
from llmtrain.models.layers.cpu.matmul import faster_matmul
from llmtrain.models.weights.base_files import BaseFiles
from llmtrain.monitor.events import log_event
from llmtrain.monitor.metrics import MetricsFile
from llmtrain.monitor.monitor import Monitor, Sink
from llmtrain.monitor.progress import Progress
from llmtrain.monitor.trackers import TensorBoard, Wandb
from llmtrain.run_dir import files as run_files
from llmtrain.run_dir.lock import FolderLock
from llmtrain.run_dir.state import RUN_STATE_FILE
from llmtrain.sizing.disk import CheckpointSize
from llmtrain.storage.files import backup_name
from llmtrain.system.console import logger
from llmtrain.system.hardware import DTYPES, peak_flops, using_tf32
from llmtrain.training import provenance, seeds
from llmtrain.training.benchmarks import Scorer
from llmtrain.training.checkpoints import CheckpointManager
from llmtrain.training.loop import Trainer
from llmtrain.training.recovery.divergence import PROBE_SAMPLES, DivergenceDetector
from llmtrain.training.recovery.probe import Probe
from llmtrain.training.recovery.watchdog import Watchdog
from llmtrain.training.resolve.model import ModelSpec
from llmtrain.training.resolve.run import ResolvedRun
from llmtrain.training.resume import changes
from llmtrain.training.resume.history import Start
from llmtrain.training.stopping import StopConditions, StopSignals
from llmtrain.training.timeline import Timeline


@contextmanager
def build_trainer(
    job: Job, run: ResolvedRun, world: World, lock: FolderLock | None, signals: StopSignals
) -> Iterator[Trainer]:
    """Build the engine, load its state and yield the trainer. `lock` is None on every rank but 0."""
    config, start, model, run_dir = run.config, run.start, run.spec.model, Path(run.config.run.dir)
    backend = run.cluster.backend(config)
    with ExitStack() as stack:
        stack.enter_context(seeds.isolated_randomness(world.device, deterministic=config.train.deterministic))
        stack.enter_context(using_tf32(bool(config.train.tf32), world.device))
        watchdog = stack.enter_context(closing(Watchdog(config.run.hang_minutes, run_dir, world.rank)))
        data_parallel = backend.mesh(world.rank).data_parallel
        batches = stack.enter_context(_open_batches(run, data_parallel, world))
        engine = stack.enter_context(closing(backend.build_engine(model, run.layout, world)))
        _load_state(engine, run.spec, start, config.run.seed, world)
        if remark := model.set_up_training(backend.run_options):
            logger.info(remark)
        files = _static_files(run, world)  # Read them now, since the base model may be about to be moved aside.

        signals.listen()
        world.run_on_rank0(lambda: _prepare_run_dir(job, run, world))
        metrics = stack.enter_context(closing(MetricsFile(run_dir, start.step))) if world.is_rank0 else None
        detector, size = _build_detector(run), CheckpointSize.of(model, config)
        checkpoints = CheckpointManager(
            _build_writer(run, engine, world, files, metrics, lock),
            start,
            detector,
            watchdog,
            checkpoint_bytes=size.model + size.optimizer,
            in_background=bool(config.checkpoint.background),
        )
        limits = run.layout.micro_batch_size * config.data.seq_len, model.padding_limit()
        yield Trainer(
            config=config,
            world=world,
            engine=engine,
            loss_scale=LossScale.for_precision(config.train.precision, start.state.loss_scale if start.state else None),
            batches=batches,
            timeline=run.timeline,
            monitor=_build_monitor(run, metrics, world, stack) if metrics else Monitor([], 0, math.inf, world.device),
            checkpoints=stack.enter_context(checkpoints),
            detector=detector,
            probe=Probe(batches.probe(PROBE_SAMPLES), engine, world),
            stop_conditions=StopConditions(config, job.started_at, signals, lock),
            watchdog=watchdog,
            scorer=Scorer(run.benchmarks, engine, world, data_parallel, *limits) if run.benchmarks else None,
        )


def initial_train_state(run: ResolvedRun) -> TrainState:
    """The state before the job's first step. Each checkpoint stores a copy, with its progress filled in."""
    earlier, tokenizer = run.start.history.newest_state, run.spec.tokenizer
    may_have_moved = run.spec.adapters and run.start.base  # A LoRA's base is identified by its fingerprint.
    init_from = earlier.init_from if earlier and not may_have_moved else changes.absolute(run.config.model.init_from)
    return TrainState(
        step=run.start.step,
        tokens=run.timeline.tokens_through(run.start.step),
        loss=None,
        phases=run.timeline.order.phases,
        config=to_plain(run.config),
        device=run.cluster.device.type,
        tokenizer=tokenizer.fingerprint if tokenizer else None,
        init_from=init_from,
        origin=run.start.origin,
        loss_scale=None,
        run_state=to_plain(run.run_state),
        warmup_steps=run.timeline.schedule.warmup,
    )


@contextmanager
def _open_batches(run: ResolvedRun, data_parallel: Axis, world: World) -> Iterator[Batches]:
    data, first_step = run.config.data, run.start.step + 1
    on_gpu = world.device.type == "cuda"
    collator = Collator(data.seq_len, run.config.model.vocab_size, data.needs_segments, pinned=on_gpu)
    with closing(Batches(run.corpus, run.timeline.order, run.layout, collator, data_parallel)) as batches:
        with world.fail_together():
            has_targets = any(batch.weights.any() for batch in batches.training(first_step))
        if not world.any(has_targets)[0] and first_step == 1:
            with world.fail_together():
                raise InputError("The first batch has no token to predict: its documents are empty. Check data.path.")
        yield batches


def _load_state(engine: Engine, spec: ModelSpec, start: Start, seed: int, world: World) -> None:
    """Take each weight from the checkpoint, else from the base model, else from its initialisation."""
    tensors = seeds.initial_weights(spec.model, seed)
    if start.base:
        tensors |= start.base.weights.tensors
    if start.resumed:
        tensors |= load.read_tensors(start.resumed.checkpoint)
    load.load_weights(tensors, engine, world)
    if start.resumed:
        load.load_optimizer(start.resumed.checkpoint, engine, world)


def _build_detector(run: ResolvedRun) -> DivergenceDetector:
    config, saved = run.config, run.start.state

    def relative_lr(step: int) -> float:
        return (Timeline.saved_in(saved) if saved and step == saved.step else run.timeline).relative_lr(step)

    state, batch_size = saved.divergence if saved else None, config.train.global_batch_size
    detector = DivergenceDetector(config.divergence, state, batch_size, config.model.vocab_size, relative_lr)
    if saved:
        has_changed = len(run.timeline.order.phases) > len(saved.phases) or changes.announcements(saved, config)
        # A model that may have diverged must not become the healthy baseline, unless the user has named it.
        if run.start.history.origin or (has_changed and not saved.is_worse):
            detector.reset_baseline(saved.step)
    return detector


def _prepare_run_dir(job: Job, run: ResolvedRun, world: World) -> None:
    """Make the first change to `run.dir`. This happens only when nothing can refuse the run any more."""
    run_dir, start, history = Path(run.config.run.dir), run.start, run.start.history
    details = provenance.start_record(job, run, world)
    if job.repeats:
        provenance.warn_of_differences(job.repeats, details)
    with run_files.writing_to(run_dir):
        backup = run_files.move_run_aside(run_dir) if run.config.checkpoint.resume == "never" else None
        run_files.refuse_foreign_logs(run_dir)
        for checkpoint in start.base.checkpoints if start.base else []:
            link_starting_point(
                run_dir, run_files.relocated_checkpoint(checkpoint, run_dir, backup), with_optimizer=False
            )
        if start.resumed and not history.is_own(start.resumed.checkpoint):
            link_starting_point(run_dir, start.resumed.checkpoint, with_optimizer=True)
        if history.is_run_state_damaged:
            (run_dir / RUN_STATE_FILE).rename(backup_name(run_dir / RUN_STATE_FILE, ".json"))
        run.run_state.write(run_dir)
        retention.clear_partial_saves(run_dir)
        retention.move_steps_aside(run_dir, history.obsolete_steps)
        run_files.write_config(run.config)
    log_event(run_dir, "start", start.step, **details)


def _build_monitor(run: ResolvedRun, metrics: MetricsFile, world: World, stack: ExitStack) -> Monitor:
    config, cluster, steps_done = run.config, run.cluster, run.start.step
    progress = Progress(steps_done, run.timeline.steps, run.timeline.total_tokens)
    sinks: list[Sink] = [metrics, stack.enter_context(closing(progress))]
    if config.wandb.mode != "disabled":
        sinks.append(stack.enter_context(closing(Wandb(config, run.start.history.run_id))))
    if config.log.tensorboard:
        sinks.append(stack.enter_context(closing(TensorBoard(Path(config.run.dir), steps_done))))
    dtype = DTYPES[config.train.dtype]
    matmul = faster_matmul(dtype, config.model.hidden_size) if cluster.device.type == "cpu" else None
    flops = cluster.size * peak_flops(dtype, cluster.device, matmul)
    peak_tokens_per_s = flops / run.spec.flops_per_token
    return Monitor(sinks, run.timeline.tokens_through(steps_done), peak_tokens_per_s, world.device)


def _static_files(run: ResolvedRun, world: World) -> dict[str, bytes]:
    spec, resumed, base = run.spec, run.start.resumed, run.start.base
    with world.fail_together():
        if not world.is_rank0:
            return {}
        if resumed:
            base_files = load.read_base_files(resumed.checkpoint)
        else:
            base_files = base.weights.base_files() if base else BaseFiles()
        lora_base = base.reference if base and spec.adapters else None
        return static_files(run.config.model, spec.tokenizer, spec.adapters, lora_base, base_files)


def _build_writer(
    run: ResolvedRun,
    engine: Engine,
    world: World,
    files: dict[str, bytes],
    metrics: MetricsFile | None,
    lock: FolderLock | None,
) -> CheckpointWriter:
    def before_publishing() -> None:
        assert lock and metrics
        lock.confirm()
        metrics.sync()

    config, omits_base = run.config, run.spec.adapters and run.start.base
    names = [name for name, spec in engine.specs.items() if spec.trains or not omits_base]
    with world.fail_together():
        settings = Path(config.run.dir), config.checkpoint, run.start.step, run.timeline.milestones
        policy = retention.Retention(*settings) if world.is_rank0 else None
    plan = WritePlan.of(engine, names, config.checkpoint.shard_gb * 1e9, sum(map(len, files.values())))
    return CheckpointWriter(config.run, world, engine, plan, files, before_publishing, policy)
