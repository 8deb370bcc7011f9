"""A run's saves: in the background or not, how long they take, and when older checkpoints may go."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from llmtrain.checkpoint.layout import Reason
from llmtrain.checkpoint.retention import Retention
from llmtrain.checkpoint.save import CheckpointWriter
from llmtrain.checkpoint.state import TrainState
from llmtrain.distributed.world import World
from llmtrain.errors import Failure, first_line
from llmtrain.monitor.events import log_event, read_events
from llmtrain.sizing.disk import CheckpointSize
from llmtrain.sizing.memory import may_save_in_background, snapshot_bytes
from llmtrain.system.hardware import host_memory
from llmtrain.system.log import logger
from llmtrain.training.recovery.divergence import DivergenceDetector
from llmtrain.training.recovery.watchdog import Watchdog
from llmtrain.training.resolve.run import ResolvedRun

_SLOW_DISK_BYTES_A_SECOND = 1e8


class CheckpointManager:
    def __init__(
        self,
        setup: ResolvedRun,
        world: World,
        saver: CheckpointWriter,
        detector: DivergenceDetector,
        watchdog: Watchdog,
    ) -> None:
        config = setup.config
        self._config, self._world, self._saver, self._detector = config, world, saver, detector
        self._size = CheckpointSize.of(setup.model, config)
        self._run_dir, self._watchdog = Path(config.run.dir), watchdog
        self._job: Future[None] = Future()
        self._job.set_result(None)
        self._in_background: bool | None = None
        start = setup.start
        self._unproven = start.state.step if start and not start.state.is_worse else None
        """The newest save's step, while older checkpoints wait to see that the run is healthy after it.

        They may still be waiting from before a resume.
        """
        self._held = 0.0
        self.first_step = start.state.first_save if start and setup.history.is_own(start.checkpoint) else None
        """Of the run's first checkpoint."""
        earlier = read_events(self._run_dir, "save") if world.is_rank0 else []
        self._seconds = [event["seconds"] for event in earlier if event["optimizer"]]

    @property
    def expected_seconds(self) -> float:
        """Of a save. Only the first rank knows; the others say 0."""
        guess = (self._size.model + self._size.optimizer) / _SLOW_DISK_BYTES_A_SECOND
        return max(self._seconds[-5:], default=guess) if self._world.is_rank0 else 0.0

    @property
    def has_failed(self) -> bool:
        """`wait` says why."""
        return self._job.done() and self._job.exception() is not None

    def take_held_seconds(self) -> float:
        """How long saves have held training up since the last call."""
        held, self._held = self._held, 0.0
        return held

    def save(self, state: TrainState, reason: Reason, *, with_optimizer: bool, is_last: bool) -> Path:
        """Collective. Returns the checkpoint's folder. The last save has nothing to run beside, so it is streamed."""
        asked_at = time.perf_counter()
        self.wait()
        self._let_older_go()
        start = time.perf_counter()
        in_background = not is_last and self._fits_in_background()
        if not in_background:
            self.wait()
        write = self._saver.begin(state, reason, with_optimizer=with_optimizer, copies=in_background)
        copied_at = time.perf_counter()

        def finish() -> None:
            write()
            if self._world.is_rank0:
                seconds = time.perf_counter() - start
                self._seconds += [seconds] * with_optimizer
                held = copied_at - start if in_background else seconds
                details = {"reason": reason, "optimizer": with_optimizer, "seconds": seconds, "held_seconds": held}
                with suppress(Failure):  # The checkpoint stands, and a full disk will soon be heard of.
                    log_event(self._run_dir, "save", state.step, **details)

        if in_background:
            self._then(finish)
        else:
            finish()
        self._unproven, self.first_step = None if state.is_worse else state.step, state.first_save
        if is_last:  # No later step vouches for it. An interruption, which nobody chose, keeps the one before too.
            self._let_older_go(doubtful_from=state.step if reason.is_unplanned else None)
            self.wait()
        self._held += time.perf_counter() - asked_at
        return self._saver.folder(state.step)

    def tend(self) -> None:
        if self._unproven and self._detector.checked_through > self._unproven + self._config.divergence.patience:
            self._let_older_go()

    def wait(self) -> None:
        """Raises the failure of a save in the background, on every rank."""
        self._job.result()

    def _let_older_go(self, doubtful_from: int | None = None) -> None:
        """A state that may have diverged never displaces a good checkpoint."""
        if self._unproven and self._detector.is_calm:
            self._unproven = None
            if retention := self._saver.retention:
                spike = self._detector.unmended_since
                self._then(partial(self._apply_retention, retention, spike - 1 if spike else doubtful_from))

    def _apply_retention(self, retention: Retention, doubtful_from: int | None) -> None:
        try:
            retention.apply(doubtful_from)
        except OSError as error:
            logger.warning(f"Could not remove the old {error.filename}: {first_line(error)}.")

    def _fits_in_background(self) -> bool:
        """Settled once, since the copy's memory is kept."""
        if self._in_background is None:
            wanted, place = self._config.checkpoint.background, self._world.info
            on_this_node = snapshot_bytes(self._size, place.world_size, place.local_size)
            if place.rank != place.local_rank:  # Only the first rank copies the weights, and it is on another node.
                on_this_node -= self._size.model
            is_tight = wanted == "auto" and 2 * on_this_node > host_memory().available
            is_allowed = may_save_in_background(self._config, self._world.device)
            self._in_background = is_allowed and not self._world.any(is_tight)[0]
            if is_allowed and not self._in_background:
                logger.warning("Host memory has no room for a copy of the checkpoint, so training waits for each save.")
        return self._in_background

    def _then(self, action: Callable[[], None]) -> None:
        """After the job before. The thread is a daemon, so that a second Ctrl-C need not wait for it."""
        before, self._job = self._job, Future()

        def work(job: Future[None]) -> None:
            try:
                before.result()
                action()
                job.set_result(None)
            except Exception as error:  # It is raised again in the main thread.
                job.set_exception(error)

        threading.Thread(target=work, args=[self._job], name="llmtrain-save", daemon=True).start()

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """A save under way is let finish, and its failure is not lost behind another."""
        with self._watchdog.allowing_slow_work(self.expected_seconds):
            if not isinstance(error, KeyboardInterrupt) and self._job.exception() not in (None, error):
                logger.warning(str(self._job.exception()))
