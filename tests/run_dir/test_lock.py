"""The run directory's lock. tests/training/recovery/test_survival.py tests it within a run."""

import errno
import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from llmtrain.errors import Failure, InputError
from llmtrain.run_dir import lock
from tests.helpers import ROOT, wait_for

HOLDER = """
import pathlib
from llmtrain.run_dir import lock
lock._LEASE_SECONDS = {seconds}
held = lock.FolderLock(pathlib.Path("run"))
held.acquire()
print(flush=True)
input()
held.confirm()
"""


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 0.2)
    monkeypatch.setattr(lock, "_EXIT_WAIT_SECONDS", 0)
    Path("run").mkdir()


@contextmanager
def acquired():
    with closing(lock.FolderLock(Path("run"))) as held:
        held.acquire()
        yield held


@contextmanager
def another_job():
    command = [sys.executable, "-c", HOLDER.format(seconds=lock._LEASE_SECONDS)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "\n"
            yield process
        finally:
            process.kill()


def test_a_job_killed_on_this_machine_is_replaced_before_its_lease_expires(monkeypatch):
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 3600)
    with another_job():
        pass
    assert Path("run/.lock").exists()
    with acquired() as held:
        held.confirm()
    assert not list(Path("run").iterdir())


def test_a_suspended_job_keeps_its_lock_on_this_machine_and_loses_it_to_another_host(monkeypatch):
    with another_job() as job:
        job.send_signal(signal.SIGSTOP)
        with pytest.raises(InputError, match=f"as process {job.pid} on"), acquired():
            pass
        monkeypatch.setattr(lock.FolderLock, "_try_kernel_lock", lambda _: True)
        with acquired():
            job.send_signal(signal.SIGCONT)
            assert "taken over" in job.communicate("\n")[1]


@pytest.mark.slow
@pytest.mark.parametrize("content", [b"", b'{"token": "ab", "host": "gpu1", "pid": 7, "beat": 9}'.ljust(512)])
def test_an_empty_lock_file_or_an_earlier_releases_does_not_block(content):
    Path("run/.lock").write_bytes(content)
    with acquired() as held:
        held.confirm()
    assert not list(Path("run").iterdir())


def test_a_holder_that_cannot_renew_keeps_the_lock_until_it_is_taken(monkeypatch):
    def disk_is_full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    with acquired() as held:
        monkeypatch.setattr(os, "utime", disk_is_full)
        wait_for(lambda: held._lease.compromise, seconds=30)
        held.confirm()
        Path("run/.lock").write_text("another job's")
        with pytest.raises(Failure, match="taken over"):
            held.keep()


def test_a_holder_whose_lock_file_is_deleted_takes_it_again():
    with acquired() as held:
        Path("run/.lock").unlink()
        wait_for(lambda: held._lease.compromise, seconds=30)
        held.keep()
        assert held._lease.owner.pid == os.getpid() and not held._lease.compromise
        held.confirm()
