"""Runs a job's saves, in the background or not, and decides when older checkpoints may be removed."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from llmtrain.checkpoint.layout import Reason
from llmtrain.checkpoint.retention import Retention
from llmtrain.checkpoint.save import CheckpointWriter
from llmtrain.checkpoint.state import TrainState
from llmtrain.errors import Failure, first_line
from llmtrain.monitor.events import log_event, read_events
from llmtrain.system.console import logger
from llmtrain.training.recovery.divergence import DivergenceDetector
from llmtrain.training.recovery.watchdog import Watchdog
from llmtrain.training.resume.history import Start

_SLOW_DISK_BYTES_PER_SECOND = 1e8


class CheckpointManager:
    def __init__(
        self,
        writer: CheckpointWriter,
        start: Start,
        detector: DivergenceDetector,
        watchdog: Watchdog,
        *,
        checkpoint_bytes: int,
        in_background: bool,
    ) -> None:
        self._writer, self._detector, self._watchdog = writer, detector, watchdog
        self._checkpoint_bytes, self._in_background = checkpoint_bytes, in_background
        self._run_dir, self._is_rank0 = Path(writer.run.dir), writer.world.is_rank0
        self._first_save = start.first_save
        self._unverified_step = start.state.step if start.state and not start.state.is_worse else None
        """The step of the newest save, until the run has proved healthy after it. Older checkpoints stay until then."""
        self._pending: Future[None] = Future()
        self._pending.set_result(None)
        self._blocked_seconds = 0.0
        earlier_saves = read_events(self._run_dir, "save") if self._is_rank0 else []
        self._durations = [event["seconds"] for event in earlier_saves if event["optimizer"]]

    @property
    def expected_seconds(self) -> float:
        """How long a save is expected to take. Only rank 0 knows, and the others return 0."""
        guess = self._checkpoint_bytes / _SLOW_DISK_BYTES_PER_SECOND
        return max(self._durations[-5:], default=guess) if self._is_rank0 else 0.0

    @property
    def has_failed(self) -> bool:
        """Whether a background save has failed. `wait` then raises its error."""
        return self._pending.done() and self._pending.exception() is not None

    def pop_blocked_seconds(self) -> float:
        """Return how long saves have blocked training since the last call."""
        seconds, self._blocked_seconds = self._blocked_seconds, 0.0
        return seconds

    def save(self, state: TrainState, reason: Reason, *, with_optimizer: bool, is_last: bool) -> Path:
        """Collective. Save a checkpoint and return its folder. The last save never runs in the background."""
        requested_at = time.perf_counter()
        self._first_save = state.step if self._first_save is None else self._first_save
        with self._watchdog.allowing_slow_work(self.expected_seconds):
            self.wait()
            self._prune()
            in_background = self._in_background and not is_last
            self._write(replace(state, first_save=self._first_save), reason, with_optimizer, in_background)
            self._unverified_step = None if state.is_worse else state.step
            if is_last:  # No later step can verify it. After an unplanned stop, the checkpoint before it stays too.
                self._prune(suspect_from=state.step if reason.is_unplanned else None)
                self.wait()
        self._blocked_seconds += time.perf_counter() - requested_at
        return self._writer.folder(state.step)

    def prune_if_healthy(self) -> None:
        if self._unverified_step and self._detector.has_had_time_to_detect(self._unverified_step):
            self._prune()

    def wait(self) -> None:
        """Wait for the work in the background. If a save has failed, raise its error on every rank."""
        self._pending.result()

    def _write(self, state: TrainState, reason: Reason, with_optimizer: bool, in_background: bool) -> None:
        started_at = time.perf_counter()
        if not in_background:
            self.wait()
        write = self._writer.begin(state, reason, with_optimizer=with_optimizer, snapshot=in_background)
        snapshot_seconds = time.perf_counter() - started_at

        def write_and_log() -> None:
            write()
            if self._is_rank0:
                seconds = time.perf_counter() - started_at
                if with_optimizer:
                    self._durations.append(seconds)
                blocked = snapshot_seconds if in_background else seconds
                details = {"reason": reason, "optimizer": with_optimizer, "seconds": seconds, "held_seconds": blocked}
                with suppress(Failure):  # The checkpoint is complete, and the next write will report a full disk.
                    log_event(self._run_dir, "save", state.step, **details)

        if in_background:
            self._submit(write_and_log)
        else:
            write_and_log()

    def _prune(self, suspect_from: int | None = None) -> None:
        """Remove old checkpoints, but not while the newest one may have diverged."""
        if self._unverified_step and self._detector.is_healthy:
            self._unverified_step = None
            if retention := self._writer.retention:
                spike = self._detector.ignored_spike_at
                self._submit(partial(_apply_retention, retention, spike - 1 if spike else suspect_from))

    def _submit(self, action: Callable[[], None]) -> None:
        """Run `action` after the pending work. The thread is a daemon, so that a second Ctrl-C need not wait for it."""
        previous, self._pending = self._pending, Future()

        def work(future: Future[None]) -> None:
            try:
                previous.result()
                action()
                future.set_result(None)
            except Exception as error:  # `wait` raises it again in the main thread.
                future.set_exception(error)

        threading.Thread(target=work, args=[self._pending], name="llmtrain-save", daemon=True).start()

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Let a save in progress finish, and report its failure even if another error is being raised."""
        with self._watchdog.allowing_slow_work(self.expected_seconds):
            if not isinstance(error, KeyboardInterrupt) and self._pending.exception() not in (None, error):
                logger.warning(self._pending.exception())


def _apply_retention(retention: Retention, suspect_from: int | None) -> None:
    try:
        retention.apply(suspect_from)
    except OSError as error:
        logger.warning(f"Could not remove the old {error.filename}: {first_line(error)}.")
