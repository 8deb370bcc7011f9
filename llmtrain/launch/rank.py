"""Running a job as one rank, so that a failure on any rank promptly ends them all."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING

from llmtrain.config.compose import Job
from llmtrain.console import write
from llmtrain.errors import Aborted, Failure, failure_with
from llmtrain.launch.lifeline import Hub, Lifeline, Verdict
from llmtrain.placement import rendezvous
from llmtrain.result import TrainResult
from llmtrain.training.stopping import Signals, launchers

if TYPE_CHECKING:
    from llmtrain.ranks import Ranks


def _print(failure: Failure, is_speaker: bool) -> None:
    if is_speaker:
        write(f"Error: {failure}", sys.stderr)
    else:
        time.sleep(1)  # A launcher kills the other ranks at the first exit, and one of them has yet to say why.


def run_as_rank(job: Job, *, owns_process: bool, tell: Callable[[Failure, bool], None] = _print) -> TrainResult:
    """`tell` gets the first cause of a failure, and whether this rank speaks for its node, just before the exit."""
    launchers()  # Noted before the imports, which take long enough for one to end.
    from llmtrain.ranks import join_ranks
    from llmtrain.training.job import run_job
    from llmtrain.training.rehearsal import rehearse

    work = rehearse if job.is_rehearsal else run_job
    ranks = join_ranks()
    # A launcher signals the survivors of a dead rank, and they have yet to say what happened.
    with closing(Signals()) as signals:
        if ranks.world_size == 1 or not owns_process:
            return work(job, ranks, signals)
        return _with_lifeline(partial(work, job, ranks, signals), ranks, tell)


def _with_lifeline(
    work: Callable[[], TrainResult], ranks: "Ranks", tell: Callable[[Failure, bool], None]
) -> TrainResult:
    def leave(verdict: Verdict) -> None:
        first_here = ranks.rank - ranks.place.local_rank
        speaker = first_here + (verdict.lost_rank == first_here)
        with suppress(OSError):
            tell(failure_with(verdict.status, verdict.message), ranks.rank == speaker)
        os._exit(verdict.status)  # The main thread may be stuck in a collective that will never complete.

    host = rendezvous()[0]
    port, token = ranks.from_first(lambda: Hub.start(host, ranks.world_size))
    lifeline = Lifeline(host, port, token, ranks.rank, leave)
    try:
        result = work()
    except Failure as failure:
        if not failure.is_agreed:
            lifeline.fail(failure.status, f"On rank {ranks.rank}: {failure}")
        lifeline.close(ranks.barrier)
        raise
    except KeyboardInterrupt:
        lifeline.fail(Aborted.status, str(Aborted()))
    except Exception:
        lifeline.fail(1, f"Rank {ranks.rank} failed first.\n{traceback.format_exc().rstrip()}")
    lifeline.close(ranks.barrier)
    return result
