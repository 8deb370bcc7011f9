"""The tree that carries the heartbeat, votes and failure reports; and the limit on open files."""

import json
import os
import pickle
import resource
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

import llmtrain
from llmtrain.distributed.heartbeat import Cause, Member
from llmtrain.distributed.link import Link
from llmtrain.distributed.tree import LOOPBACK, Tree
from llmtrain.distributed.world import init_world
from llmtrain.errors import Failure, InputError
from llmtrain.system.rank_info import RankInfo
from scripts.simulate_ranks import FolderStore
from tests.forking import command_line, outcomes_of
from tests.helpers import ROOT, TINY, free_port, run_cli, saved_steps, wait_for


def join(rank, ranks, seconds=60):
    return Tree.join(Member(rank, f"node{rank}", 0), ranks, FolderStore(Path.cwd()), LOOPBACK, seconds)


def on_threads(work, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))


def local_ranks(count):
    port = free_port()
    return [RankInfo(rank, count, rank, count).environment(LOOPBACK, port) for rank in range(count)]


@pytest.mark.slow
def test_a_killed_leaf_inner_rank_or_root_ends_all_ranks_and_none_holds_many_sockets():
    limited = ["bash", "-c", 'ulimit -n 32; exec "$@" < /dev/null', "-", sys.executable]
    result = run_cli(ROOT / "scripts/simulate_ranks.py", "--ranks=90", command=limited)
    rounds = [json.loads(line) for line in result.stdout.splitlines()]
    assert [one["victim"] for one in rounds] == [89, 2, 0], result.stderr
    assert {(one["most_sockets"], one["survivors"], one["named_the_victim"]) for one in rounds} == {(15, 0, 89)}


def test_progress_and_the_first_failure_reach_every_rank():
    trees = on_threads(lambda rank: join(rank, 7), range(7))
    trees[6].heartbeat.announce_progress()
    wait_for(lambda: all(tree.heartbeat.progress for tree in trees), seconds=30)

    causes = {5: Cause(2, "the cause"), 3: Cause(1, "a consequence", noticed_at=float("inf"))}

    def fail_or_vote(tree):
        if cause := causes.get(tree.me.rank):
            return tree.heartbeat.fail(cause).message
        with pytest.raises(InputError) as raised:
            tree.main.any(False)
        return str(raised.value)

    assert on_threads(fail_or_vote, trees) == ["the cause"] * 7


def test_a_rank_that_never_comes_is_named():
    with pytest.raises(TimeoutError, match="rank 1 did not come"):
        join(0, 2, seconds=0.05)


def test_a_connection_without_the_key_takes_no_ranks_place():
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(lambda: join(0, 2).main.gather("first"))
        host, port = json.loads(FolderStore(Path.cwd()).get("tree/0"))["address"]
        listening = [one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"]
        assert (LOOPBACK, port) in listening
        with socket.create_connection((host, port)) as stray:
            stray.sendall(b"\0\0\0\1\0" + bytes(32))
            assert stray.recv(1) == b""
        assert join(1, 2).main.gather("second") == first.result() == ["first", "second"]


def test_a_message_with_another_key_is_not_unpickled(monkeypatch):
    monkeypatch.setattr(pickle, "loads", lambda _: pytest.fail("unpickled"))
    with socket.create_server((LOOPBACK, 0)) as server, socket.create_connection(server.getsockname()) as client:
        Link(client, b"another job's", is_parent=False).send("hello")
        with server.accept()[0] as accepted, pytest.raises(ConnectionError, match="not signed"):
            Link(accepted, b"ours", is_parent=True).receive()


def with_file_limits(limits):
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    command_line([*TINY, "run.dir=run", "train.steps=2", "eval.every=0"])


@pytest.mark.slow
def test_the_soft_file_limit_is_raised_and_a_low_hard_one_is_named():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    ends = outcomes_of(with_file_limits, (24, hard), local_ranks(2))
    assert [status for status, _ in ends] == [0, 0], ends
    ends = outcomes_of(with_file_limits, (48, 48), local_ranks(2))
    assert [status for status, _ in ends] == [2, 2]
    assert f"the hard limit on node {socket.gethostname()} is 48" in ends[0][1]


def as_a_library(has_own_group):
    if has_own_group:
        dist.init_process_group("gloo")
    settings = [*TINY, "train.steps=2", "eval.every=0"]
    with pytest.raises(InputError, match="absent"):
        llmtrain.train([*settings, "run.dir=refused", "model.init_from=./absent"])
    for name in ("first", "second"):
        llmtrain.train([*settings, f"run.dir={name}"])
    if not has_own_group:
        listening = [one.laddr.ip for one in psutil.Process().net_connections() if one.status == "LISTEN"]
        assert set(listening) == {LOOPBACK}
    dist.barrier()
    if os.environ["RANK"] == "0":
        with pytest.raises(Failure, match="Rank 1 was lost"):
            init_world().any()


@pytest.mark.slow
@pytest.mark.parametrize("has_own_group", [False, True])
def test_a_program_makes_many_runs_and_hears_of_a_rank_that_has_left(has_own_group):
    ends = outcomes_of(as_a_library, has_own_group, local_ranks(2))
    assert [status for status, _ in ends] == [0, 0], ends
    assert saved_steps("first") == saved_steps("second") == [2]


@pytest.mark.slow
def test_the_exit_waits_for_a_gloo_worker_that_is_still_freeing_a_tensor():
    program = (
        "import threading, time, torch, torch.distributed as dist\n"
        "from llmtrain.distributed.world import ensure_process_group, init_world\n"
        "ensure_process_group(init_world())\n"
        "group, is_freeing = dist.new_group(), threading.Event()\n"  # Still referred to at the exit, like DeepSpeed's.
        "class SlowToFree(torch.Tensor):\n"
        "    def __del__(self):\n"
        "        if threading.current_thread() is not threading.main_thread():\n"
        "            is_freeing.set()\n"
        "            for _ in range(300): time.sleep(0.001)\n"
        "while not is_freeing.wait(0.05):\n"
        "    dist.all_reduce(SlowToFree(1 << 20), group=group, async_op=True)\n"
    )
    result = run_cli("-c", program, command=[sys.executable])
    assert (result.returncode, result.stderr) == (0, "")
