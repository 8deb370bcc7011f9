import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from llmtrain import InputError
from llmtrain.checkpoint.layout import marker_in
from llmtrain.config.compose import Composer
from llmtrain.monitor.events import read_events
from tests.forking import command_line, forked
from tests.helpers import (
    ENDLESS,
    GOLDEN,
    TINY,
    assert_identical_runs,
    assert_same_curve,
    curve,
    final_weights,
    metrics,
    random_binidx,
    saved_steps,
    snapshot,
    train,
    wait_for,
)


def resume_and_compare(*settings, stop_at=4):
    train("whole", *settings)
    stopped = train("parts", *settings, f"train.stop_at={stop_at}")
    assert (stopped.step, stopped.finished) == (stop_at, False)
    before = Path("parts/metrics.jsonl").read_bytes()
    train("parts", *settings, "run.job_id=2")
    # The lines hold timings, so a run that had started again would not repeat them.
    assert Path("parts/metrics.jsonl").read_bytes().startswith(before)
    assert_identical_runs("parts", "whole")


@pytest.mark.slow
@pytest.mark.parametrize("stop_at", [2, 8])
@pytest.mark.parametrize("scheduler", Composer().groups()["scheduler"])
def test_every_scheduler_resumes_bit_for_bit(scheduler, stop_at):
    resume_and_compare(f"scheduler={scheduler}", "scheduler.warmup_steps=3", "eval.every=2", stop_at=stop_at)


@pytest.mark.parametrize(
    "settings",
    [
        "train.precision=bf16",
        "train.precision=fp16",
        "model.hidden_dropout=0.1 model.attention_dropout=0.1 train.micro_batch_size=3",
        "model.tie_embeddings=true model.num_kv_heads=1",
        "data.path=[a,b] data.weights=[3,1]",
    ],
)
@pytest.mark.slow
def test_other_settings_resume_bit_for_bit(settings):
    random_binidx("a", tokens=700)
    random_binidx("b", tokens=900, seed=1)
    resume_and_compare(*settings.split())


def test_finished_run_says_so_and_changes_nothing(capsys):
    first = train("run", "checkpoint.every=3")
    before = snapshot("run")
    assert train("run", "checkpoint.every=3", "run.job_id=9") == first
    assert snapshot("run") == before
    assert "already finished" in capsys.readouterr().out


def test_same_command_stays_at_its_stop():
    first = train("run", "train.stop_at=4")
    assert train("run", "train.stop_at=4") == first
    assert saved_steps("run") == [4]


def test_layout_logging_and_the_datas_place_may_change():
    random_binidx("data")
    train("whole", "data.path=data")
    train("parts", "data.path=data", "train.stop_at=4")
    for ending in ("bin", "idx"):
        Path(f"data.{ending}").rename(f"moved.{ending}")
    Path("parts").rename("renamed")
    train("renamed", "data.path=moved", "train.micro_batch_size=3", "checkpoint.every=2", "run.name=other")
    assert_same_curve("renamed", "whole")


def test_rate_length_and_batch_size_are_applied_and_announced(capsys):
    train("run", "train.stop_at=4")
    changes = ["optimizer.lr=1e-4", "scheduler=constant", "train.steps=6", "train.global_batch_size=2"]
    train("run", *changes)
    assert curve("run", "lr")[4:] == [1e-4, 1e-4]
    assert curve("run", "tokens") == [256, 512, 768, 1024, 1088, 1152]
    output = capsys.readouterr().out
    assert all(change in output for change in ("optimizer.lr 0.003 -> 0.0001", "train.global_batch_size 8 -> 2"))


@pytest.mark.slow
def test_new_betas_and_weight_decay_reach_the_optimizer():
    name = "model.layers.0.mlp.up_proj.weight"

    def weight_and_moment(run, *settings):
        step = train(run, *settings).step
        (file,) = Path(run).glob(f"*-{step}.rank-0.opt")
        return final_weights(run)[name], torch.load(file, weights_only=True)["state"][name]["exp_avg"]

    def step_5_with(run, *change):
        return weight_and_moment(run, "checkpoint.resume=before", "train.stop_at=5", *change)

    old_weight, old_moment = weight_and_moment("before", "train.stop_at=4")
    weight, moment = step_5_with("same")
    gradient, lr = (moment - 0.9 * old_moment) / 0.1, curve("same", "lr")[-1]
    new_moment = step_5_with("betas", "optimizer.betas=[0.5,0.5]")[1]
    torch.testing.assert_close(new_moment, 0.5 * old_moment + 0.5 * gradient, rtol=0, atol=1e-7)
    new_weight = step_5_with("decay", "optimizer.weight_decay=9.1")[0]
    torch.testing.assert_close(new_weight, weight - 9 * lr * old_weight, rtol=0, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["train.stop_at=2", "train.stop_at=null"])
