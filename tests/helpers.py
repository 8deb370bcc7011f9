"""What many tests need: tiny runs, their results, and real processes."""

import atexit
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from glob import glob
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

import llmtrain
from llmtrain.data.binidx.writer import BinIdxWriter
from llmtrain.system.rank_info import RankInfo
from tests.forking import forked, train_each

ROOT = Path(__file__).resolve().parent.parent
GOLDEN = ROOT / "tests/reference/golden"
BINIDX = ROOT / "tests/reference/binidx"
TINY = ["+debug=tiny", "optimizer.lr=3e-3", "data.seq_len=32"]
TIMINGS = ("tokens_per_s", "mfu", "memory_bytes", "data_wait_s", "save_s")
# For a run that a test interrupts: however slow the test is, the run cannot finish first. End it with `train.stop_at`.
ENDLESS = ["train.steps=100000", "scheduler.warmup_steps=5"]
LLMTRAIN = [sys.executable, "-m", "llmtrain"]
needs_avx2 = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="this processor has no AVX2"
)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def outside_data(relative):
    path = Path(os.environ.get("LLMTRAIN_TEST_DATA", ROOT.parent / "shared")) / relative
    if not path.exists():
        pytest.skip(f"{relative} is not under LLMTRAIN_TEST_DATA")
    return path


def hub_folder(name):
    from llmtrain.inference.pretrained import open_pretrained

    try:
        return open_pretrained(name).weights.path
    except llmtrain.InputError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(f"{name} cannot be downloaded here")


def train(run_dir, *overrides):
    return llmtrain.train([*TINY, f"run.dir={run_dir}", *overrides])


def metrics(run_dir, having="loss"):
    lines = [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if having in line]


def curve(run_dir, key="loss"):
    return [line[key] for line in metrics(run_dir, key)]


def history(run_dir):
    """Everything in the metrics that must repeat exactly."""
    return [{key: value for key, value in line.items() if key not in TIMINGS} for line in metrics(run_dir, "step")]


def saved_steps(run_dir):
    """Safe beside a live run: unlike `Path.glob`, `glob` passes over a folder that is renamed or removed just then."""
    return sorted(
        int(path.stem.rpartition("-")[2])
        for path in map(Path, glob("*/*.success", root_dir=run_dir))  # noqa: PTH207
        if "_bak_" not in path.parent.name
    )


def optimizer_steps(run_dir):
    return sorted(int(path.name.split(".rank-")[0].rpartition("-")[2]) for path in Path(run_dir).glob("*.rank-0.opt"))


def final_weights(run_dir):
    """Read as docs/checkpoints.md describes, with no code of llmtrain's."""
    (folder,) = Path(run_dir).glob(f"job_*_ckpt_{saved_steps(run_dir)[-1]}")
    for index in folder.glob("*.index.json"):
        tensors = json.loads(index.read_text())["tensors"]
        parts = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
        return {name: torch.cat([parts[file][name] for file in entry["files"]]) for name, entry in tensors.items()}
    (file,) = folder.glob("*.pt")
    return torch.load(file, weights_only=True)


def assert_identical_runs(run_dir, reference):
    assert history(run_dir) == history(reference)
    torch.testing.assert_close(final_weights(run_dir), final_weights(reference), rtol=0, atol=0)


def assert_same_curve(run_dir, reference, tolerance=1e-4):
    assert curve(run_dir, "step") == curve(reference, "step")
    for key in ("loss", "grad_norm", "val_loss"):
        assert curve(run_dir, key) == pytest.approx(curve(reference, key), abs=tolerance), key


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def write_binidx(prefix, documents, vocab_size):
    with closing(BinIdxWriter(prefix, vocab_size)) as writer:
        for document in documents:
            writer.append(np.asarray(document, dtype=np.int64), [len(document)])
        writer.finish()


def random_binidx(prefix, tokens=5000, vocab_size=100, seed=0):
    """Returns the ids, end to end."""
    ids = np.random.default_rng(seed).integers(vocab_size, size=tokens)
    write_binidx(Path(prefix), np.array_split(ids, 7), vocab_size)
    return ids


def run_cli(*arguments, command=LLMTRAIN, env=None, timeout=300):
    with started([*command, *map(str, arguments)], env=env, stderr=subprocess.PIPE) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


@contextmanager
def started(command, env=None, stderr=subprocess.STDOUT, cwd=None):
    """A process that, with its children, does not outlive the block."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path} | (env or {})
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True, cwd=cwd
    ) as process:
        try:
            yield process
        finally:
            kill_tree(process)


def patching(code):
    """The `env` under which each new Python process first runs `code`."""
    Path("sitecustomize.py").write_text(code)
    return {"PYTHONPATH": f"{Path.cwd()}{os.pathsep}{ROOT}"}


def descendants(process):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    return []


def kill_tree(process):
    children = descendants(process)
    for member in [*children, process]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def is_alive(member):
    with suppress(psutil.NoSuchProcess):
        return member.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for(condition, process=None, seconds=180, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


def free_port():
    """It stays bound, so that the kernel hands it to no other test before a rank listens on it."""
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def torchrun(ranks):
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *address]


def on_ranks(ranks, work, argument):
    """Call `work(argument)` on that many real ranks, and return what they print."""
    port = free_port()
    places = [RankInfo(rank, ranks, rank, ranks).environment("127.0.0.1", port) for rank in range(ranks)]
    with ExitStack() as stack:
        group = [stack.enter_context(forked(work, argument, env=place)) for place in places]
        wait_for(lambda: all(one.poll() == 0 for one in group) or any(one.poll() for one in group), seconds=1200)
        stdout, stderr = ([getattr(one, name).read() for one in group] for name in ("stdout", "stderr"))
        assert [one.poll() for one in group] == [0] * ranks, "\n".join(text[-4000:] for text in stdout + stderr)
    return subprocess.CompletedProcess(argument, 0, "".join(stdout), "".join(stderr))


def train_on_ranks(ranks, runs):
    """Many runs, each a folder and its overrides, in one launch of the ranks."""
    return on_ranks(ranks, train_each, [[*TINY, f"run.dir={run_dir}", *overrides] for run_dir, overrides in runs])


FAMILIES = {
    "llama": ["model=llama2_tiny"],
    "telechat": ["model=telechat_tiny", "model.num_kv_heads=1", "model.tie_embeddings=true", "model.base_length=2048"],
    "qwen3": ["model=qwen3_tiny", "model.head_dim=16", "model.sliding_window=9", "model.full_attention_layers=1"],
    "olmo2": ["model=olmo2_tiny", "model.rope_scaling=yarn", "model.rope_factor=4", "model.rope_original_length=16"],
    "mixture": ["model=qwen3_moe_tiny", "model.num_experts=4", "model.dense_layers=0"],
    "rwkv4": ["model=rwkv4_tiny"],
    "rwkv4-options": ["model=rwkv4_tiny", "model.pre_ffn=true", "model.head_qk=8"],
    "rwkv5": ["model=rwkv5_tiny"],
    "rwkv6": ["model=rwkv6_tiny"],
    "rwkv7": ["model=rwkv7_tiny"],
    "hf": ["model=hf", "model.settings={attn_pdrop:0.0,embd_pdrop:0.0,resid_pdrop:0.0,n_positions:256}"],
}
