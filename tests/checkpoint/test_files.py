import errno
import json
import os
import re
import zipfile
from pathlib import Path

import pytest
import torch
import xxhash
import yaml

import llmtrain
from llmtrain.checkpoint import layout
from llmtrain.cli import main
from llmtrain.errors import Failure
from tests.helpers import assert_identical_runs, optimizer_steps, saved_steps, train


def test_layout_is_the_documented_one():
    train("run", "run.name=demo", "run.job_id=7", "checkpoint.every=5")
    folder = ["config.json", "vocabs.txt", "base/llmtrain_base.json", "tokenizer/llmtrain_tokenizer.json"]
    folder += [f"demo-STEP.{ending}" for ending in ("pt", "data", "data.json", "success")]
    expected = {f"job_7_ckpt_{step}/{name.replace('STEP', str(step))}" for step in (5, 10) for name in folder}
    found = {str(path.relative_to("run")) for path in Path("run").rglob("*") if path.is_file()}
    assert found == expected | {"config.yaml", "metrics.jsonl", "events.jsonl", "demo-5.rank-0.opt"}
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"]["vocab_size"] == 257


def test_files_open_without_llmtrain_and_match_the_manifest():
    folder = train("run", "run.name=demo", "train.stop_at=5", "train.precision=bf16").checkpoint
    manifest = json.loads((folder / "demo-5.success").read_text())
    assert manifest["format_version"] == 4
    for base, records in ((folder, manifest["files"]), (folder.parent, manifest["optimizer_files"])):
        for name, record in records.items():
            content = (base / name).read_bytes()
            assert (record["size"], record["xxh3_128"]) == (len(content), xxhash.xxh3_128_hexdigest(content))

    weights = torch.load(folder / "demo-5.pt", weights_only=True, mmap=True)
    assert zipfile.ZipFile(folder / "demo-5.pt").testzip() is None
    assert {weight.dtype for weight in weights.values()} == {torch.float32}
    assert "model.layers.0.self_attn.q_proj.weight" in weights
    optimizer = torch.load("run/demo-5.rank-0.opt", weights_only=True)
    assert optimizer["step"] == 5
    assert (
        set(optimizer["state"]) == set(weights) == set(manifest["optimizer_files"]["demo-5.rank-0.opt"]["parameters"])
    )
    assert all(state["exp_avg_sq"].shape == weights[name].shape for name, state in optimizer["state"].items())
    assert torch.load(folder / "demo-5.data", weights_only=True) == json.loads(
        (folder / "demo-5.data.json").read_text()
    )
    assert json.loads((folder / "vocabs.txt").read_text().splitlines()[65]) == "A"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "models", "optimizers"),
    [
        ("every=1", range(1, 12), range(6, 11)),
        ("every=1 keep=2 keep_optimizer=1", [10, 11], [10]),
        ("every=4 keep=1 keep_optimizer=0", [8, 11], [8]),
        ("every=4 keep=1 final_optimizer=true", [11], [11]),
        ("every=2 keep=2 keep_optimizer=1 milestones=[3,4]", [3, 4, 10, 11], [3, 4, 10]),
        ("every_minutes=1e-9", [9, 10, 11], [9, 10]),
        ("every_minutes=1e-9 every=4", [4, 8, 9, 10, 11], [4, 8, 9, 10]),
    ],
)
def test_retention(settings, models, optimizers):
    train("run", "train.steps=11", *(f"checkpoint.{setting}" for setting in settings.split()))
    assert (saved_steps("run"), optimizer_steps("run")) == (list(models), list(optimizers))


def test_retention_goes_by_step_not_by_name_or_time():
    train("run", "train.steps=20", "checkpoint.every=1", "run.job_id=z", "train.stop_at=9")
    os.utime("run/job_z_ckpt_8", (2**31, 2**31))
    train("run", "train.steps=20", "checkpoint.every=1", "run.job_id=a", "train.stop_at=11", "checkpoint.keep=2")
    assert saved_steps("run") == [10, 11]


def test_whole_checkpoint_in_the_way_is_renamed_and_still_loads():
    old = next(train("run", "checkpoint.every=5").checkpoint.glob("*.pt")).read_bytes()
    train("run", "checkpoint.every=5", "train.steps=15")
    (backup,) = Path("run").glob("*_bak_*")
    assert re.fullmatch(r"job_0_ckpt_10_bak_\d{14}", backup.name)
    assert next(backup.glob("*.pt")).read_bytes() == old
    assert llmtrain.load_model(backup).config.num_layers == 2


def test_end_of_a_shorter_run_moves_aside_once_the_longer_one_saves_before_it():
    train("run", "checkpoint.every=4")
    stopped = train("run", "checkpoint.every=4", "train.steps=20", "train.stop_at=9")
    assert saved_steps("run") == [4, 8, 9]
    assert len(list(Path("run").glob("job_0_ckpt_10_bak_*"))) == 1
    assert train("run", "checkpoint.every=4", "train.steps=20", "train.stop_at=9") == stopped