@pytest.mark.parametrize(
    "change",
    [
        "model.hidden_size=32",
        "model.rope_theta=5",
        "model.vocab_size=300",
        "run.seed=1",
        "data.seq_len=16",
        "data.eod_token=a",
        "data.tokenizer=rwkv_world",
        f"model.init_from={GOLDEN / 'llama-mha'}",
        "data.val_fraction=0.5",
        "data.path=other.txt",
    ],
    ids=lambda change: change.partition("=")[0],
)
def test_change_that_would_spoil_the_run_is_refused_by_name(change, stop):
    Path("other.txt").write_text("other text " * 100)
    train("run", "train.steps=3", stop)
    before = snapshot("run")
    with pytest.raises(InputError, match=change.partition("=")[0]):
        train("run", "train.steps=3", change)
    assert snapshot("run") == before


def test_data_edited_in_place_is_refused_unless_it_starts_a_phase():
    random_binidx("data")
    train("run", "data.path=data", "train.stop_at=4")
    random_binidx("data", seed=1)
    with pytest.raises(InputError, match="checkpoint.new_data=true"):
        train("run", "data.path=data")
    shutil.copytree("run", "parts")
    train("run", "data.path=data", "checkpoint.new_data=true")
    train("parts", "data.path=data", "checkpoint.new_data=true", "train.stop_at=7")
    train("parts", "data.path=data")
    assert_identical_runs("parts", "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saving", "redone"),
    [("checkpoint.every=4", 2), ("checkpoint.every=0", 10), ("checkpoint.final_optimizer=true", 0)],
)
def test_longer_run_goes_on_from_the_newest_optimizer_state(saving, redone, capsys):
    train("whole", "scheduler=constant", "train.steps=14")
    train("run", "scheduler=constant", saving)
    before = metrics("run")
    train("run", "scheduler=constant", saving, "train.steps=14")
    assert curve("run") == curve("whole")
    assert metrics("run")[: 10 - redone] == before[: 10 - redone]
    assert (f"redoes {redone} steps" in capsys.readouterr().out) == bool(redone)
    assert Path("run/metrics.abandoned.jsonl").exists() == bool(redone)
    assert 10 in saved_steps("run")


def test_with_no_whole_checkpoint_left_the_run_says_so_and_is_redone(capsys):
    train("whole")
    train("run", "train.stop_at=4")
    next(Path("run").glob("*.opt")).write_bytes(b"cut")
    train("run")
    assert "resumes from step 0" in capsys.readouterr().out
    assert list(Path("run").glob("job_0_ckpt_4_bak_*"))
    assert_identical_runs("run", "whole")


def test_missing_optimizer_state_neither_resets_adam_nor_restarts_the_run():
    train("run", "train.stop_at=4")
    next(Path("run").glob("*.opt")).unlink()
    with pytest.raises(InputError, match="optimizer state"):
        train("run")
    assert saved_steps("run") == [4]


def test_new_data_never_redoes_a_finished_run_from_step_0():
    Path("other.txt").write_text("other text " * 100)
    train("run", "train.steps=2")
    with pytest.raises(InputError, match="model.init_from=run"):
        train("run", "data.path=other.txt", "checkpoint.new_data=true")


def test_stop_at_the_end_of_a_shorter_run_saves_a_checkpoint_that_can_resume():
    train("run", "train.steps=2")
    train("run", "train.stop_at=2")
    train("run")
    train("unbroken")
    assert [event["step"] for event in read_events(Path("run"), "start")] == [0, 0, 2]
    assert_identical_runs("run", "unbroken")


def test_renamed_checkpoint_keeps_its_optimizer_state():
    train("run", "train.stop_at=3").checkpoint.rename("run/best")
    train("run", "checkpoint.resume=run/best")
    assert len(list(Path("run").glob("*-3.rank-0.opt"))) == 1
    train("unbroken")
    assert_identical_runs("run", "unbroken")


