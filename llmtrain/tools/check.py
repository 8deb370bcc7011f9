"""`llmtrain check`: a few real steps of a run, a save, a resume and a comparison, in a scratch folder."""

import gc
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from io import StringIO
from pathlib import Path

from llmtrain.checkpoint.layout import Checkpoint, folder_name
from llmtrain.config.compose import Job
from llmtrain.config.schema import CheckpointConfig, LogConfig, TrainConfig, WandbConfig
from llmtrain.distributed.world import World
from llmtrain.errors import Failure, InputError, Interrupted
from llmtrain.monitor.events import read_events, read_lines
from llmtrain.monitor.metrics import METRICS_FILE
from llmtrain.result import TrainResult
from llmtrain.run_dir.files import writing_to
from llmtrain.sizing import disk
from llmtrain.system.console import format_bytes, format_count, logger
from llmtrain.training import summary
from llmtrain.training.job import run_job
from llmtrain.training.resolve.run import NothingToDo, ResolvedRun, resolve
from llmtrain.training.stopping import StopSignals

_STEPS = 4
_NONDETERMINISTIC_TOLERANCE = 1e-2


@dataclass
class _Table:
    rows: list[str] = field(default_factory=list)
    detail: str = ""

    @contextmanager
    def row(self, title: str) -> Iterator[None]:
        """Record one check. The block either sets `detail` or raises a `Failure`."""
        try:
            yield
        except Interrupted:
            raise
        except Failure:
            logger.info("\n".join(["", *self.rows, f"FAIL  {title}"]))
            raise
        self.rows.append(f"pass  {title:<8} {self.detail}")


def check(job: Job, world: World, signals: StopSignals) -> TrainResult:
    """If the run has checkpoints, the check resumes from them as the run would. It only reads them."""
    table = _Table()
    with table.row("Set-up"):
        run = resolve(job, world)
        if isinstance(run, NothingToDo):
            logger.info(f"The run ended at step {run.newest.state.step}, so its first steps are checked.")
            job = replace(job, config=replace(job.config, checkpoint=replace(job.config.checkpoint, resume="never")))
            run = resolve(job, world)
        assert isinstance(run, ResolvedRun)
        summary.announce(job, run, world)
        table.detail = "the config, the data and the estimate of memory"

    config, done = run.config, run.start.step
    last = min(done + _STEPS, run.timeline.steps)
    middle = (done + last + 1) // 2
    size = disk.CheckpointSize.of(run.spec.model, config)
    start = str(run.start.resumed.checkpoint.folder) if run.start.resumed else "auto"

    def train_in(folder: Path, resume: str) -> tuple[TrainResult, list[dict]]:
        gc.collect()  # Free the previous run's model.
        # `resolve` has already accepted the data, hence `new_data`.
        saving = CheckpointConfig(every_minutes=0, milestones=[middle], resume=resume, new_data=True)
        scratch_config = replace(
            job.config,
            run=replace(job.config.run, dir=str(folder)),
            train=replace(_with_short_ramp(job.config.train, run), stop_at=last, max_minutes=None),
            eval=replace(config.eval, every=last if config.eval.every else 0),
            checkpoint=replace(saving, background=config.checkpoint.background, shard_gb=config.checkpoint.shard_gb),
            log=LogConfig(tensorboard=config.log.tensorboard),
            wandb=WandbConfig(),
        )
        with redirect_stdout(StringIO()):
            result = run_job(replace(job, config=scratch_config), world, signals)
        if result.interrupted:
            raise Interrupted("The check was stopped by a signal.")
        lines = world.run_on_rank0(lambda: list(read_lines(folder / METRICS_FILE)))
        return result, [line for line in lines if "loss" in line]

    with _scratch_folder(Path(config.run.dir), world) as scratch:
        with table.row("Steps"):
            unbroken, lines = train_in(scratch / "unbroken", start)
            _require(all(line["grad_norm"] is not None for line in lines), "A step had no finite gradient.", world)
            table.detail = (
                f"{format_count(len(lines), 'step')}, loss {lines[0]['loss']:.4f} to {lines[-1]['loss']:.4f}, "
                f"{lines[-1]['tokens_per_s']:,.0f} tokens/s, {format_bytes(lines[-1]['memory_bytes'])} at the peak"
            )
        with table.row("Save"):
            save = world.run_on_rank0(lambda: read_events(scratch / "unbroken", "save")[0])
            weights = world.run_on_rank0(lambda: _weights_checksum(unbroken.checkpoint, remove=middle < last))
            table.detail = (
                f"{format_bytes(size.model + size.optimizer)} in {save['seconds']:.1f} s, "
                f"of which training waits {save['held_seconds']:.1f} s"
            )
        if middle < last:
            with table.row("Resume"):
                saved_half_way = scratch / "unbroken" / folder_name(config.run.job_id, middle)
                resumed, later = train_in(scratch / "resumed", str(saved_half_way))
                table.detail = f"from step {middle}, with its checksums verified"
            with table.row("Compare"):
                is_same = weights == world.run_on_rank0(lambda: _weights_checksum(resumed.checkpoint, remove=False))
                pairs = zip(lines[middle - done :], later, strict=True)
                gap = max(math.inf if b["loss"] is None else abs(a["loss"] - b["loss"]) for a, b in pairs)
                may_differ = world.device.type == "cuda" and not config.train.deterministic
                is_close = may_differ and gap < _NONDETERMINISTIC_TOLERANCE
                _require(is_same or is_close, f"The resumed run has other weights; its loss is {gap:.1e} away.", world)
                table.detail = "the same weights, bit for bit" if is_same else f"the loss is within {gap:.1e}"
    with table.row("Disk"):
        with world.fail_together():
            if problem := disk.describe_shortage(size, config, run.timeline.steps):
                raise InputError(problem)
        most, room = size.peak_on_disk(config, run.timeline.steps), disk.room_for_checkpoints(Path(config.run.dir))
        table.detail = f"the checkpoints take up to {format_bytes(most)} of {format_bytes(room)}"
    logger.info("\n".join(["", *table.rows]))
    return unbroken


