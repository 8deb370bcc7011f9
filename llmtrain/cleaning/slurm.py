"""Submits a job's steps to Slurm with datatrove's executor, as job arrays that each wait for the one before."""

import math
import shlex
import subprocess
import sys
from typing import Any

from datatrove.executor.slurm import SlurmPipelineExecutor
from datatrove.utils.logging import logger as datatrove_logger

from llmtrain.cleaning.folder import note_slurm_job
from llmtrain.cleaning.job import Job, log_folder
from llmtrain.cleaning.stages.duplicates import data_folder
from llmtrain.cleaning.steps import pipeline
from llmtrain.errors import InputError

_MAX_ARRAY_SIZE = 1000  # Slurm's default limit.
_DEFAULTS = {"time": "12:00:00", "mem-per-cpu": "3G", "kill-on-invalid-dep": "yes"}


class _Executor(SlurmPipelineExecutor):
    def get_launch_file_contents(self, sbatch_args: dict[str, Any], run_script: str) -> str:
        """Run this same Python, and quote the paths. datatrove's script needs its tools on PATH, and quotes nothing."""
        if "mem" in sbatch_args:  # Slurm refuses the two together.
            del sbatch_args["mem-per-cpu"]
        quoted = {key: f'"{value}"' if " " in str(value) else value for key, value in sbatch_args.items()}
        pickled = self.logging_dir.resolve_paths("executor.pik")
        command = shlex.join([sys.executable, "-P", "-m", "datatrove.tools.launch_pickled_pipeline", pickled])
        return super().get_launch_file_contents(quoted, command)

    def launch_merge_stats(self) -> None:
        """The report has the statistics, so this job would only wait in the queue."""


def submit(job: Job, partition: str, sbatch_options: dict[str, str], workers: int | None) -> list[str]:
    """Submit the tasks that are not complete, and return the ids of their jobs."""
    datatrove_logger.remove()
    ids: list[str] = []
    for step, tasks in job.steps.items():
        executor = _Executor(
            pipeline(job.output, step),
            tasks,
            time=_DEFAULTS["time"],
            partition=partition,
            workers=workers or -1,
            job_name=f"llmtrain-clean-{step}",
            qos=None,
            sbatch_args=_DEFAULTS | sbatch_options,
            depends_job_id=ids[-1] if ids else None,
            logging_dir=data_folder(log_folder(job.output) / step),
            tasks_per_job=math.ceil(tasks / _MAX_ARRAY_SIZE),
        )
        try:
            executor.launch_job()
        except subprocess.CalledProcessError:
            raise InputError("sbatch refused the job, as it says above. Check --slurm and --sbatch.") from None
        if executor.job_id != -1:
            ids.append(executor.job_id)
            note_slurm_job(job.output, executor.job_id)
    return ids
