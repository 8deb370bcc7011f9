"""Stops, locks, hangs, saves in the background, and faults."""

import errno
import json
import os
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from llmtrain import InputError
from llmtrain.checkpoint import save
from llmtrain.cli import main
from llmtrain.distributed.world import World
from llmtrain.errors import Failure
from llmtrain.monitor.events import read_events
from llmtrain.run_dir import lock
from llmtrain.sizing import disk
from llmtrain.system.rank_info import RankInfo
from llmtrain.tools.inspect import inspect_run
from llmtrain.training import stopping, summary
from llmtrain.training.loop import Trainer
from tests.helpers import (
    ROOT,
    TINY,
    assert_identical_runs,
    curve,
    exhaustive,
    patching,
    run_cli,
    saved_steps,
    train,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def before_step(monkeypatch):
    def arrange(actions):
        real = Trainer.train_step
        monkeypatch.setattr(Trainer, "train_step", lambda run, step: (actions.get(step, int)(), real(run, step))[1])

    return arrange


def test_stop_file_saves_exits_0_and_is_removed(before_step):
    train("whole")
    before_step({4: Path("run/STOP").touch})
    assert main([*TINY, "run.dir=run"]) == 0
    assert saved_steps("run") == [4]
    assert not Path("run/STOP").exists()
    train("run")
    assert_identical_runs("run", "whole")


@pytest.mark.parametrize(("save_seconds", "last_step"), [(0, 9), (150, 4)])
def test_time_limit_leaves_room_for_a_save_as_long_as_earlier_ones(monkeypatch, before_step, save_seconds, last_step):
    train("run", "train.steps=99", "train.stop_at=1")
    events = Path("run/events.jsonl")
    events.write_text(
        events.read_text() + json.dumps(read_events(Path("run"), "save")[0] | {"seconds": save_seconds}) + "\n"
    )
    clock = [time.time()]
    monkeypatch.setattr(stopping, "time", SimpleNamespace(time=lambda: clock[0], monotonic=time.monotonic))
    before_step(dict.fromkeys(range(99), lambda: clock.append(clock.pop() + 60)))
    assert main([*TINY, "run.dir=run", "train.steps=99", "train.max_minutes=8.5"]) == 143
    assert saved_steps("run")[-1] == last_step


def test_training_goes_on_while_a_save_is_written_from_its_own_copy(monkeypatch, before_step):
    train("blocking", "checkpoint.every=5", "checkpoint.background=false")
    real, may_write = save._write_optimizer, threading.Event()
    monkeypatch.setattr(save, "_write_optimizer", lambda *arguments: may_write.wait(60) and real(*arguments))
    before_step({9: may_write.set})
    train("background", "checkpoint.every=5")
    for pattern in ("*_5/*.pt", "*.opt"):
        assert next(Path("background").glob(pattern)).read_bytes() == next(Path("blocking").glob(pattern)).read_bytes()


def test_failure_in_the_background_ends_the_run_and_leaves_earlier_checkpoints(monkeypatch):
    real = save._write_optimizer

    def filling(path, *arguments):
        if "-6." in path.name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(path, *arguments)

    monkeypatch.setattr(save, "_write_optimizer", filling)
    with pytest.raises(Failure, match="Could not save step 6 in run: No space left.*Make room"):
        train("run", "checkpoint.every=3", "checkpoint.keep=1", "train.steps=100")
    assert saved_steps("run") == [3]
    assert len(curve("run")) <= 9
    assert not list(Path("run").glob(".*"))


def test_a_slow_rank_and_a_long_tokenisation_break_nothing():
    patched = patching(
        "import os\n"
        "if 'LOCAL_RANK' in os.environ:\n"
        "    import datetime, time\n"
        "    from llmtrain import ranks\n"
        "    from llmtrain.checkpoint import save\n"
        "    from llmtrain.data.prepare.converter import Converter\n"
        "    ranks._DEVICE_TIMEOUT = datetime.timedelta(seconds=6)\n"
        "    slow = lambda real, seconds: lambda *a: time.sleep(seconds) or real(*a)\n"
        "    Converter.convert = slow(Converter.convert, 7)\n"
        "    save._write_optimizer = slow(save._write_optimizer, 0.5 * int(os.environ['RANK']))\n"
    )
    settings = ["run.dir=run", "run.devices=2", "checkpoint.every=4", "data.cache_dir=cache", "run.hang_minutes=0.05"]
    result = run_cli(*TINY, *settings, env=patched)
    assert result.returncode == 0, result.stderr
    assert [one.state for one in inspect_run(Path("run"))] == ["whole", "whole", "weights only"]


def test_disk_too_small_for_one_checkpoint_is_refused_and_for_all_is_warned_of(monkeypatch, capsys):
    monkeypatch.setattr(disk, "room_for_checkpoints", lambda _: 2_000_000)
    with pytest.raises(InputError, match="One checkpoint takes .* larger disk"):
        train("run", "model.num_layers=4", "checkpoint.every=2")
    train("run", "checkpoint.every=2")
    assert "checkpoint.keep_optimizer" in capsys.readouterr().err


@pytest.fixture
def taken_at_each_save(monkeypatch):
    real, taken = save._publish, []

    def measuring(*arguments):
        real(*arguments)
        taken.append(sum(file.stat().st_size for pattern in ("*/*.pt", "*.opt") for file in Path("run").glob(pattern)))

    monkeypatch.setattr(save, "_publish", measuring)
    return taken


def forecast_of_the_disk(settings, capsys):
    main(["plan", *TINY, *settings, "--json"])
    return json.loads(capsys.readouterr().out)["checkpoint_bytes"]["most_on_disk"]


@pytest.mark.parametrize("keeping", ["checkpoint.keep=2 checkpoint.keep_optimizer=1", "checkpoint.milestones=[3]"])
def test_forecast_of_the_disk_is_the_most_that_a_run_takes(taken_at_each_save, capsys, keeping):
    settings = ["checkpoint.every=2", "checkpoint.every_minutes=0", *keeping.split()]
    plan = forecast_of_the_disk(settings, capsys)
    train("run", *settings)
    assert max(taken_at_each_save) == pytest.approx(plan, rel=0.03)


def test_run_that_dies_right_after_each_save_stays_within_the_forecast(taken_at_each_save, capsys, before_step):
    settings = ["checkpoint.every=2", "checkpoint.every_minutes=0", "checkpoint.keep=1", "checkpoint.keep_optimizer=1"]
    plan, deaths = forecast_of_the_disk(settings, capsys), {}
    before_step(deaths)
    for step in (3, 5, 7, 9):
        deaths[step] = lambda: 1 / 0
        with pytest.raises(ZeroDivisionError):
            train("run", *settings)
        deaths.clear()
    assert saved_steps("run") == [6, 8]
    assert max(taken_at_each_save) == pytest.approx(plan, rel=0.03)


def test_keeping_fewer_on_a_resume_makes_room_before_the_next_save(taken_at_each_save):
    train("run", "checkpoint.every=2", "train.stop_at=6")
    train("run", "checkpoint.every=2", "train.stop_at=8", "checkpoint.keep=1")
    assert taken_at_each_save[-1] == pytest.approx(taken_at_each_save[1], rel=0.03)


@pytest.fixture
def on_other_hosts(monkeypatch):
    """Where the kernel's lock holds nobody out."""
    monkeypatch.setattr(lock.FolderLock, "_try_kernel_lock", lambda _: True)
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 1)
    Path("run").mkdir()