def test_checkpoint_without_its_manifest_does_not_exist_and_is_cleared(capsys):
    train("run", "checkpoint.every=4", "train.stop_at=7")
    next(Path("run/job_0_ckpt_7").glob("*.success")).unlink()
    Path("run/notes.txt").write_text("mine")
    train("run", "checkpoint.every=4")
    assert "Resuming from step 4" in capsys.readouterr().out
    assert not list(Path("run").glob("*[-_]7*"))
    assert Path("run/notes.txt").exists()


def test_newer_format_is_refused_and_left_alone(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(layout, "FORMAT_VERSION", 99)
        train("run", "train.stop_at=3")
    with pytest.raises(llmtrain.InputError, match="format 99"):
        train("run")
    assert saved_steps("run") == [3]


@pytest.mark.slow
def test_disk_that_fills_at_any_point_of_a_save_loses_nothing(monkeypatch):
    train("whole", "train.steps=4")
    real = os.fsync
    for failing in range(100):
        run = f"run{failing}"
        train(run, "train.steps=4", "train.stop_at=1")
        calls = iter(range(1000))

        def fsync(descriptor, calls=calls, failing=failing):
            if Path(f"/proc/self/fd/{descriptor}").is_file() and next(calls) == failing + 1:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            real(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            try:
                train(run, "train.steps=4", "train.stop_at=2")
                break
            except Failure as failure:
                assert "No space left" in str(failure)
        assert saved_steps(run) == [1]
        train(run, "train.steps=4")
        assert_identical_runs(run, "whole")
    assert failing >= 8


def test_a_manifest_that_cannot_be_read_or_is_of_a_later_format_is_not_damage():
    marker = next(train("run", "train.stop_at=2").checkpoint.glob("*.success"))
    content = json.loads(marker.read_text())
    marker.write_text(json.dumps({"format_version": 99, "sha512": "of another kind"}))
    with pytest.raises(llmtrain.InputError, match="has checkpoint format 99.*Upgrade"):
        train("run")
    marker.unlink()
    marker.mkdir()
    with pytest.raises(llmtrain.InputError, match="Cannot read"):
        train("run")
    marker.rmdir()
    marker.write_text(json.dumps(content | {"format_version": 99}))
    with pytest.raises(layout.DamagedError):
        layout.Checkpoint.read(marker.parent)


def test_a_save_touches_no_more_files_as_checkpoints_pile_up(monkeypatch):
    from llmtrain.training.loop import Trainer

    accesses, by_step, real_save = [0], {}, Trainer.save

    def counting(real):
        def access(*arguments, **options):
            accesses[0] += 1
            return real(*arguments, **options)

        return access

    def save(run, state, *arguments, **options):
        by_step[state.step] = accesses[0]
        folder = real_save(run, state, *arguments, **options)
        run.checkpoints.wait()
        return folder

    def listing(real):
        def scan(path="."):
            assert not (len(by_step) and Path(path).name == "run"), "a save lists the whole run folder"
            return real(path)

        return scan

    monkeypatch.setattr(Trainer, "save", save)
    for owner, name in ((Path, "open"), (Path, "stat")):
        monkeypatch.setattr(owner, name, counting(getattr(owner, name)))
    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, listing(getattr(os, name)))
    train("run", "train.steps=40", "checkpoint.every=1", "eval.every=0", "model.num_layers=1")
    assert by_step[39] - by_step[29] <= 1.1 * (by_step[19] - by_step[9])


@pytest.mark.parametrize("name", ["metrics.jsonl", "events.jsonl"])
def test_a_users_file_with_the_name_of_a_log_is_left_alone(name):
    Path("run").mkdir()
    Path("run", name).write_text('{"text": "mine", "step": 7}\n')
    with pytest.raises(llmtrain.InputError, match=f"{name} was not written by llmtrain"):
        train("run")
    assert os.listdir("run") == [name]  # noqa: PTH208
    assert Path("run", name).read_text() == '{"text": "mine", "step": 7}\n'


def test_another_trainers_folder_is_not_taken_for_a_partial_save():
    Path("run/job_1_ckpt_99").mkdir(parents=True)
    Path("run/job_1_ckpt_99/weights.pt").write_text("theirs")
    train("run", "train.steps=1")
    assert [path.read_text() for path in Path("run").glob("job_1_ckpt_99*/weights.pt")] == ["theirs"]


def test_report_replaces_only_an_earlier_report():
    train("run", "train.steps=1")
    Path("corpus.jsonl").write_text("mine")
    assert main(["report", "run", "-o", "corpus.jsonl"]) == 2
    assert Path("corpus.jsonl").read_text() == "mine"
    assert main(["report", "run"]) == main(["report", "run"]) == 0
    assert main(["report", "run", "-o", "corpus.jsonl", "--overwrite"]) == 0
    assert Path("corpus.jsonl").read_bytes() == Path("run/report.html").read_bytes()
