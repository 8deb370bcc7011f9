"""Where a job starts: at a checkpoint of the run, at a base model's weights, or at random weights."""

import secrets
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from llmtrain.checkpoint.layout import Checkpoint, DamagedError, Reason, step_of
from llmtrain.checkpoint.load import checkpoints_in, find_damage, read_train_state
from llmtrain.checkpoint.starting_points import STARTING_POINTS, has_starting_points, kept_folder
from llmtrain.checkpoint.state import BaseReference, TrainState
from llmtrain.config.schema import Config
from llmtrain.distributed.world import World
from llmtrain.errors import InputError
from llmtrain.models.weights.base import Weights
from llmtrain.monitor.events import read_events
from llmtrain.run_dir.state import RunState
from llmtrain.system.console import logger
from llmtrain.training.timeline import has_decayed_too_early


@dataclass(frozen=True)
class CheckpointInfo:
    """A checkpoint whose model files have been verified."""

    checkpoint: Checkpoint
    state: TrainState


@dataclass
class History:
    """The checkpoints that a run can resume from. Building this changes nothing on disk.

    A fork is a run that `checkpoint.resume=PATH` has started from another run's checkpoint.
    """

    _world: World
    _config: Config
    _candidates: list[Checkpoint]
    """Newest first."""
    obsolete_steps: set[int] = field(default_factory=set)
    """The steps whose checkpoints are moved aside once the run really starts."""
    origin: dict[str, str] | None = None
    """The checkpoint that `checkpoint.resume=PATH` names, if this job starts from it rather than from a later one."""
    newest: CheckpointInfo | None = None
    """The newest intact checkpoint, with or without optimizer state."""
    run_id: str = ""
    """The run's id, which stays the same across all resumes in one `run.dir`."""
    run_state: RunState = field(default_factory=RunState)
    is_run_state_damaged: bool = False

    @staticmethod
    def of(config: Config, world: World) -> "History":
        resume, run_dir = config.checkpoint.resume, Path(config.run.dir)
        new_id = world.run_on_rank0(lambda: secrets.token_hex(6))
        if resume == "never":
            return History(world, config, [], run_id=new_id)
        own, damaged = world.run_on_rank0(lambda: checkpoints_in(run_dir))
        history = History(world, config, own, {step_of(folder) or 0 for folder in damaged})
        history.newest = history._newest_intact(with_optimizer=False)
        history.run_id, history.run_state, history.is_run_state_damaged = world.run_on_rank0(
            lambda: _read_run_record(run_dir, history.newest, new_id)
        )
        path, fork = Path(resume).expanduser().resolve(), history.run_state.fork
        is_same_start = resume == "auto" or (fork is not None and fork["path"] == str(path))
        if fork and (is_same_start or history.newest):
            history._add_origin_of_fork(fork)
        if not is_same_start:
            history._start_from(path)
        elif not (history.newest or config.model.init_from) and world.run_on_rank0(
            lambda: has_starting_points(run_dir)
        ):
            raise InputError(
                f"The run in {run_dir} started from a checkpoint, which is in {run_dir / STARTING_POINTS}. Repeat its "
                "checkpoint.resume or model.init_from, or start from random weights with checkpoint.resume=never."
            )
        return history

    @property
    def newest_state(self) -> TrainState | None:
        return self.newest.state if self.newest else None

    def is_own(self, checkpoint: Checkpoint) -> bool:
        """Whether this run saved it. A checkpoint that was moved aside counts as another run's."""
        return self._is_in_run_dir(checkpoint) and step_of(checkpoint.folder) is not None

    def _is_in_run_dir(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.folder.parent.resolve() == Path(self._config.run.dir).resolve()

    def resume_point(self) -> CheckpointInfo | None:
        """Return the newest checkpoint with intact optimizer state, or None to start from step 0."""
        if point := self._newest_intact(with_optimizer=True):
            return point
        # A finished run has no optimizer state by design. An unfinished one has lost it, perhaps temporarily.
        newest = self.newest.checkpoint if self.newest else None
        is_unfinished = newest and newest.manifest.reason != Reason.FINAL and newest in self._candidates
        if newest and is_unfinished and not self._world.run_on_rank0(lambda: newest.has_optimizer):
            raise InputError(
                f"{newest.folder} cannot resume: the .opt files beside it, its optimizer state, are gone. "
                "Put them back, or start again with checkpoint.resume=never, or start a new run.dir from "
                "its weights with model.init_from."
            )
        if self.run_state.fork:
            raise self._origin_is_gone(self.run_state.fork)
        return None

    def _newest_intact(self, *, with_optimizer: bool) -> CheckpointInfo | None:
        for checkpoint in list(self._candidates):
            if with_optimizer and not self._world.run_on_rank0(lambda: checkpoint.has_optimizer):  # noqa: B023
                continue
            is_verified = self.newest and self.newest.checkpoint == checkpoint
            if (damage := None if is_verified else find_damage(checkpoint, self._world)) is None:
                saved = CheckpointInfo(checkpoint, read_train_state(checkpoint))
                if not with_optimizer:
                    return saved
                if not self.origin and has_decayed_too_early(saved.state, self._config):
                    if self.is_own(checkpoint):
                        continue
                    self._refuse_to_extend_from_a_decay(saved)
                if (damage := find_damage(checkpoint, self._world, in_optimizer=True)) is None:
                    return saved
            if self.origin:
                raise InputError(f"checkpoint.resume names a damaged checkpoint: {damage}. Name an earlier one.")
            logger.warning(f"Skipping the damaged checkpoint {checkpoint.folder.name}: {damage}.")
            self._candidates.remove(checkpoint)
            self.obsolete_steps |= {checkpoint.step} if self.is_own(checkpoint) else set()
        return None

    def _refuse_to_extend_from_a_decay(self, origin: CheckpointInfo) -> None:
        if self.newest and has_decayed_too_early(self.newest.state, self._config):
            raise InputError(
                f"The run in {self._config.run.dir} cannot get longer: it was forked at step {origin.state.step}, "
                "when its learning rate had begun to decay. Fork a new run.dir with checkpoint.resume=RUN, "
                "which takes the other run's checkpoint from before the decay."
            )

    def _add_origin_of_fork(self, fork: dict[str, str]) -> None:
        """Add the checkpoint that the fork began at, as a fallback for when it has no usable one of its own."""
        folders = kept_folder(Path(self._config.run.dir), fork["weights"]), Path(fork["folder"])
        found = self._world.run_on_rank0(
            lambda: [one for folder in folders for one in _checkpoint_if_unchanged(folder, fork)]
        )
        began_at = found[0].step if found else -1
        self._candidates = [one for one in self._candidates if one.step > began_at] + found
        if self.newest and self.newest.checkpoint.step <= began_at:
            self.newest = None
        if not self.newest:
            self.newest, self.origin = self._newest_intact(with_optimizer=False), fork
        if not self.newest:
            raise self._origin_is_gone(fork)

    def _origin_is_gone(self, fork: dict[str, str]) -> InputError:
        remedy = f"model.init_from={self._config.run.dir}" if self.newest else "checkpoint.resume=FOLDER"
        return InputError(
            f"The run in {self._config.run.dir} has no optimizer state of its own to resume from, and the checkpoint "
            f"that it was forked from, {fork['folder']}, is gone. If that has moved, name it with checkpoint.resume. "
            f"Otherwise start a new run.dir with {remedy}."
        )

    def _start_from(self, path: Path) -> None:
        """Apply `checkpoint.resume=PATH`, but only once. Later, the run's own checkpoints win, so a requeue is safe."""
        run_dir = Path(self._config.run.dir).resolve()
        origin = self.newest_state.origin if self.newest_state else None
        if self.newest and (path == run_dir or (origin and origin["path"] == str(path))):
            return
        named = self._world.run_on_rank0(partial(_resumable_at, path, self._config))
        if self.newest and named.weights_checksum in (one["weights"] for one in (origin, self.run_state.fork) if one):
            self._candidates += [] if named in self._candidates else [named]
            return
        if self.newest and not self._is_in_run_dir(named):
            raise InputError(
                f"checkpoint.resume={path} would fork into run.dir={run_dir}, which already holds another run. "
                "Choose a new run.name or run.dir, or set checkpoint.resume=auto to resume that one."
            )
        own = self._world.run_on_rank0(lambda: checkpoints_in(run_dir)[0]) if self.newest else []
        self.obsolete_steps |= {one.step for one in own if one.step >= named.step + self.is_own(named)}
        self.origin = {"path": str(path), "folder": str(named.folder), "weights": named.weights_checksum}
        if not self.is_own(named):
            is_moved = self.run_state.fork and self.run_state.fork["weights"] == named.weights_checksum
            self.run_state = replace(
                self.run_state if is_moved or self._is_in_run_dir(named) else RunState(), fork=self.origin
            )
        elif any(one.step >= named.step and not self.is_own(one) for one in self._candidates):  # Before its fork.
            self.run_state = replace(self.run_state, fork=RunState.from_plain(read_train_state(named).run_state).fork)
        self._candidates, self.newest = [named], None
        self.newest = self._newest_intact(with_optimizer=False)


def _read_run_record(run_dir: Path, newest: CheckpointInfo | None, new_id: str) -> tuple[str, RunState, bool]:
    """Return the run's id, its `RunState`, and whether `run_state.json` is damaged."""
    events = read_events(run_dir)
    run_id = next((event["run_id"] for event in reversed(events) if event["event"] == "start"), new_id)
    in_checkpoint = RunState.from_plain(newest.state.run_state) if newest else RunState()
    try:
        return run_id, RunState.read(run_dir) or RunState.from_format_1(events, run_dir) or in_checkpoint, False
    except DamagedError as damage:
        if not newest:
            raise InputError(
                f"{damage}, and no checkpoint has a copy of it. Restore it, or start again with the run's first "
                "command and another run.dir."
            ) from None
        logger.warning(f"{damage}. The copy in {newest.checkpoint.folder.name} takes its place.")
        return run_id, in_checkpoint, True


def _resumable_at(path: Path, config: Config) -> Checkpoint:
    """Return the checkpoint in `path` or, if that is a run's folder, its newest resumable one."""
    try:
        found = [named] if (named := Checkpoint.read(path)) else checkpoints_in(path)[0]
    except DamagedError as error:
        raise InputError(f"checkpoint.resume names a damaged checkpoint: {error}. Name an earlier one.") from None
    if not found:
        problem = "holds no complete checkpoint" if path.exists() else "does not exist"
        raise InputError(f"checkpoint.resume={path} {problem}. Name a run's or a checkpoint's folder, auto or never.")
    for checkpoint in found:
        if checkpoint.has_optimizer and (named or not has_decayed_too_early(read_train_state(checkpoint), config)):
            return checkpoint
    raise InputError(
        f"checkpoint.resume={path} has weights but no optimizer state (.opt files) to resume from. Name a checkpoint "
        f"that has it, or start a new optimizer with model.init_from={path}."
    )


def _checkpoint_if_unchanged(folder: Path, origin: dict[str, str]) -> list[Checkpoint]:
    try:
        checkpoint = Checkpoint.read(folder)
    except DamagedError:
        return []
    return [checkpoint] if checkpoint and checkpoint.weights_checksum == origin["weights"] else []


@dataclass(frozen=True)
class BaseWeights:
    """The weights that `model.init_from` names."""

    weights: Weights
    reference: BaseReference
    checkpoints: list[Checkpoint]
    """The checkpoints that the weights are read from, if any."""


@dataclass(frozen=True)
class Start:
    history: History
    resumed: CheckpointInfo | None
    base: BaseWeights | None
    """Set when the job starts at step 0, or trains a LoRA."""

    @property
    def state(self) -> TrainState | None:
        return self.resumed.state if self.resumed else None

    @property
    def step(self) -> int:
        """The number of steps that are already done."""
        return self.state.step if self.state else 0

    @property
    def origin(self) -> dict[str, str] | None:
        """The checkpoint that `checkpoint.resume=PATH` started this run from, now or earlier."""
        newest = self.history.newest_state
        return self.history.origin or (newest.origin if newest else None)

    @property
    def first_save(self) -> int | None:
        """The step of this run's first checkpoint, if it has one."""
        is_own = self.resumed and self.history.is_own(self.resumed.checkpoint)
        return self.state.first_save if self.state and is_own else None
