import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from llmtrain import InputError
from llmtrain.cli import main
from llmtrain.launch import local
from llmtrain.system.rank_info import RankInfo, rendezvous
from tests.helpers import (
    ENDLESS,
    LLMTRAIN,
    TINY,
    assert_identical_runs,
    assert_same_curve,
    curve,
    descendants,
    exhaustive,
    free_port,
    is_alive,
    metrics,
    patching,
    run_cli,
    saved_steps,
    started,
    torchrun,
    train,
    wait_for,
)

DEEPSPEED = str(Path(sys.executable).with_name("deepspeed"))
LONG = ["run.dir=run", "zero=stage2", *ENDLESS, "checkpoint.every=5"]


def two_ranks(launcher):
    return {
        "ours": [*LLMTRAIN, "run.devices=2"],
        "deepspeed": [DEEPSPEED, "--num_accelerators=2", f"--master_port={free_port()}", "--module", "llmtrain"],
        "torchrun": [*torchrun(2), "-m", "llmtrain"],
    }[launcher]


def rank_process(launcher, rank):
    return next(process for process in descendants(launcher) if process.environ().get("RANK") == str(rank))


def slurm_task(task, tasks_per_node, nodes):
    values = {
        "PROCID": task,
        "LOCALID": task % tasks_per_node,
        "NODEID": task // tasks_per_node,
        "NTASKS": nodes * tasks_per_node,
        "STEP_TASKS_PER_NODE": f"{tasks_per_node}(x{nodes})",
        "STEP_NODELIST": "127.0.0.[1-9]",
        "JOB_ID": 4711,
    }
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def run_together(commands):
    """Each is the arguments of `started`. Returns each one's status and output."""
    with ExitStack() as stack:
        processes = [stack.enter_context(started(**command)) for command in commands]
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    return [process.returncode for process in processes], outputs


def test_slurms_variables_give_the_place_and_the_meeting_point(monkeypatch):
    for name, value in (slurm_task(17, 8, 3) | {"SLURM_STEP_NODELIST": "gpu[03-07,11],cpu1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("RANK", raising=False)
    assert RankInfo.from_environment() == RankInfo(rank=17, world_size=24, local_rank=1, local_size=8)
    assert rendezvous()[0] == "gpu03"
    monkeypatch.delenv("SLURM_STEP_TASKS_PER_NODE")  # As in a batch script, outside srun.
    assert RankInfo.from_environment() == RankInfo()


def test_busy_port_is_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("MASTER_PORT", str(port := taken.getsockname()[1]))
        with pytest.raises(InputError, match=f"MASTER_PORT={port} is in use"):
            train("run", "run.devices=2")


@pytest.fixture
def before_each_rank_starts(monkeypatch):
    def arrange(action):
        def start(command, env, **options):
            action(env)
            return subprocess.Popen(command, env=env, **options)

        monkeypatch.setattr(local, "subprocess", SimpleNamespace(Popen=start, DEVNULL=subprocess.DEVNULL))

    return arrange


@pytest.mark.slow
def test_a_signal_before_the_ranks_exist_is_not_lost(before_each_rank_starts):
    before_each_rank_starts(lambda env: env["RANK"] == "0" and signal.raise_signal(signal.SIGTERM))
    assert main([*TINY, "run.dir=run", "run.devices=2"]) == 143
    assert saved_steps("run") == []


def test_the_port_is_held_until_the_first_rank_listens(before_each_rank_starts):
    def take_the_port(env):
        with socket.socket() as rival, pytest.raises(OSError, match="in use"):
            rival.bind((env["MASTER_ADDR"], int(env["MASTER_PORT"])))
        raise InputError("enough")

    before_each_rank_starts(take_the_port)
    with pytest.raises(InputError, match="enough"):
        train("run", "run.devices=2")


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "victim"), [("ours", 1), ("deepspeed", 0), exhaustive("torchrun", 1)])
def test_killing_one_rank_ends_the_job_and_the_same_command_resumes(launcher, victim):
    with started([*two_ranks(launcher), *TINY, *LONG]) as process:
        wait_for(lambda: saved_steps("run"), process)
        everyone = descendants(process)
        rank_process(process, victim).kill()
        output = process.communicate(timeout=60)[0]
    assert process.returncode != 0
    assert f"Rank {victim} was" in output
    wait_for(lambda: not any(map(is_alive, everyone)), seconds=2)  # A process closes its pipes just before it is gone.

    step = saved_steps("run")[-1]
    before, end = metrics("run")[:step], f"train.stop_at={step + 20}"
    result = run_cli(*TINY, *LONG, end, command=two_ranks(launcher))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(f"Resuming from step {step}") == 1
    assert metrics("run")[:step] == before
    train("reference", *LONG[2:], end)
    assert_same_curve("run", "reference")


@pytest.mark.slow
def test_a_signal_to_the_launcher_or_to_one_rank_saves_one_step_and_exits_143():
    settings = [*LONG, "model.hidden_dropout=0.1", "run.devices=2"]
    for target in ("launcher", "rank"):
        step = max(saved_steps("run"), default=0)
        with started([*LLMTRAIN, *TINY, *settings]) as process:
            wait_for(lambda: max(saved_steps("run"), default=0) > step, process)  # noqa: B023
            (process if target == "launcher" else rank_process(process, 1)).send_signal(signal.SIGUSR1)
            assert process.wait(60) == 143
        assert saved_steps("run")[-1] == len(curve("run"))
    settings.append(f"train.stop_at={len(curve('run')) + 10}")
    # These two also show that jobs on one node do not collide.
    statuses, outputs = run_together(
        {"command": [*LLMTRAIN, *TINY, *settings, f"run.dir={name}"]} for name in ("run", "whole")
    )
    assert statuses == [0, 0], outputs
    assert_identical_runs("run", "whole")


