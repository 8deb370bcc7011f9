"""Runs a job as one rank, so that a failure on any rank promptly ends them all."""

import os
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NoReturn

from llmtrain.config.compose import Job
from llmtrain.distributed.heartbeat import Cause
from llmtrain.distributed.tree import Tree
from llmtrain.errors import Aborted, Failure, failure_from_status
from llmtrain.result import TrainResult
from llmtrain.system.console import logger
from llmtrain.system.process import run_last_actions
from llmtrain.system.rank_info import RankInfo
from llmtrain.training.stopping import StopSignals, launchers

Report = Callable[[Failure, bool], object]
"""Called just before a failed job exits, with the root cause and whether this rank reports for its node."""


def _print_failure(failure: Failure, is_reporter: bool) -> None:
    if is_reporter:
        logger.error(failure)
    else:
        time.sleep(1)  # Let the reporting rank print first: a launcher kills all ranks once one exits.


def run_as_rank(job: Job, *, owns_process: bool, report: Report = _print_failure) -> TrainResult:
    launchers()  # Record the parent processes now, since one may exit during the slow imports.
    # Training's signal handlers stay until the end: a launcher signals a dead rank's peers before they report why.
    with closing(StopSignals()) as signals:
        if RankInfo.from_environment().world_size == 1:
            return _run_job(job, signals)
        from llmtrain.distributed.rendezvous import connect_ranks

        tree = connect_ranks().tree
        tree.heartbeat.announce_start()
        if owns_process:
            return _run_or_exit(lambda: _run_job(job, signals), tree, report)
        try:
            return _run_job(job, signals)
        finally:
            tree.heartbeat.announce_end()


def _run_job(job: Job, signals: StopSignals) -> TrainResult:
    from llmtrain.distributed.world import init_world

    world = init_world()
    from llmtrain.tools.check import check
    from llmtrain.training.job import run_job

    return (check if job.is_check else run_job)(job, world, signals)


def _run_or_exit(work: Callable[[], TrainResult], tree: Tree, report: Report) -> TrainResult:
    """Run `work`, and exit the process as soon as any rank fails."""
    heartbeat, rank = tree.heartbeat, tree.me.rank

    def exit_with(cause: Cause) -> NoReturn:
        run_last_actions()
        # Local rank 0 reports for its node, or local rank 1 if that is the rank that was lost.
        lost_local_rank0 = cause.lost and (cause.lost.node, cause.lost.local_rank) == (tree.me.node, 0)
        is_reporter = tree.me.local_rank in ((0, 1) if lost_local_rank0 else (0,))
        with suppress(OSError):
            report(failure_from_status(cause.status, cause.message), is_reporter)
        os._exit(cause.status)  # The main thread may be stuck in a collective that will never complete.

    def finish_together() -> None:
        heartbeat.announce_end()
        tree.main.any()
        heartbeat.on_failure = None

    heartbeat.on_failure = exit_with
    try:
        result = work()
    except Failure as failure:
        if not failure.is_on_all_ranks:
            exit_with(heartbeat.fail(Cause(failure.status, f"On rank {rank}: {failure}")))
        finish_together()
        raise
    except KeyboardInterrupt:
        exit_with(heartbeat.fail(Cause(Aborted.status, str(Aborted()))))
    except Exception:
        exit_with(heartbeat.fail(Cause(1, f"Rank {rank} failed first.\n{traceback.format_exc().rstrip()}")))
    finish_together()
    return result
