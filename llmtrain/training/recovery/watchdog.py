"""Ending a job that hangs, with each rank's stack."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmtrain.distributed.groups import without_timeouts
from llmtrain.distributed.rendezvous import meet
from llmtrain.system.log import logger
from llmtrain.system.rank_info import RankInfo

_TICK_SECONDS = 0.5
_STEPS_OF_PATIENCE = 10
_SECONDS_FOR_SLOW_WORK = 3600.0


class Watchdog:
    """It counts its own ticks rather than the clock's, so a job that was suspended has not hung."""

    def __init__(self, minutes: float, run_dir: Path, rank: int) -> None:
        self._least, self._run_dir, self._rank = 60 * minutes, run_dir, rank
        self._limit = self._least + _SECONDS_FOR_SLOW_WORK  # Loading and the first step, which compiles.
        self._extra = self._waited = 0.0
        self._closed = threading.Event()
        self._heartbeat = meet().tree.heartbeat if RankInfo.from_environment().world_size > 1 else None
        self._owner = threading.current_thread()
        self._written: dict[int | None, int] = {}
        self._progress_heard = 0
        if minutes:
            threading.Thread(target=self._watch, name="llmtrain-watchdog", daemon=True).start()

    def note_progress(self) -> None:
        self._waited = 0.0

    def note_step(self) -> None:
        self._limit, self._waited = max(self._least, _STEPS_OF_PATIENCE * self._waited), 0.0

    @contextmanager
    def allowing_slow_work(self, expected_seconds: float = 0.0) -> Iterator[None]:
        """For a save. It has hung only when no rank has written anything for that long, however long it takes."""
        self._extra = _SECONDS_FOR_SLOW_WORK + 10 * expected_seconds
        try:
            with without_timeouts():  # Ranks wait in collectives for those that write.
                yield
        finally:
            self._extra = self._waited = 0.0

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            self._waited += _TICK_SECONDS
            if self._extra and self._any_rank_has_written():
                self._waited = 0.0
            if self._waited > self._limit + self._extra:
                self._end_the_job()

    def _any_rank_has_written(self) -> bool:
        """Since the last call."""
        writers = [
            thread for thread in threading.enumerate() if thread is self._owner or thread.name == "llmtrain-save"
        ]
        before, self._written = self._written, {thread.native_id: _bytes_written(thread) for thread in writers}
        if not self._heartbeat:
            return self._written != before
        if self._written != before:
            self._heartbeat.announce_progress()
        heard, self._progress_heard = self._progress_heard, self._heartbeat.progress
        return self._progress_heard != heard

    def _end_the_job(self) -> None:
        path = self._run_dir / f"hang.rank-{self._rank}.txt"
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = "".join(
            f"\nThread {names.get(thread, thread)}:\n{''.join(traceback.format_stack(frame))}"
            for thread, frame in sys._current_frames().items()
            if thread != threading.get_ident()
        )
        logger.error(
            f"Rank {self._rank} has made no progress for {self._waited:.0f} seconds (run.hang_minutes), so the "
            f"job ends. The same command resumes it. The rank's stacks, also in {path}:{stacks}"
        )
        # In a thread, since the file system may be what hangs.
        threading.Thread(target=path.write_text, args=[stacks], daemon=True).start()
        # Our exit ends the others, which have yet to show theirs and may have counted a tick more in the last step.
        time.sleep(min(2 + _STEPS_OF_PATIENCE * _TICK_SECONDS + self._limit / 10, 60))
        os._exit(1)


def _bytes_written(thread: threading.Thread) -> int:
    """By the kernel's count, which can be read while the file system hangs."""
    with suppress(OSError):
        return int(Path(f"/proc/self/task/{thread.native_id}/io").read_text().partition("wchar:")[2].split()[0])
    return 0
