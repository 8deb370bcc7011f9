"""Runs a job on this machine, with datatrove's local executor.

That executor prints its logs, waits for ever for a worker that was killed, and leaves its processes behind when it is
killed itself. So it runs in a process group of its own, which logs to a file and ends when the command does.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from llmtrain.cleaning.job import Job, log_folder
from llmtrain.errors import Failure, failure_from_status, first_line
from llmtrain.storage.files import safe_glob
from llmtrain.system.console import progress_logger

_TITLES = {
    "read": "Reading",
    "filter": "Filtering and hashing",
    "match": "Matching hashes",
    "choose": "Choosing the copies to keep",
    "write": "Writing",
    "finish": "Writing the report",
}
_KILLED = "A worker was killed. If memory ran out, use fewer with --workers N. Run the same command again to resume."


def run_locally(job: Job, workers: int) -> None:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", __name__, str(job.output), str(workers)]
    log_folder(job.output).mkdir(exist_ok=True)
    completions = {step: log_folder(job.output) / step / "completions" for step in job.steps}
    done_before = {step: len(safe_glob(folder, "*")) for step, folder in completions.items()}
    with (
        (log_folder(job.output) / "executor.log").open("ab") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment, start_new_session=True
        ) as process,
    ):
        try:
            for step, tasks in job.steps.items():
                _show_progress(process, _TITLES[step], completions[step], done_before[step], tasks)
            process.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            assert process.stdout
            if reported := process.stdout.readline():
                raise failure_from_status(*json.loads(reported))
            raise Failure(f"{_KILLED} The log is {log.name}.")


def _show_progress(process: subprocess.Popen[bytes], title: str, completions: Path, done: int, tasks: int) -> None:
    """Return when the step is complete or the process has ended. Show a bar on a terminal, or else log each tenth."""
    if done == tasks or process.returncode:
        return
    with tqdm(desc=title, total=tasks, initial=done, unit="task", leave=False, disable=None) as bar:
        if bar.disable:
            progress_logger.info(f"{title} (resumed at {done / tasks:.0%})" if done else title)
        while done < tasks and process.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(min(0.2 + tasks / 1000, 2))
            before, done = done, len(safe_glob(completions, "*"))
            bar.update(done - before)
            if bar.disable and done < tasks and 10 * done // tasks > 10 * before // tasks:
                progress_logger.info(f"  {done / tasks:.0%}")


def _run_steps(output: Path, workers: int) -> None:
    from datatrove.executor.local import LocalPipelineExecutor

    from llmtrain.cleaning.stages.duplicates import data_folder
    from llmtrain.cleaning.steps import pipeline

    for step, tasks in Job.load(output).steps.items():
        logs = data_folder(log_folder(output) / step)
        LocalPipelineExecutor(pipeline(output, step), tasks, min(workers, tasks), logs, start_method="fork").run()


def _serve(output: Path, workers: int) -> None:
    replies = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints goes to the log.

    def end(failure: Failure) -> None:
        with suppress(OSError):
            os.write(replies, json.dumps([failure.status, str(failure)[:4000]]).encode() + b"\n")
        os.killpg(0, signal.SIGKILL)

    def end_with_the_command() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    def end_if_a_worker_died() -> None:
        # The pool's own thread forks only to replace a dead worker, whose task would never be run again.
        if threading.current_thread() is not threading.main_thread():
            end(Failure(_KILLED))

    threading.Thread(target=end_with_the_command, daemon=True).start()
    os.register_at_fork(before=end_if_a_worker_died)
    try:
        _run_steps(output, workers)
    except Failure as failure:
        end(failure)
    except Exception as error:
        with suppress(OSError):
            traceback.print_exc()
        end(Failure(f"Cleaning failed: {first_line(error)}. The logs are in {log_folder(output)}."))
    os._exit(0)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