@pytest.mark.slow
def test_a_missing_network_interface_is_named():
    result = run_cli(*TINY, "zero=stage2", env={"GLOO_SOCKET_IFNAME": "absent0"})
    assert result.returncode == 1
    assert "GLOO_SOCKET_IFNAME" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_signal_before_training_begins_also_exits_143():
    with started([*LLMTRAIN, *TINY, "run.devices=2"]) as process:
        wait_for(lambda: len(descendants(process)) == 2, process)
        process.terminate()
        assert process.wait(60) == 143


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["ours", "deepspeed"])
def test_ranks_that_lose_their_launcher_save_and_stop(launcher):
    with started([*two_ranks(launcher), *TINY, "run.dir=run", *ENDLESS]) as process:
        wait_for(lambda: Path("run/metrics.jsonl").exists(), process)
        ranks = descendants(process)
        process.kill()
        try:
            wait_for(lambda: not any(map(is_alive, ranks)), seconds=60)
        finally:
            for rank in filter(is_alive, ranks):
                rank.kill()
    assert saved_steps("run") == [len(curve("run"))]


@pytest.mark.slow
def test_an_exception_on_one_rank_is_shown_once_with_its_rank_despite_a_sigterm():
    patched = patching(
        "import os\n"
        "if os.environ.get('RANK') == '1':\n"
        "    from llmtrain.training.loop import Trainer\n"
        "    Trainer.validate = lambda *_: 1 / 0\n"
        # As from a launcher, which signals the others as soon as one rank has died.
        "    from llmtrain.distributed.heartbeat import Heartbeat\n"
        "    fail = Heartbeat.fail\n"
        "    Heartbeat.fail = lambda *arguments: (os.kill(os.getpid(), 15), fail(*arguments))\n"
    )
    result = run_cli(*TINY, "run.devices=2", env=patched)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Rank 1 failed first.")
    assert result.stderr.count("Traceback") == result.stderr.count("ZeroDivisionError") == 1


@pytest.mark.slow
def test_bad_input_on_many_ranks_is_said_once_and_text_is_tokenised_once():
    Path("a.jsonl").write_text('{"text": "the ferry leaves at dawn"}\n' * 1000)
    result = run_cli(*TINY, "run.devices=3", "data.path=a.jsonl", "model.vocab_size=100", "data.cache_dir=cache")
    assert result.returncode == 2
    assert result.stderr.count("Tokenising") == result.stderr.count("Error") == 1
    assert "Traceback" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("tasks_per_node", "nodes", "devices"), [(2, 1, "auto"), (1, 2, 2)], ids=["a GPU", "a node"])
def test_srun_with_a_task_for(tasks_per_node, nodes, devices):
    command = [*LLMTRAIN, *TINY, "run.dir=run", "zero=stage3", f"run.devices={devices}", "train.stop_at=5"]
    port = {"MASTER_PORT": str(free_port())}
    statuses, outputs = run_together(
        {"command": command, "env": slurm_task(n, tasks_per_node, nodes) | port} for n in (0, 1)
    )
    assert statuses == [0, 0], outputs
    assert len(list(Path("run").glob("*.opt"))) == (2 if devices == "auto" else 4)
    assert Path("run/job_4711_ckpt_5").is_dir()
    train("reference", "train.stop_at=5")
    assert_same_curve("run", "reference")


@pytest.mark.slow
def test_nodes_that_do_not_share_run_dir_are_told_before_step_1():
    port = free_port()
    commands = []
    for rank in (0, 1):
        Path(f"node{rank}").mkdir()
        place = RankInfo(rank, 2, 0, 1).environment("127.0.0.1", port)
        commands.append({"command": [*LLMTRAIN, *TINY], "env": place, "cwd": f"node{rank}"})
    statuses, outputs = run_together(commands)
    assert statuses == [2, 2]
    assert all("file system that all share" in output and "Traceback" not in output for output in outputs)
    assert not list(Path().glob("node*/*"))


@pytest.fixture
def two_nodes():
    """Two network namespaces, joined by a cable whose ends are called `cable`, at 10.77.0.1 and 10.77.0.2."""
    names = [f"llmtrain-{os.getpid()}-{number}" for number in (1, 2)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)

    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", error) if shutil.which("ip") else "iproute2 is not installed"
            pytest.skip(f"network namespaces cannot be made here: {reason}")
        for number, name in enumerate(names, start=1):
            for command in (f"address add 10.77.0.{number}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield names


@pytest.mark.slow
def test_two_nodes_under_the_deepspeed_launcher_train_save_and_resume(two_nodes):
    Path("hostfile").write_text("10.77.0.1 slots=1\n10.77.0.2 slots=1\n")

    def on_both_nodes(*overrides):
        launcher = [DEEPSPEED, "--hostfile=hostfile", "--no_ssh", "--master_addr=10.77.0.1"]
        job = ["--module", "llmtrain", *TINY, "run.dir=run", "zero=stage3", *overrides]
        statuses, outputs = run_together(
            {
                "command": ["ip", "netns", "exec", name, *launcher, f"--node_rank={rank}", *job],
                "env": {"GLOO_SOCKET_IFNAME": "cable"},
            }
            for rank, name in enumerate(two_nodes)
        )
        assert statuses == [0, 0], outputs
        return outputs

    on_both_nodes("train.stop_at=4")
    assert len(list(Path("run").glob("*-4.rank-*.opt"))) == 2
    first, second = on_both_nodes()
    assert "Resuming from step 4" in first
    assert "Resuming" not in second
    train("reference")
    assert_same_curve("run", "reference")
