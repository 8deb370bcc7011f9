"""Nodes that differ: in their GPUs, and in their environment variables."""

import json
import os
import socket
import sys
import warnings
from pathlib import Path

import pytest
import torch

from llmtrain.distributed import devices
from llmtrain.errors import Failure
from llmtrain.system.rank_info import RankInfo
from tests.forking import command_line, outcomes_of
from tests.helpers import TINY, assert_same_curve, free_port, patching, run_cli, train


def srun_tasks(nodes):
    shared = {"STEP_TASKS_PER_NODE": f"1(x{nodes})", "NTASKS": nodes, "STEP_NODELIST": "127.0.0.1", "JOB_ID": 1}
    tasks = [shared | {"PROCID": node, "NODEID": node, "LOCALID": 0} for node in range(nodes)]
    port = {"MASTER_PORT": str(free_port())}
    return [{f"SLURM_{name}": str(value) for name, value in task.items()} | port for task in tasks]


def with_own_count(counts):
    from llmtrain import launch

    launch._visible_gpus = lambda: counts[int(os.environ["SLURM_NODEID"])]
    command_line([*TINY, "run.dir=run", "train.stop_at=3"])


@pytest.mark.slow
def test_nodes_that_start_different_numbers_of_ranks_train_together():
    ends = outcomes_of(with_own_count, [1, 2, 1], srun_tasks(3))
    assert [status for status, _ in ends] == [0, 0, 0], ends
    assert len(list(Path("run").glob("*.opt"))) == 4
    train("reference", "train.stop_at=3")
    assert_same_curve("run", "reference")


def with_gpus(_):
    """`GPUS` is how many the driver lists, and whether CUDA starts."""
    count, starts = json.loads(os.environ["GPUS"])
    del os.environ["CUDA_VISIBLE_DEVICES"]
    socket.gethostname = lambda: os.environ["NODE"]
    torch.cuda.device_count, torch.cuda.is_available = lambda: count, lambda: starts
    torch.cuda.set_device = torch.cuda.synchronize = lambda _: None
    devices._has_nvidia_driver = lambda: count > 0
    command_line([*TINY, "run.dir=run"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "status", "message"),
    [
        ([2, False], 1, "CUDA failed to start on node bad"),
        ([0, False], 1, "Node bad has no working GPU, but node good has"),
        ([1, True], 2, "2 ranks were started on node bad, which shows 1 GPU"),
    ],
)
def test_a_node_without_its_gpus_ends_the_job_and_is_named_on_every_node(gpus, status, message):
    port = free_port()
    good = RankInfo(0, 3, 0, 1).environment("127.0.0.1", port) | {"NODE": "good", "GPUS": "[1, true]"}
    bad = [RankInfo(1 + local, 3, local, 2).environment("127.0.0.1", port) for local in (0, 1)]
    ends = outcomes_of(with_gpus, None, [good, *(one | {"NODE": "bad", "GPUS": json.dumps(gpus)} for one in bad)])
    assert [code for code, _ in ends] == [status] * 3, ends
    assert [text.count(message) for _, text in ends] == [1, 1, 0]
    assert not Path("run").exists()


def test_one_machine_whose_cuda_fails_trains_on_the_cpu_only_when_told_to(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("The driver is too old", stacklevel=1))
    monkeypatch.setattr(devices, "_has_nvidia_driver", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.start_device(RankInfo(), is_srun_task=False).type == "cpu"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(Failure, match="CUDA failed to start on node .*The driver is too old.*CUDA_VISIBLE_DEVICES="):
        devices.start_device(RankInfo(), is_srun_task=False)


# Like pdsh and ssh, it runs the command in a shell for each node, with none of its own variables.
PDSH = f"""#!{sys.executable}
import os, subprocess, sys
command = " ".join(sys.argv[sys.argv.index("-w") + 2 :])
login = {{name: os.environ[name] for name in ("PATH", "HOME", "GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS")}}
shells = [
    subprocess.Popen(["bash", "-c", command.replace("%n", str(node))], env=login | own, stdin=subprocess.DEVNULL)
    for node, own in enumerate([{{}}, {{"TRITON_CACHE_DIR": "its own"}}])
]
sys.exit(any([shell.wait() for shell in shells]))
"""


@pytest.mark.slow
def test_tokens_and_caches_reach_ranks_that_deepspeed_starts_over_ssh_and_are_written_nowhere():
    Path("pdsh").write_text(PDSH)
    Path("pdsh").chmod(0o755)
    Path("hostfile").write_text("127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
    given = {"HF_TOKEN": "made-up-secret", "HF_HOME": str(Path("hf").resolve()), "WANDB_API_KEY": "made-up-key"}
    given |= {"XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"], "TRITON_CACHE_DIR": str(Path("triton").resolve())}
    patched = patching(
        "import atexit, json, os\n"
        "def note():\n"
        "    from huggingface_hub import constants\n"
        f"    seen = {{name: os.environ.get(name) for name in {list(given)}}} | {{'HF_HOME': constants.HF_HOME}}\n"
        "    with open('seen' + os.environ['RANK'], 'w') as file: json.dump(seen, file)\n"
        "if 'RANK' in os.environ: atexit.register(note)\n"
    )
    launcher = [str(Path(sys.executable).with_name("deepspeed")), "--hostfile=hostfile", "--no_ssh_check"]
    launcher += ["--master_addr=127.0.0.1", f"--master_port={free_port()}", "--module", "llmtrain"]
    environment = patched | given | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    result = run_cli(*TINY, "run.dir=run", "train.steps=2", "eval.every=0", command=launcher, env=environment)
    assert result.returncode == 0, result.stderr
    assert json.loads(Path("seen0").read_text()) == given
    assert json.loads(Path("seen1").read_text()) == given | {"WANDB_API_KEY": None, "TRITON_CACHE_DIR": "its own"}
    assert "made-up" not in result.stdout + result.stderr
    assert not any(b"made-up" in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())
