"""check, plan, inspect and repeat."""

import json
import re
import shutil
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from llmtrain import InputError
from llmtrain.checkpoint import layout, load
from llmtrain.cli import main
from llmtrain.monitor.events import read_events
from llmtrain.storage import hub
from llmtrain.training.loop import Trainer
from tests.helpers import GOLDEN, TINY, assert_identical_runs, random_binidx, run_cli, snapshot, torchrun, train

pytestmark = pytest.mark.slow


def verdicts(output):
    return re.findall(r"^(pass|FAIL)  (\S+)", output, re.MULTILINE)


ALL_PASS = [("pass", title) for title in ("Set-up", "Steps", "Save", "Resume", "Compare", "Disk")]


@pytest.mark.parametrize("steps_done", [0, 3, 10])
def test_check_passes_and_touches_nothing(steps_done, capsys):
    if steps_done:
        train("runs/a", f"train.stop_at={steps_done}")
    before, names = snapshot("."), sorted(Path().rglob("*"))
    assert main(["check", *TINY, "run.dir=runs/a", "wandb.mode=offline"]) == 0
    output = capsys.readouterr().out
    assert verdicts(output) == ALL_PASS
    assert f"from step {steps_done % 10 + 2}," in output
    assert (snapshot("."), sorted(Path().rglob("*"))) == (before, names)