def _with_short_ramp(train: TrainConfig, run: ResolvedRun) -> TrainConfig:
    """Reach the full batch after one step, since that needs the most memory. A very short run keeps its ramp."""
    timeline, done = run.timeline, run.start.step
    samples_left = timeline.order.samples_through(timeline.steps) - timeline.order.samples_through(done)
    if not timeline.order.ramp_after(done) or samples_left < _STEPS * train.global_batch_size:
        return train
    first_stage = timeline.order.batch_size(done + 1), float(timeline.tokens_through(done + 1))
    return replace(train, batch_ramp=[first_stage], micro_batch_size=run.layout.micro_batch_size)


def _require(holds: bool, problem: str, world: World) -> None:
    with world.fail_together():
        if not holds:
            raise Failure(problem)


def _weights_checksum(folder: Path, *, remove: bool) -> str:
    checkpoint = Checkpoint.read(folder)
    assert checkpoint is not None
    if remove:  # Then the disk needs room for only two checkpoints.
        shutil.rmtree(folder)
        for path in checkpoint.optimizer_files:
            path.unlink()
    return checkpoint.weights_checksum


@contextmanager
def _scratch_folder(run_dir: Path, world: World) -> Iterator[Path]:
    """Create a temporary folder beside `run_dir`, or inside it if it is a mount point."""

    def make() -> str:
        with writing_to(run_dir):
            home = disk.nearest_existing_folder(run_dir.resolve())
            if not home.is_mount() and home == run_dir.resolve():
                home = home.parent if os.access(home.parent, os.W_OK) else home
            return tempfile.mkdtemp(prefix=".llmtrain-check-", dir=home)

    folder = Path(world.run_on_rank0(make))
    try:
        yield folder
    finally:
        if world.is_rank0:
            shutil.rmtree(folder, ignore_errors=True)
