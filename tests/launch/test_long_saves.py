"""Saves that outlast the watchdog, the collectives' timeout, or the launcher's patience."""

import datetime
import signal
import sys
import time
from pathlib import Path

import pytest
from torch.distributed import distributed_c10d

from llmtrain.checkpoint import save
from llmtrain.system.rank_info import RankInfo
from llmtrain.training.recovery import watchdog
from tests.forking import command_line, outcomes_of
from tests.helpers import (
    ENDLESS,
    TINY,
    assert_same_curve,
    curve,
    descendants,
    free_port,
    patching,
    saved_steps,
    snapshot,
    started,
    torchrun,
    train,
    wait_for,
)

pytestmark = pytest.mark.slow


def with_a_slow_disk(keeps_writing):
    """Rank 0 takes longer over the weights than any limit allows, while rank 1 waits in a collective."""
    real = save.CheckpointWriter._write_model

    def slowly(self, *arguments):
        if RankInfo.from_environment().rank == 0:
            for _ in range(50 if keeps_writing else 9999):
                Path("written").write_text("x" * keeps_writing)
                time.sleep(0.1)
        return real(self, *arguments)

    def impatiently(self, _, allow=watchdog.Watchdog.allowing_slow_work):
        watchdog._SECONDS_FOR_SLOW_WORK, self._timeout = 1.5, 1.5
        for group in distributed_c10d._world.pg_map:
            distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2), group)
        return allow(self)

    save.CheckpointWriter._write_model, watchdog.Watchdog.allowing_slow_work = slowly, impatiently
    command_line([*TINY, "run.dir=run", "zero=stage2", "train.steps=1", "eval.every=0"])


@pytest.mark.parametrize("keeps_writing", [True, False])
def test_a_save_has_hung_only_when_no_rank_writes(keeps_writing):
    port = free_port()
    places = [RankInfo(rank, 2, rank, 2).environment("127.0.0.1", port) for rank in (0, 1)]
    ends = outcomes_of(with_a_slow_disk, keeps_writing, places)
    assert [status for status, _ in ends] == [0 if keeps_writing else 1] * 2, ends
    assert saved_steps("run") == [1] * keeps_writing
    assert ("has made no progress" in ends[0][1]) != keeps_writing


# The launchers' 30 seconds are one here, and the optimizer takes as many seconds to write as the file `slow` says.
SLOW_SAVES = """
import os, pathlib, time, psutil
wait = psutil.wait_procs
psutil.wait_procs = lambda processes, timeout=None, **options: wait(processes, 1, **options)
if "RANK" in os.environ:
    from llmtrain.checkpoint import save
    write = save._write_optimizer
    save._write_optimizer = lambda *arguments: (write(*arguments), time.sleep(int(pathlib.Path("slow").read_text())))[0]
"""


def signal_to_deepspeeds_starter(launcher):
    next(one for one in descendants(launcher) if "deepspeed.launcher.launch" in one.cmdline()).terminate()


def signal_to_a_rank(launcher):
    next(one for one in descendants(launcher) if "RANK" in one.environ()).send_signal(signal.SIGUSR1)


def stopped(launcher, stop, save_seconds):
    """Resume the run, and stop it after some steps."""
    Path("slow").write_text(str(save_seconds))
    steps = len(curve("run"))
    with started([*launcher, "llmtrain", *TINY, *ENDLESS, "run.dir=run"], env=patching(SLOW_SAVES)) as process:
        wait_for(lambda: Path("run/metrics.jsonl").read_text().count('"loss"') > steps + 2, process, pause=0.2)
        stop(process)
        process.communicate(timeout=120)


@pytest.mark.parametrize("name", ["deepspeed", "torchrun"])
def test_a_save_that_the_launcher_kills_loses_no_checkpoint_and_the_documented_way_saves(name):
    if name == "deepspeed":
        deepspeed = str(Path(sys.executable).with_name("deepspeed"))
        hasty = patient = [deepspeed, "--num_accelerators=2", f"--master_port={free_port()}", "--module"]
        cut_off, stop = signal_to_deepspeeds_starter, signal_to_a_rank
    else:
        hasty, patient = ([*torchrun(2), f"--shutdown-timeout={seconds}", "-m"] for seconds in (1, 3600))
        cut_off = stop = lambda launcher: launcher.terminate()
    checkpoint = train("run", *ENDLESS, "train.stop_at=3").checkpoint
    before = snapshot(checkpoint)
    stopped(hasty, cut_off, save_seconds=999)
    assert saved_steps("run") == [3]
    assert snapshot(checkpoint) == before

    stopped(patient, stop, save_seconds=2)
    steps = len(curve("run"))
    assert saved_steps("run") == [3, steps]
    train("reference", *ENDLESS, f"train.stop_at={steps}")
    assert_same_curve("run", "reference")
