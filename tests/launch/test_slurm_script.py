"""The script's decisions, with stand-ins for Slurm's commands."""

import os
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def run_script(srun, state="RUNNING", minutes_left=60):
    """Whether it requeued, and srun's arguments."""
    end = (datetime.now() + timedelta(minutes=minutes_left)).isoformat(timespec="seconds")
    commands = {
        "srun": f'echo "$@" > arguments; {srun}',
        "squeue": f'[ "$5" = %T ] && echo {state} || echo {end}',
        "scontrol": 'echo "$@" > requeued',
    }
    Path("bin").mkdir(exist_ok=True)
    for name, body in commands.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    Path("requeued").unlink(missing_ok=True)
    environment = {"PATH": f"bin:{os.environ['PATH']}", "PYTHON": sys.executable, "SLURM_JOB_ID": "7"}
    subprocess.run([ROOT / "scripts/slurm.sbatch", "run.dir=my run"], env=os.environ | environment, check=False)
    return Path("requeued").exists(), Path("arguments").read_text()


def test_it_requeues_at_the_limit_but_not_when_done_refused_or_cancelled():
    requeued, arguments = run_script("exit 143")
    assert requeued
    assert 59 < float(arguments.partition("train.max_minutes=")[2]) < 60
    assert run_script("kill $PPID; exit 143", "COMPLETING", minutes_left=-1)[0]
    for srun, state in (
        ("exit 0", "RUNNING"),
        ("exit 2", "RUNNING"),
        ("kill $PPID; exit 143", "RUNNING"),
        ("exit 143", "COMPLETING"),
    ):
        assert not run_script(srun, state)[0]


def test_it_gives_up_after_three_crashes_without_a_new_checkpoint():
    saves = "mkdir -p 'my run/job_7_ckpt_5'; touch 'my run/job_7_ckpt_5/x-5.success'; exit 1"
    assert [run_script(srun)[0] for srun in ("exit 1", "exit 1", saves, "exit 1", "exit 1")] == [True] * 4 + [False]
