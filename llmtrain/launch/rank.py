"""Running a job as one rank, so that a failure on any rank promptly ends them all."""

import os
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NoReturn

from llmtrain.config.compose import Job
from llmtrain.distributed.heartbeat import Cause, Member
from llmtrain.distributed.tree import Tree
from llmtrain.errors import Aborted, Failure, failure_with
from llmtrain.result import TrainResult
from llmtrain.system.log import logger
from llmtrain.system.rank_info import RankInfo
from llmtrain.training.stopping import StopSignals, launchers


def _print(failure: Failure, is_speaker: bool) -> None:
    if is_speaker:
        logger.error(failure)
    else:
        time.sleep(1)  # A launcher kills the other ranks at the first exit, and one of them has yet to say why.


def run_as_rank(job: Job, *, owns_process: bool, tell: Callable[[Failure, bool], None] = _print) -> TrainResult:
    """`tell` gets the first cause of a failure, and whether this rank speaks for its node, just before the exit."""
    launchers()  # Noted before the imports, which take long enough for one to end.
    # A launcher signals the survivors of a dead rank, and they have yet to say what happened.
    with closing(StopSignals()) as signals:
        if RankInfo.from_environment().world_size == 1:
            return _work(job, signals)
        from llmtrain.distributed.rendezvous import meet

        tree = meet().tree
        tree.heartbeat.announce_start()
        if owns_process:
            return _ending_on_any_failure(lambda: _work(job, signals), tree, tell)
        try:
            return _work(job, signals)
        finally:
            tree.heartbeat.announce_end()


def _work(job: Job, signals: StopSignals) -> TrainResult:
    from llmtrain.distributed.world import init_world

    world = init_world()
    from llmtrain.tools.check import check
    from llmtrain.training.job import run_job

    return (check if job.is_check else run_job)(job, world, signals)


def _ending_on_any_failure(
    work: Callable[[], TrainResult], tree: Tree, tell: Callable[[Failure, bool], None]
) -> TrainResult:
    heartbeat, rank = tree.heartbeat, tree.me.rank

    def leave(cause: Cause) -> NoReturn:
        with suppress(OSError):
            tell(failure_with(cause.status, cause.message), _speaks_for_its_node(tree.me, cause.lost))
        os._exit(cause.status)  # The main thread may be stuck in a collective that will never complete.

    def end_together() -> None:
        heartbeat.announce_end()
        tree.main.any()
        heartbeat.on_failure = None

    heartbeat.on_failure = leave
    try:
        result = work()
    except Failure as failure:
        if not failure.is_agreed:
            leave(heartbeat.fail(Cause(failure.status, f"On rank {rank}: {failure}")))
        end_together()
        raise
    except KeyboardInterrupt:
        leave(heartbeat.fail(Cause(Aborted.status, str(Aborted()))))
    except Exception:
        leave(heartbeat.fail(Cause(1, f"Rank {rank} failed first.\n{traceback.format_exc().rstrip()}")))
    end_together()
    return result


def _speaks_for_its_node(me: Member, lost: Member | None) -> bool:
    stands_in = me.local_rank == 1 and lost is not None and (lost.node, lost.local_rank) == (me.node, 0)
    return me.local_rank == 0 or stands_in