def test_live_job_on_another_host_keeps_a_second_out_and_a_dead_one_does_not(on_other_hosts):
    with closing(lock.FolderLock(Path("run"))) as first:
        first.acquire()
        with pytest.raises(InputError, match=f"Another job is running in run.dir=run, as process {os.getpid()} on"):
            train("run")
        left_behind = Path("run/.lock").read_bytes().replace(b"host=", b"host=another-")
    Path("run/.lock").write_bytes(left_behind)
    assert train("run").finished
    assert not Path("run/.lock").exists()


def test_job_that_was_taken_for_dead_publishes_nothing(on_other_hosts, before_step):
    def take_over():
        Path("run/new").write_text('{"token": "theirs"}')
        Path("run/new").replace("run/.lock")

    before_step({10: take_over})
    with pytest.raises(Failure, match="taken over"):
        train("run")
    assert saved_steps("run") == []
    assert "theirs" in Path("run/.lock").read_text()


def test_watchdog_allows_for_a_slow_first_step_and_save_and_ends_a_hang_with_each_ranks_stack():
    patched = patching(
        "import os, time\n"
        "if 'RANK' in os.environ:\n"  # The ranks' clocks are out of phase: only rank 1 counts a tick in each step.
        "    from llmtrain.training.recovery.watchdog import Watchdog\n"
        "    note, counted = Watchdog.step_finished, 0.5 * int(os.environ['RANK'])\n"
        "    Watchdog.step_finished = lambda self: setattr(self, '_waited', counted) or note(self)\n"
        "if os.environ.get('RANK') == '1':\n"
        "    from llmtrain.checkpoint import save\n"
        "    from llmtrain.training.loop import Trainer\n"
        "    step, write = Trainer.train_step, save._write_optimizer\n"
        "    def stuck_here(run, number):\n"
        "        time.sleep({1: 2.5, 6: 999}.get(number, 0))\n"
        "        return step(run, number)\n"
        "    Trainer.train_step, save._write_optimizer = stuck_here, lambda *a: time.sleep(2.5) or write(*a)\n"
    )
    settings = [
        "run.dir=run",
        "run.devices=2",
        "run.hang_minutes=0.025",
        "checkpoint.every=3",
        "checkpoint.background=false",
    ]
    result = run_cli(*TINY, *settings, env=patched, timeout=120)
    assert result.returncode == 1
    assert len(curve("run")) == 5
    assert "stuck_here" in Path("run/hang.rank-1.txt").read_text()
    assert "train_step" in Path("run/hang.rank-0.txt").read_text()
    assert result.stderr.count("has made no progress") == 2


def test_small_shared_memory_is_warned_of(monkeypatch, capsys):
    monkeypatch.setattr(summary, "shared_memory_bytes", lambda: 64 << 20)
    for local_size in (1, 2):
        summary._warn_of_waste(SimpleNamespace(padding=0), World(RankInfo(0, 2, 0, local_size), torch.device("cpu")))
        assert ("--shm-size" in capsys.readouterr().err) == (local_size == 2)


@pytest.mark.parametrize("layout", ["zero=stage2", exhaustive("parallel.pipeline=2 checkpoint.shard_gb=0")])
def test_a_short_bout_of_chaos(layout):
    options = ["--faults=7", "--seed=1", f"--layout=run.devices=2 {layout}"]
    result = run_cli(ROOT / "scripts/chaos.py", *options, command=[sys.executable], timeout=900)
    assert "Survived 7 faults" in result.stdout, result.stdout + result.stderr