def test_path_starts_a_run_once():
    train("old", "checkpoint.every=3")
    fork = ["checkpoint.resume=old/job_0_ckpt_3", "run.job_id=5"]
    train("new", *fork, "train.stop_at=7")
    before, expected = metrics("new"), curve("old")[3:]
    shutil.rmtree("old")
    train("new", *fork)
    assert curve("new") == expected
    assert metrics("new")[:4] == before


def test_path_into_the_run_itself_goes_back_and_keeps_the_later_checkpoints_aside():
    train("run", "checkpoint.every=3")
    rewind = ["checkpoint.resume=run/job_0_ckpt_3", "optimizer.lr=1e-4"]
    train("run", *rewind, "train.stop_at=5")
    assert saved_steps("run") == [3, 5]
    assert len(list(Path("run").glob("job_0_ckpt_*_bak_*"))) == 3
    assert train("run", *rewind).finished
    assert curve("run", "step") == [*range(1, 11), 10]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "message"),
    [("nowhere", "does not exist"), ("old/job_0_ckpt_10", "no optimizer state"), (".", "no complete checkpoint")],
)
def test_named_checkpoint_that_cannot_resume_is_an_error_not_a_fresh_start(path, message):
    train("old")
    with pytest.raises(InputError, match=message):
        train("new", f"checkpoint.resume={path}")
    assert not Path("new").exists()


def test_never_moves_the_old_run_aside_whole():
    train("run", "checkpoint.every=4")
    old = {path.relative_to("run"): content for path, content in snapshot("run").items()}
    train("run", "checkpoint.resume=never", "model.hidden_size=32", "train.steps=3")
    (backup,) = Path().glob("run_bak_*")
    assert {path.relative_to(backup): content for path, content in snapshot(backup).items()} == old
    assert (saved_steps("run"), len(curve("run"))) == ([3], 3)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["*_8/*.pt", "*-8.rank-0.opt", "*_8/*.success", "*_8/*.data.json"])
def test_damaged_checkpoint_is_named_and_the_one_before_is_used(pattern, capsys):
    train("whole")
    train("run", "checkpoint.every=4", "train.stop_at=8")
    (file,) = Path("run").glob(pattern)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    train("run", "checkpoint.every=4")
    output = capsys.readouterr()
    assert "damaged checkpoint job_0_ckpt_8" in output.err
    assert "Resuming from step 4" in output.out
    assert_identical_runs("run", "whole")


@pytest.mark.slow
def test_run_killed_at_random_moments_and_in_saves_ends_as_the_unbroken_one():
    settings = [*ENDLESS, "checkpoint.every=2", "checkpoint.keep=2", "checkpoint.keep_optimizer=2"]
    rng, run = random.Random(0), Path("run")
    torn_saves, kept, sizes = 0, b"", []

    def size_of(folder):
        return sum(len(content) for content, _ in snapshot(folder).values())

    def in_a_save():
        return any(run.glob(".*.tmp")) or any(not marker_in(folder) for folder in run.glob("job_*"))

    for attempt in range(8):
        step = max(saved_steps(run), default=0)
        with forked(command_line, [*TINY, "run.dir=run", *settings]) as process:
            wait_for(lambda: max(saved_steps(run), default=0) > step, process)  # noqa: B023
            time.sleep(rng.uniform(0, 0.1))
            while attempt % 2:  # Freeze it until it is caught in the middle of a save.
                wait_for(in_a_save, process, pause=0.001)
                process.send_signal(signal.SIGSTOP)
                time.sleep(0.05)
                if in_a_save():
                    break
                process.send_signal(signal.SIGCONT)
            process.kill()
            assert step == 0 or f"Resuming from step {step}" in process.stdout.read()
        torn_saves += in_a_save()
        lines = (run / "metrics.jsonl").read_bytes()
        assert lines.startswith(kept)
        kept = b"".join(lines.splitlines(keepends=True)[: saved_steps(run)[-1]])
        sizes.append(size_of(run))
    assert torn_saves >= 4
    for folder in ("whole", "run"):
        train(folder, *settings, f"train.stop_at={saved_steps(run)[-1] + 20}")
    assert_identical_runs("run", "whole")
    assert max(sizes) < 2.5 * size_of("whole")
    assert {p.name for p in run.iterdir()} - {"metrics.abandoned.jsonl"} == {p.name for p in Path("whole").iterdir()}
