"""A rank that our own launcher started: `python -m llmtrain.launch FOLDER`. It leaves the last word to the launcher."""

import sys
from pathlib import Path

from llmtrain.errors import Aborted, Failure
from llmtrain.launch.job_files import read_job, write_outcome
from llmtrain.launch.rank import run_as_rank
from llmtrain.system.cpu import keep_freed_memory
from llmtrain.system.process import collect_garbage_rarely
from llmtrain.system.rank_info import RankInfo


def main(folder: Path) -> int:
    collect_garbage_rarely()
    keep_freed_memory()
    local_rank = RankInfo.from_environment().local_rank

    def hand_over(failure: Failure, is_speaker: bool) -> None:
        write_outcome(folder, local_rank, failure)

    try:
        write_outcome(folder, local_rank, run_as_rank(read_job(folder), owns_process=True, tell=hand_over))
    except Failure as failure:
        write_outcome(folder, local_rank, failure)
        return failure.status
    except KeyboardInterrupt:
        write_outcome(folder, local_rank, Aborted())
        return Aborted.status
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
