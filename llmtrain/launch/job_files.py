"""The files through which our launcher gives its ranks their job and gets their outcome."""

import json
from pathlib import Path

from llmtrain.config.compose import Job
from llmtrain.config.validation import parse_config
from llmtrain.errors import Failure, failure_with
from llmtrain.result import TrainResult
from llmtrain.storage.files import write_atomically

JOB_FILE = "job.json"


def read_job(folder: Path) -> Job:
    plain = json.loads((folder / JOB_FILE).read_text())
    return Job(**plain | {"config": parse_config(plain["config"])})


def write_outcome(folder: Path, local_rank: int, outcome: TrainResult | Failure) -> None:
    plain = {"status": outcome.status, "message": str(outcome)} if isinstance(outcome, Failure) else vars(outcome)
    write_atomically(folder / f"{local_rank}.json", json.dumps(plain, default=str).encode())


def read_outcome(folder: Path, local_rank: int) -> TrainResult | Failure | None:
    if not (file := folder / f"{local_rank}.json").exists():
        return None
    plain = json.loads(file.read_text())
    return (
        failure_with(**plain) if "status" in plain else TrainResult(**plain | {"checkpoint": Path(plain["checkpoint"])})
    )
