"""A rank that our launcher started. It reads its job from a folder and writes its outcome there, printing no error."""

import pickle
import sys
from pathlib import Path

from llmtrain.errors import Aborted, Failure, failure_from_status
from llmtrain.launch.local import JOB_FILE, OUTCOME_FILE
from llmtrain.launch.rank import run_as_rank
from llmtrain.result import TrainResult
from llmtrain.storage.files import write_atomically
from llmtrain.system.cpu import keep_freed_memory
from llmtrain.system.process import collect_garbage_rarely
from llmtrain.system.rank_info import RankInfo


def main(folder: Path) -> int:
    collect_garbage_rarely()
    keep_freed_memory()
    file = folder / OUTCOME_FILE.format(RankInfo.from_environment().local_rank)

    def write_outcome(outcome: TrainResult | Failure) -> int:
        write_atomically(file, pickle.dumps(outcome))
        return outcome.status if isinstance(outcome, Failure) else 0

    try:
        job = pickle.loads((folder / JOB_FILE).read_bytes())
        return write_outcome(run_as_rank(job, owns_process=True, report=lambda failure, _: write_outcome(failure)))
    except Failure as failure:  # A subclass might need torch to unpickle, which the launcher does not import.
        return write_outcome(failure_from_status(failure.status, str(failure)))
    except KeyboardInterrupt:
        return write_outcome(Aborted())


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