def test_check_fails_a_resume_that_loses_state_a_small_disk_and_a_bad_setting(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(load, "load_optimizer", lambda *_: None)
        assert main(["check", *TINY]) == 1
    assert verdicts(capsys.readouterr().out)[-1] == ("FAIL", "Compare")
    assert main(["check", *TINY, "data.path=nowhere"]) == 2
    assert verdicts(capsys.readouterr().out) == [("FAIL", "Set-up")]
    assert main(["check", *TINY, "train.steps=1e12", "train.compile=false", "checkpoint.every=1"]) == 2
    assert verdicts(capsys.readouterr().out)[-1] == ("FAIL", "Disk")
    assert not list(Path().iterdir())


def test_check_under_a_launcher():
    result = run_cli("-m", "llmtrain", "check", *TINY, "zero=stage2", command=torchrun(2))
    assert verdicts(result.stdout) == ALL_PASS, result.stderr
    assert not list(Path().iterdir())


@pytest.fixture
def plan(capsys):
    def planned(*arguments):
        assert main(["plan", *arguments]) == 0
        assert "Left out" in capsys.readouterr().out
        assert main(["plan", *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return planned


def test_plan_of_70b_on_a_described_cluster_and_its_suggestion_is_the_limit(plan):
    run = ["+experiment=llama2_7b", "model=llama2_70b", "data.path=/elsewhere", "--devices=512", "--gpu-memory=80"]
    figures = plan(*run)
    assert figures["parameters"] == figures["trainable_parameters"] == 68_976_648_192
    assert figures["steps"] == -(-2 * 10**12 // (1024 * 4096))
    assert 1 < figures["flops"] / (6 * figures["parameters"] * 2e12) < 1.1
    assert figures["checkpoint_bytes"]["optimizer"] == 8 * figures["parameters"]
    assert not figures["fits"]
    assert figures["suggestion"] == ["zero=stage3", "train.micro_batch_size=2", "train.gradient_checkpointing=true"]
    assert plan(*run, *figures["suggestion"])["fits"]

    small = ["model=llama2_7b", "lora.rank=8", "data.seq_len=512", "train.global_batch_size=64", "--gpu-memory=40"]
    rows = plan(*small)["stages"][0]["largest_micro_batch_size"]
    assert [plan(*small, f"train.micro_batch_size={n}")["fits"] for n in (rows, 2 * rows)] == [True, False]
    assert not list(Path().iterdir())


def test_plan_has_the_runs_steps_and_parameters(plan):
    random_binidx("data")
    settings = ["data.path=data", "train.epochs=0.3", "lora.rank=2", "model=rwkv7_tiny"]
    figures, result = plan(*TINY, *settings), train("run", *settings)
    weights = torch.load(next(result.checkpoint.glob("*.pt")), weights_only=True)
    assert (figures["steps"], figures["parameters"]) == (result.step, sum(map(torch.numel, weights.values())))
    assert figures["trainable_parameters"] == sum(w.numel() for name, w in weights.items() if "lora_" in name)


def test_plan_fetches_no_weights_and_without_the_hub_takes_the_recipes_preset(plan, monkeypatch):
    def locate(name, patterns, what):
        assert not any(fnmatch(file, pattern) for pattern in patterns for file in ("model.safetensors", "model.bin"))
        if name != "me/small":
            raise InputError("No answer.")
        return Path("small")

    Path("small").mkdir()
    shutil.copy(GOLDEN / "telechat-12b/config.json", "small")
    expected = sum(map(torch.numel, load_file(GOLDEN / "telechat-12b/model.safetensors").values()))
    monkeypatch.setattr(hub, "locate", locate)
    assert plan("model.init_from=me/small")["parameters"] == expected
    # Rank 8 on each layer's query, key_value and dense.
    assert plan("+experiment=telechat_7b_lora")["trainable_parameters"] == 30 * 8 * 7 * 4096
    assert main(["plan", "model=llama2_7b", "model.init_from=me/mistyped"]) == 2


def test_running_out_of_memory_ends_with_advice(monkeypatch, capsys):
    monkeypatch.setattr(Trainer, "train_step", lambda *_: torch.empty(1 << 50))
    assert main([*TINY, "data.seq_len=256"]) == 1
    assert re.search("out of memory.*It should fit with: zero=none train.micro_batch_size=4", capsys.readouterr().err)


def test_a_checkpoint_that_cannot_be_read_just_now_ends_neither_a_run_nor_inspect(monkeypatch, capsys):
    def read_bytes(path):
        if path.stem.endswith("-2"):
            raise InputError(f"Cannot read {path}: Stale file handle.")
        return path.read_bytes()

    monkeypatch.setattr(layout, "read_bytes", read_bytes)
    assert train("run", "checkpoint.every=2", "checkpoint.keep=1", "train.steps=4").finished
    capsys.readouterr()
    assert main(["inspect", "run", "--json"]) == 0
    states = [one["state"] for one in json.loads(capsys.readouterr().out)["checkpoints"]]
    assert states == ["unreadable", "weights only"]


def test_inspect_tells_the_states_apart_and_changes_nothing(capsys):
    train("run", "checkpoint.every=2", "checkpoint.keep_optimizer=3")
    next(Path("run").glob("*_8/*.success")).unlink()
    victim = next(Path("run").glob("*-6.rank-0.opt"))
    victim.write_bytes(victim.read_bytes()[:-1] + b"x")
    before, _ = snapshot("run"), capsys.readouterr()
    assert main(["inspect", "run", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    states = {2: "weights only", 4: "whole", 6: "damaged", 8: "incomplete", 10: "weights only"}
    assert {one["step"]: one["state"] for one in found["checkpoints"]} == states
    assert found["resumes_from"] == 4
    assert main(["inspect", "run"]) == main(["inspect", "run/job_0_ckpt_6"]) == 0
    assert capsys.readouterr().out.count(f"{victim.name} does not match its checksum") == 2
    assert main(["inspect", "nowhere"]) == 2
    assert snapshot("run") == before


def test_repeat_follows_every_change_from_any_folder_and_warns_of_what_differs(capsys, monkeypatch):
    random_binidx("data")
    for more in (
        "train.stop_at=2",
        "train.stop_at=4",
        "train.stop_at=7 optimizer.lr=1e-2",
        "train.global_batch_size=3",
    ):
        train("run", "data.path=data", *more.split())
    record = read_events(Path("run"), "start")[0]
    assert record["command"][-1] == "train.stop_at=2"
    assert record["packages"]["torch"] == torch.__version__
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for _ in range(2):
        assert main(["repeat", "../run"]) == 0
    assert "differs" not in capsys.readouterr().err
    assert_identical_runs("../run-repeat", "../run")

    random_binidx("../data", seed=1)
    events = Path("../run/events.jsonl")
    events.write_text(events.read_text().replace(f'"torch": "{torch.__version__}"', '"torch": "1.0"'))
    assert main(["repeat", "../run", "--output=again"]) == 0
    said = capsys.readouterr().err
    assert "packages.torch: was 1.0" in said and "data.training: was" in said
