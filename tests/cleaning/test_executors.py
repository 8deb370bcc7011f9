"""Real worker processes, kills, and Slurm against a mock `sbatch` that runs the scripts that it is given."""

import os
import signal
from pathlib import Path

import pytest

from llmtrain.cleaning.local import run_locally
from tests.cleaning.corpora import chinese, clean, edited, english, run_in_this_process, texts, write, written
from tests.helpers import LLMTRAIN, descendants, is_alive, patching, started, wait_for

pytestmark = pytest.mark.slow

SBATCH = """#!/bin/bash
grep -q 'partition=cpu$' "${@: -1}" || { echo "sbatch: error: invalid partition" >&2; exit 1; }
id=$((100 + $(ls queue/*.sh 2>/dev/null | wc -l)))
cp "${@: -1}" queue/$id.sh
echo "$@" > queue/$id.arguments
echo "Submitted batch job $id"
"""
# A task of the step in STALL waits, so that a test can kill the run at a known point.
STALL = """
import os, pathlib, time
from llmtrain.cleaning.job import Job
save = Job.save_result
def stall(job, step, task, result):
    if f"{step} {task}" == os.environ["STALL"]:
        pathlib.Path("stalled").write_text(str(os.getpid()))
        time.sleep(600)
    save(job, step, task, result)
Job.save_result = stall
"""


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """One file of two tasks, and what cleaning it in one process gives."""
    folder = tmp_path_factory.mktemp("corpus")
    distinct = [make(seed, 1000) for seed in range(35) for make in (english, chinese)]
    write(folder / "in.jsonl", [*distinct, *map(edited, distinct[::2]), *distinct[1::2], "#$%& " * 50, "The end."])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("llmtrain.cleaning.local.run_locally", run_in_this_process)
        assert clean(folder / "in.jsonl", output=folder / "out") == 0
    assert texts(folder / "out") == [*distinct, "The end."] and len(list(folder.glob("out/*.gz"))) == 2
    return folder / "in.jsonl", written(folder / "out")


def test_a_run_that_is_killed_twice_leaves_no_process_and_resumes_to_the_same_bytes(corpus, capsys):
    command = [*LLMTRAIN, "clean", str(corpus[0]), "--output=out", "--workers=2"]
    for place in ("filter 1", "write 1"):
        Path("stalled").write_text("")
        with started(command, patching(STALL) | {"STALL": place}) as process:
            done = Path(f"out/.llmtrain-clean/logs/{place.split()[0]}/completions/00000")
            wait_for(lambda: Path("stalled").read_text() and done.exists(), process)  # noqa: B023
            family = descendants(process)
            if place == "filter 1":
                process.kill()
            else:
                os.kill(int(Path("stalled").read_text()), signal.SIGKILL)
                assert process.wait(60) == 1 and "A worker was killed" in process.stdout.read()
            wait_for(lambda: not any(map(is_alive, family)))  # noqa: B023
    assert clean(corpus[0], "--workers=1") == 0
    progress = capsys.readouterr().err
    assert "Writing (resumed at 50%)" in progress and "Filtering" not in progress
    assert written("out") == corpus[1]


def test_a_failed_write_is_reported_and_resumed(corpus, monkeypatch, capsys):
    def with_a_blocked_file(job, workers):
        job.work("passed/00001.zst").mkdir()
        run_locally(job, workers)

    with monkeypatch.context() as patch:
        patch.setattr("llmtrain.cleaning.local.run_locally", with_a_blocked_file)
        assert clean(corpus[0]) == 1
    assert "Cannot write" in capsys.readouterr().err
    Path("out/.llmtrain-clean/work/passed/00001.zst").rmdir()
    assert clean(corpus[0], "--workers=3") == 0
    assert written("out") == corpus[1]


def test_slurm_runs_the_same_job_as_a_chain_of_arrays(corpus, monkeypatch, capsys):
    Path("queue").mkdir()
    Path("bin").mkdir()
    mocks = {"sbatch": SBATCH, "scontrol": "#!/bin/sh\necho node", "squeue": "#!/bin/sh\ncat queue/waiting"}
    for name, script in mocks.items():
        Path("bin", name).write_text(script)
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    monkeypatch.setattr("llmtrain.cleaning.slurm._MAX_ARRAY_SIZE", 2)  # Each array task starts an interpreter.
    arguments, output = [corpus[0], "--slurm", "cpu", "--sbatch", "account=lab", "--workers", "5"], "my out"

    assert clean(corpus[0], "--slurm", "gpu", output=output) == 2
    assert clean(*arguments, output=output) == 0
    Path("queue/waiting").write_text("104\n105\n")
    assert clean(*arguments, output=output) == 2
    assert "scancel 104 105" in capsys.readouterr().err

    scripts = sorted(Path("queue").glob("*.sh"))
    for before, script in zip([None, *scripts], scripts, strict=False):
        assert not before or f"--dependency=afterok:{before.stem} " in script.with_suffix(".arguments").read_text()
        text = script.read_text()
        assert "#SBATCH --account=lab\n" in text and "--qos" not in text
        last, limit = text.partition("--array=0-")[2].split()[0].split("%")
        assert limit == "5"
        for task in range(int(last) + 1):
            place = {"SLURM_ARRAY_TASK_ID": str(task), "SLURM_NODELIST": "node"}
            with started(["bash", str(script.absolute())], place, cwd="/") as process:
                log = process.communicate(timeout=120)[0]
                assert process.returncode == 0, log
    assert written(output) == corpus[1]
    assert clean(*arguments, output=output) == 0
    assert "Kept 71 of 142 documents" in capsys.readouterr().out and len(list(Path("queue").glob("*.sh"))) == 6
