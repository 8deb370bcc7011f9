"""What a run started from stays available to it, and no restart begins anywhere else."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import llmtrain
from llmtrain import InputError
from llmtrain.cli import main
from llmtrain.system.rank_info import RankInfo
from tests.forking import command_line, outcomes_of
from tests.helpers import (
    GOLDEN,
    TINY,
    assert_identical_runs,
    curve,
    final_weights,
    free_port,
    optimizer_steps,
    random_binidx,
    train,
)

IDS = torch.arange(40).reshape(2, 20)
SHORT = ["eval.every=0", "model.num_layers=1"]
KEEP_ONE = ["checkpoint.every=2", "checkpoint.keep=1", "checkpoint.keep_optimizer=1"]


def first_batch(run, capsys):
    capsys.readouterr()
    assert main(["trace", run, "--step=1", "--json"]) == 0
    return json.dumps([sample["tokens"] for sample in json.loads(capsys.readouterr().out)])


@pytest.mark.parametrize("links", [True, False], ids=["linked", "copied"])
def test_a_longer_fork_redoes_its_steps_from_its_origin_though_the_trunk_has_removed_that(links, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    if not links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    random_binidx("other")
    train("trunk", *SHORT, *KEEP_ONE, "train.stop_at=4")
    fork = ["checkpoint.resume=trunk/job_0_ckpt_4", "checkpoint.new_data=true"]
    on_other = [*SHORT, "data.path=other", "model.vocab_size=257"]
    train("whole", *on_other, *fork, "train.steps=8")
    train("fork", *on_other, *fork, "train.steps=6")
    train("trunk", *SHORT, *KEEP_ONE)
    assert not Path("trunk/job_0_ckpt_4").exists()
    Path("fork/events.jsonl").unlink()
    Path("fork").rename("moved")
    train("moved", *on_other, "train.steps=8")
    assert_identical_runs("moved", "whole")


def test_a_fork_whose_origin_is_gone_refuses_to_start_anywhere_else():
    train("trunk", *SHORT, "train.stop_at=4")
    train("fork", *SHORT, "checkpoint.resume=trunk", "train.steps=6")
    shutil.rmtree("fork/starting_points")
    Path("trunk").rename("elsewhere")
    with pytest.raises(InputError, match="forked from.*is gone"):
        train("fork", *SHORT, "train.steps=8")
    train("fork", *SHORT, "train.steps=8", "checkpoint.resume=elsewhere")
    assert curve("fork", "step") == [5, 6, 7, 8]


def test_a_lora_and_a_lora_on_that_keep_their_base_when_its_run_continues():
    train("base", *SHORT, *KEEP_ONE, "train.stop_at=4")
    lora = ["eval.every=0", "lora.rank=2", "train.steps=4"]
    train("whole", *lora, "model.init_from=base")
    train("lora", *lora, "model.init_from=base", "train.stop_at=2")
    train("second", *lora, "model.init_from=lora")
    expected = llmtrain.load_model("second")(IDS)
    train("base", *SHORT, *KEEP_ONE)
    train("lora", *lora, "model.init_from=base")
    assert_identical_runs("lora", "whole")
    for folder in ("base", "lora", "whole"):
        shutil.rmtree(folder)
    Path("second").rename("moved")
    assert torch.equal(llmtrain.load_model("moved")(IDS), expected)


def test_a_longer_fine_tune_redoes_its_steps_from_the_weights_that_it_first_had():
    train("base", *SHORT, *KEEP_ONE, "train.stop_at=4")
    train("whole", "model.init_from=base", "train.steps=4")
    train("tuned", "model.init_from=base", "train.steps=2")
    train("base", *SHORT, *KEEP_ONE)
    train("tuned", "model.init_from=base", "train.steps=4")
    assert_identical_runs("tuned", "whole")


def test_a_redo_refuses_a_folder_whose_weights_have_changed():
    shutil.copytree(GOLDEN / "llama-mha", "base")
    random_binidx("data")
    settings = ["model.init_from=base", "data.path=data"]
    train("run", *settings, "train.steps=2")
    content = bytearray(Path("base/model.safetensors").read_bytes())
    content[-5000] ^= 1
    Path("base/model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match="other weights in base"):
        train("run", *settings, "train.steps=4")


def test_a_run_can_start_afresh_from_its_own_weights():
    train("run", *SHORT, "train.steps=2")
    shutil.copytree("run", "copy")
    train("whole", "model.init_from=copy", "train.steps=3")
    train("run", "model.init_from=run", "train.steps=2", "checkpoint.resume=never")
    train("run", "model.init_from=run", "train.steps=3")
    torch.testing.assert_close(final_weights("run"), final_weights("whole"), rtol=0, atol=0)


def test_a_milestone_that_was_moved_keeps_its_optimizer_state():
    settings = [*SHORT, *KEEP_ONE, "checkpoint.milestones=3"]
    train("run", *settings, "train.stop_at=5")
    Path("run/job_0_ckpt_3").rename("best")
    train("run", *settings)
    assert optimizer_steps("run") == [3, 8]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "exported"), [("llama2_tiny", "out"), ("rwkv4_tiny", "out.pth")])
def test_further_training_never_replays_the_order_of_its_base(model, exported, capsys):
    short = [f"model={model}", "train.steps=1", "eval.every=0"]
    train("first", *short)
    train("second", *short, "model.init_from=first")
    train("third", *short, "model.init_from=second")
    assert main(["export", "first", exported]) == 0
    train("of-export", *short, f"model.init_from={exported}", "data.tokenizer=bytes")
    batches = {run: first_batch(run, capsys) for run in ("first", "second", "third", "of-export")}
    assert len({batches[run] for run in ("first", "second", "third")}) == 3
    assert batches["of-export"] != batches["first"]


@pytest.mark.parametrize(
    "key", ["model.norm_eps=0.1", "model.num_layers=7", "model.init_std=0.5", "model.tie_embeddings=true"]
)
def test_an_architecture_key_that_was_typed_beside_init_from_is_refused(key):
    with pytest.raises(InputError, match=key.partition("=")[0]):
        train("run", f"model.init_from={GOLDEN / 'llama-mha'}", "data.tokenizer=bytes", key)


def test_a_key_that_the_family_of_the_base_lacks_is_refused_and_a_preset_yields():
    random_binidx("data")
    settings = [f"model.init_from={GOLDEN / 'rwkv4'}", "data.path=data", "train.steps=1"]
    with pytest.raises(InputError, match="model.hidden_dropout=0.1 cannot be applied"):
        train("run", *settings, "model.hidden_dropout=0.1")
    assert train("run", *settings, "model=llama2_70b").finished


@pytest.mark.slow
def test_a_run_that_went_back_to_a_checkpoint_that_was_moved_aside_never_returns_to_the_other_branch():
    settings = [*SHORT, "checkpoint.every=2", "checkpoint.keep_optimizer=9", "scheduler=constant"]
    train("whole", *settings, "train.steps=8")
    train("run", *settings, "train.steps=8")
    train("run", *settings, "train.steps=8", "checkpoint.resume=run/job_0_ckpt_2", "optimizer.lr=1e-5")
    (undone,) = Path("run").glob("job_0_ckpt_6_bak_*")
    train("run", *settings, "train.steps=7", f"checkpoint.resume={undone}")
    train("run", *settings, "train.steps=8")
    torch.testing.assert_close(final_weights("run"), final_weights("whole"), rtol=0, atol=0)
    train("run", *settings, "checkpoint.resume=run/job_0_ckpt_2", "train.stop_at=3")
    train("run", *settings, "train.steps=8")
    assert_identical_runs("run", "whole")


def test_a_run_that_has_lost_its_checkpoints_does_not_start_again_on_its_later_data():
    random_binidx("other")
    later = [*SHORT, *KEEP_ONE, "data.path=other", "checkpoint.new_data=true", "train.stop_at=4"]
    train("run", *SHORT, *KEEP_ONE, "train.stop_at=2")
    train("run", *later)
    next(Path("run").glob("job_0_ckpt_4/*.pt")).write_bytes(b"damaged")
    with pytest.raises(InputError, match="needs optimizer state"):
        train("run", *later)


def test_a_fork_that_has_lost_its_state_and_its_checkpoints_does_not_start_from_random_weights():
    train("trunk", *SHORT, "train.stop_at=2")
    shutil.rmtree(train("fork", *SHORT, "checkpoint.resume=trunk", "train.steps=3").checkpoint)
    Path("fork/run_state.json").unlink()
    with pytest.raises(InputError, match="started from a checkpoint"):
        train("fork", *SHORT)


def test_a_fork_that_began_inside_a_decay_is_not_made_longer():
    wsd = [*SHORT, "scheduler=wsd", "scheduler.decay_ratio=0.5", "train.steps=8"]
    train("trunk", *wsd, "train.stop_at=7")
    train("fork", *wsd, "checkpoint.resume=trunk")
    with pytest.raises(InputError, match="forked at step 7"):
        train("fork", *wsd, "train.steps=20")


@pytest.mark.slow
def test_repeat_check_and_an_exported_adapter_use_what_the_run_has_kept():
    random_binidx("other")
    train("base", *SHORT, *KEEP_ONE, "train.stop_at=4")
    train("lora", "model.init_from=base", "lora.rank=2", "train.steps=2")
    fork = [*SHORT, "data.path=other", "train.steps=6"]
    train("fork", *fork, "checkpoint.resume=base", "checkpoint.new_data=true")
    assert main(["export", "lora", "adapter", "--format=adapter"]) == 0
    train("base", *SHORT, *KEEP_ONE)
    for run in ("lora", "fork"):
        assert main(["repeat", run]) == 0
        assert_identical_runs(f"{run}-repeat", run)
    torch.testing.assert_close(llmtrain.load_model("adapter")(IDS), llmtrain.load_model("lora")(IDS))
    assert main(["check", *TINY, "run.dir=fork", *fork, "train.steps=9"]) == 0


def in_the_folder_of_its_rank(arguments):
    os.chdir(f"node{os.environ['RANK']}")
    command_line(arguments)


@pytest.mark.slow
def test_ranks_that_find_different_bases_do_not_train_on_a_mixture():
    for rank in range(2):
        train(f"node{rank}/base", *SHORT, f"train.stop_at={rank + 1}")
    port, arguments = free_port(), [*TINY, f"run.dir={Path('run').absolute()}", "model.init_from=base"]
    places = [RankInfo(rank, 2, rank, 2).environment("127.0.0.1", port) for rank in range(2)]
    statuses, errors = zip(*outcomes_of(in_the_folder_of_its_rank, arguments, places), strict=True)
    assert statuses == (2, 2) and "Rank 0 finds other weights" in "".join(errors)
