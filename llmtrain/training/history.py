"""Which checkpoint a run goes on from."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from llmtrain.checkpoint.layout import Checkpoint, DamagedError, Reason, step_of
from llmtrain.checkpoint.load import checkpoints_in, find_damage, read_loop_state
from llmtrain.checkpoint.state import LoopState
from llmtrain.config.schema import Config
from llmtrain.console import warn
from llmtrain.data.order import Span
from llmtrain.errors import InputError
from llmtrain.monitor.events import read_events
from llmtrain.ranks import Ranks


@dataclass(frozen=True)
class Saved:
    """A checkpoint whose model files have been verified."""

    checkpoint: Checkpoint
    state: LoopState


@dataclass
class History:
    """Looking changes nothing on disk; `obsolete_steps` says what to move aside once the run really starts."""

    _ranks: Ranks
    _candidates: list[Checkpoint]
    """Newest first."""
    obsolete_steps: set[int] = field(default_factory=set)
    origin: dict[str, str] | None = None
    """Set when this start is the one that takes the run from `checkpoint.resume=PATH`."""
    newest: Saved | None = None
    """With or without optimizer state."""
    run_id: str = ""
    """The same for all starts in one `run.dir`."""
    skipped_by_rollbacks: list[Span] = field(default_factory=list)

    @staticmethod
    def of(config: Config, ranks: Ranks) -> "History":
        resume, run_dir = config.checkpoint.resume, Path(config.run.dir)
        new_id = ranks.from_first(lambda: secrets.token_hex(6))
        if resume == "never":
            return History(ranks, [], run_id=new_id)
        own, damaged = ranks.from_first(lambda: checkpoints_in(run_dir))
        history = History(ranks, own, {step_of(folder) or 0 for folder in damaged})
        history.run_id, origin, history.skipped_by_rollbacks = ranks.from_first(lambda: _recorded(run_dir, new_id))
        history.newest = history._newest_whole(with_optimizer=False)
        path = Path(resume).expanduser().resolve()
        if origin and not history.newest and (resume == "auto" or origin["path"] == str(path)):
            # A fork with no checkpoint of its own goes back to where it began, wherever the other run is by now.
            history._candidates = ranks.from_first(
                lambda: _still_there(Path(origin["folder"]), origin, run_dir.resolve())
            )
            history.newest = history._newest_whole(with_optimizer=False)
            if history.newest:
                history.origin = origin
                return history
        if resume != "auto":
            history._start_from(path, run_dir.resolve())
        return history

    def resume_point(self) -> Saved | None:
        """The newest checkpoint that has optimizer state, all of it whole; None to start from step 0."""
        point = self._newest_whole(with_optimizer=True)
        newest = self.newest
        # A finished run has no optimizer state by design. An unfinished one has lost it, maybe only for now.
        has_lost_it = (
            newest and newest.checkpoint.manifest.reason != Reason.FINAL and newest.checkpoint in self._candidates
        )
        if point is None and newest and has_lost_it:
            raise InputError(
                f"{newest.checkpoint.folder} cannot resume: the .opt files beside it, its optimizer state, are gone. "
                "Put them back, or start again with checkpoint.resume=never, or start a new run.dir from "
                "its weights with model.init_from."
            )
        return point

    def _newest_whole(self, *, with_optimizer: bool) -> Saved | None:
        for checkpoint in list(self._candidates):
            if with_optimizer and not self._ranks.from_first(lambda: checkpoint.has_optimizer):  # noqa: B023
                continue
            damage = (
                None if self.newest and self.newest.checkpoint == checkpoint else find_damage(checkpoint, self._ranks)
            )
            damage = damage or (find_damage(checkpoint, self._ranks, in_optimizer=True) if with_optimizer else None)
            if damage is None:
                return Saved(checkpoint, read_loop_state(checkpoint))
            if self.origin:
                raise InputError(f"checkpoint.resume names a damaged checkpoint: {damage}. Name an earlier one.")
            warn(f"Skipping the damaged checkpoint {checkpoint.folder.name}: {damage}.")
            self._candidates.remove(checkpoint)
            self.obsolete_steps.add(checkpoint.step)
        return None

    def _start_from(self, path: Path, run_dir: Path) -> None:
        """A path counts once. After that the run's own checkpoints win, so a requeued job loses nothing."""
        origin = self.newest.state.origin if self.newest else None
        if path == run_dir and self.newest:
            return
        if origin and origin["path"] == str(path):
            # The run's first checkpoint with optimizer state may still be the one that it came from.
            self._candidates += self._ranks.from_first(lambda: _still_there(Path(origin["folder"]), origin, run_dir))
            return
        named = self._ranks.from_first(lambda: _resumable_at(path))
        if origin and origin["weights"] == named.weights_checksum:
            self._candidates += [] if named in self._candidates else [named]
            return
        if self.newest and named.folder.parent != run_dir:
            raise InputError(
                f"checkpoint.resume={path} would start run.dir={run_dir}, which already holds another run. "
                "Choose a new run.name or run.dir, or set checkpoint.resume=auto to go on with that one."
            )
        self.obsolete_steps |= {checkpoint.step for checkpoint in self._candidates if checkpoint.step > named.step}
        self.origin = {"path": str(path), "folder": str(named.folder), "weights": named.weights_checksum}
        self._candidates, self.newest = [named], None
        self.newest = self._newest_whole(with_optimizer=False)


def _recorded(run_dir: Path, new_id: str) -> tuple[str, dict[str, str] | None, list[Span]]:
    """The run's id, its origin, and what its rollbacks skip."""
    events = read_events(run_dir)
    start = next((event for event in reversed(events) if event["event"] == "start"), {})
    return start.get("run_id", new_id), start.get("origin"), [e["skipped"] for e in events if e["event"] == "rollback"]


def _resumable_at(path: Path) -> Checkpoint:
    """The checkpoint in `path`, or the newest one of the run there that can resume."""
    try:
        found = [checkpoint] if (checkpoint := Checkpoint.read(path)) else checkpoints_in(path)[0]
    except DamagedError as error:
        raise InputError(f"checkpoint.resume names a damaged checkpoint: {error}. Name an earlier one.") from None
    if not found:
        problem = "holds no complete checkpoint" if path.exists() else "does not exist"
        raise InputError(f"checkpoint.resume={path} {problem}. Name a run's or a checkpoint's folder, auto or never.")
    if resumable := [checkpoint for checkpoint in found if checkpoint.has_optimizer]:
        return resumable[0]
    raise InputError(
        f"checkpoint.resume={path} has weights but no optimizer state (.opt files). Name a checkpoint that has, "
        f"or start a new optimizer with model.init_from={path}."
    )


def _still_there(folder: Path, origin: dict[str, str], run_dir: Path) -> list[Checkpoint]:
    try:
        checkpoint = Checkpoint.read(folder) if folder.parent != run_dir else None
    except DamagedError:
        return []
    return [checkpoint] if checkpoint and checkpoint.weights_checksum == origin["weights"] else []
