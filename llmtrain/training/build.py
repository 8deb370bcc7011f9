"""From a setup to a live run. Family, data format and back end are settled here."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from llmtrain.checkpoint import load, retention
from llmtrain.checkpoint.save import CheckpointWriter, describing_files
from llmtrain.checkpoint.starting_points import keep_in
from llmtrain.config.compose import Job
from llmtrain.data.batches import Batches, Collator
from llmtrain.distributed.world import World
from llmtrain.engine import build_engine
from llmtrain.engine.base import Engine
from llmtrain.engine.loss_scale import LossScale
from llmtrain.errors import InputError
from llmtrain.models.options import RunOptions
from llmtrain.models.weights.base_files import BaseFiles
from llmtrain.monitor.events import log_event
from llmtrain.monitor.metrics import MetricsFile
from llmtrain.monitor.monitor import Monitor, Sink
from llmtrain.monitor.progress import Progress
from llmtrain.monitor.trackers import TensorBoard, Wandb
from llmtrain.run_dir import files as run_files
from llmtrain.run_dir.lock import FolderLock
from llmtrain.run_dir.state import RUN_STATE_FILE
from llmtrain.storage.files import backup_name
from llmtrain.system.hardware import DTYPES, peak_flops, using_tf32
from llmtrain.system.log import logger
from llmtrain.training import provenance, seeds
from llmtrain.training.checkpoints import CheckpointManager
from llmtrain.training.recovery.divergence import PROBE_SAMPLES, DivergenceDetector
from llmtrain.training.recovery.probe import Probe
from llmtrain.training.recovery.watchdog import Watchdog
from llmtrain.training.resolve.run import ResolvedRun
from llmtrain.training.resume import changes
from llmtrain.training.run import Run
from llmtrain.training.stopping import StopConditions, StopSignals
from llmtrain.training.timeline import Timeline


@contextmanager
def assembled(
    job: Job, setup: ResolvedRun, world: World, lock: FolderLock | None, signals: StopSignals
) -> Iterator[Run]:
    config, train, folder = setup.config, setup.config.train, Path(setup.config.run.dir)
    with ExitStack() as stack:
        stack.enter_context(seeds.own_randomness(world.device, deterministic=train.deterministic))
        stack.enter_context(using_tf32(train.precision != "fp32" if train.tf32 == "auto" else train.tf32, world.device))
        watchdog = stack.enter_context(closing(Watchdog(config.run.hang_minutes, folder, world.rank)))
        batches = stack.enter_context(_batches(setup, world))
        engine = stack.enter_context(closing(build_engine(setup.model, config, setup.layout, world)))
        _put_weights_in_place(setup, engine, world)
        if note := setup.model.set_up_training(RunOptions.of(config, world.device)):
            logger.info(note)
        loss_scale = LossScale.for_precision(train.precision, setup.start.state.loss_scale if setup.start else None)
        detector = _detector(setup)
        files = _describing_files(setup, world)  # Now, since the base may be among what is about to be moved aside.

        interruptions = StopConditions(config, job.started_at, signals, reads_stop_file=world.is_rank0)
        signals.listen()
        world.run_on_rank0(lambda: _begin_in_run_dir(job, setup, world))
        metrics = stack.enter_context(closing(MetricsFile(folder, setup.steps_done))) if world.is_rank0 else None
        monitor = _monitor(setup, world, metrics, stack)
        probe = Probe(batches.probe(PROBE_SAMPLES), engine, world)
        saver = _saver(setup, engine, world, files, metrics, lock)
        saves = stack.enter_context(CheckpointManager(setup, world, saver, detector, watchdog))
        yield Run(
            setup, world, engine, loss_scale, batches, monitor, detector, probe, interruptions, watchdog, saves, lock
        )


@contextmanager
def _batches(setup: ResolvedRun, world: World) -> Iterator[Batches]:
    config, first = setup.config, setup.steps_done + 1
    on_gpu = world.device.type == "cuda"
    collator = Collator(config.data.seq_len, config.model.vocab_size, config.data.needs_segments, pinned=on_gpu)
    with closing(Batches(setup.corpus, setup.timeline.order, setup.layout, collator, world.info)) as batches:
        with world.fail_together():
            has_targets = any(batch.weights.any() for batch in batches.training(first))
        if not world.any(has_targets)[0] and first == 1:
            with world.fail_together():
                raise InputError("The first batch has no token to predict: its documents are empty. Check data.path.")
        yield batches


def _put_weights_in_place(setup: ResolvedRun, engine: Engine, world: World) -> None:
    """Each weight comes from the checkpoint, else from the base, else is drawn; none is drawn and then loaded."""
    drawn = seeds.initial_weights(setup.model, engine.specs, setup.config.run.seed)
    saved = load.read_tensors(setup.start.checkpoint) if setup.start else {}
    load.load_weights(drawn | (setup.base.tensors if setup.base else {}) | saved, engine, world)
    if setup.start:
        load.load_optimizer(setup.start.checkpoint, engine, world)


def _detector(setup: ResolvedRun) -> DivergenceDetector:
    config, saved = setup.config, setup.start.state if setup.start else None

    def relative_lr(step: int) -> float:
        return (Timeline.saved_in(saved) if saved and step == saved.step else setup.timeline).relative_lr(step)

    state = saved.divergence if saved else None
    detector = DivergenceDetector(
        config.divergence, state, setup.layout.global_batch_size, config.model.vocab_size, relative_lr
    )
    has_new_phase = saved is not None and len(setup.timeline.order.phases) > len(saved.phases)
    # A model that may have diverged must not become the measure of health, unless the user has named it.
    if saved and (
        setup.history.origin or (not saved.is_worse and (has_new_phase or changes.announcements(saved, config)))
    ):
        detector.note_change(saved.step)
    return detector


def _begin_in_run_dir(job: Job, setup: ResolvedRun, world: World) -> None:
    """The first change to `run.dir`, made only when nothing can refuse the run any more."""
    folder, details = Path(setup.config.run.dir), provenance.start_record(job, setup, world)
    if job.repeats:
        provenance.warn_of_differences(job.repeats, details)
    with run_files.writing_to(folder):
        backup = run_files.move_run_aside(folder) if setup.config.checkpoint.resume == "never" else None
        run_files.refuse_foreign_logs(folder)
        for checkpoint in setup.base_checkpoints:
            keep_in(folder, run_files.after_move(checkpoint, folder, backup), with_optimizer=False)
        if setup.start and not setup.history.is_own(setup.start.checkpoint):
            keep_in(folder, setup.start.checkpoint, with_optimizer=True)
        if setup.history.is_state_damaged:
            (folder / RUN_STATE_FILE).rename(backup_name(folder / RUN_STATE_FILE, ".json"))
        setup.run_state.write(folder)
        retention.clear_partial_saves(folder)
        retention.move_steps_aside(folder, setup.history.obsolete_steps)
        run_files.write_config(setup.config)
    log_event(folder, "start", setup.steps_done, **details)


def _monitor(setup: ResolvedRun, world: World, metrics: MetricsFile | None, stack: ExitStack) -> Monitor:
    config, done = setup.config, setup.steps_done
    if metrics is None:
        return Monitor([], 0, math.inf)
    sinks: list[Sink] = [metrics, stack.enter_context(closing(Progress(done, setup.timeline.steps)))]
    if config.wandb.mode != "disabled":
        sinks.append(stack.enter_context(closing(Wandb(config, setup.history.run_id))))
    if config.log.tensorboard:
        sinks.append(stack.enter_context(closing(TensorBoard(Path(config.run.dir), done))))
    peak = world.size * peak_flops(DTYPES[config.train.precision], world.device) / setup.flops_per_token
    return Monitor(sinks, setup.timeline.tokens_through(done), peak)


def _describing_files(setup: ResolvedRun, world: World) -> dict[str, bytes]:
    with world.fail_together():
        if not world.is_rank0:
            return {}
        if setup.start:
            base_files = load.read_base_files(setup.start.checkpoint)
        else:
            base_files = setup.base.base_files() if setup.base else BaseFiles()
        return describing_files(setup.config.model, setup.tokenizer, setup.adapters, setup.lora_base, base_files)


def _saver(
    setup: ResolvedRun,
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

    config = setup.config
    names = [name for name, spec in engine.specs.items() if spec.trains or not setup.lora_base]
    with world.fail_together():
        settings = Path(config.run.dir), config.checkpoint, setup.steps_done, setup.timeline.milestones
        kept = retention.Retention(*settings) if world.is_rank0 else None
    return CheckpointWriter(config.run, world, engine, names, files, before_publishing, kept)
