"""Ends a job that hangs, and prints each rank's stack."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from llmtrain.distributed.groups import without_timeouts
from llmtrain.distributed.rendezvous import connect_ranks
from llmtrain.system.console import logger
from llmtrain.system.process import run_last_actions
from llmtrain.system.rank_info import RankInfo

Item = TypeVar("Item")

_TICK_SECONDS = 0.5
_TIMEOUT_IN_STEP_TIMES = 10
_SECONDS_FOR_SLOW_WORK = 3600.0


class Watchdog:
    """The watchdog counts ticks instead of reading the clock, so that a suspended job is not taken for a hung one."""

    def __init__(self, minutes: float, run_dir: Path, rank: int) -> None:
        self._min_timeout, self._run_dir, self._rank = 60 * minutes, run_dir, rank
        self._timeout = self._min_timeout + _SECONDS_FOR_SLOW_WORK  # For loading and compiling.
        self._extra_time = self._waited = 0.0
        self._closed = threading.Event()
        self._heartbeat = connect_ranks().tree.heartbeat if RankInfo.from_environment().world_size > 1 else None
        self._owner = threading.current_thread()
        self._written: dict[int | None, int] = {}
        self._progress_heard = 0
        if minutes:
            threading.Thread(target=self._watch, name="llmtrain-watchdog", daemon=True).start()

    def tracking(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield the items, and count each as progress."""
        for item in items:
            yield item
            self._waited = 0.0

    def step_finished(self) -> None:
        self._timeout, self._waited = max(self._min_timeout, _TIMEOUT_IN_STEP_TIMES * self._waited), 0.0

    @contextmanager
    def allowing_slow_work(self, expected_seconds: float = 0.0) -> Iterator[None]:
        """Extend the timeout for a save, and restart it whenever any rank writes to disk."""
        self._extra_time = _SECONDS_FOR_SLOW_WORK + 10 * expected_seconds
        try:
            with without_timeouts():  # Ranks wait in collectives for those that write.
                yield
        finally:
            self._extra_time = self._waited = 0.0

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            self._waited += _TICK_SECONDS
            if self._extra_time and self._any_rank_has_written():
                self._waited = 0.0
            if self._waited > self._timeout + self._extra_time:
                self._end_the_job()

    def _any_rank_has_written(self) -> bool:
        """Whether any rank has written to disk since the last call."""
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
        # Write in a thread, since the file system may be what hangs.
        threading.Thread(target=path.write_text, args=[stacks], daemon=True).start()
        run_last_actions()
        # Our exit ends the other ranks, so give them time to time out too and print their stacks.
        time.sleep(min(2 + _TIMEOUT_IN_STEP_TIMES * _TICK_SECONDS + self._timeout / 10, 60))
        os._exit(1)


def _bytes_written(thread: threading.Thread) -> int:
    """Read the kernel's counter, which works even while the file system hangs."""
    with suppress(OSError):
        return int(Path(f"/proc/self/task/{thread.native_id}/io").read_text().partition("wchar:")[2].split()[0])
    return 0
