"""The learning rate across changes of a run's batch size and length."""

from pathlib import Path

import pytest

from llmtrain import InputError
from llmtrain.cli import main
from tests.helpers import TINY, assert_identical_runs, curve, optimizer_steps, train

SHORT = ["eval.every=0", "model.num_layers=1"]


@pytest.mark.parametrize("length", ["train.tokens=3200", "train.epochs=1"])
def test_with_a_length_in_tokens_the_learning_rate_is_a_function_of_tokens(length):
    Path("text.txt").write_text("a" * 3200)
    settings = [*SHORT, length, "train.steps=null", "data.path=text.txt", "data.val_fraction=0"]
    train("whole", *settings, "train.global_batch_size=1")
    train("run", *settings, "train.global_batch_size=1", "train.stop_at=20")
    train("run", *settings, "train.global_batch_size=8")
    assert curve("run", "lr") == curve("whole", "lr")[:20] + curve("whole", "lr")[20::8]


@pytest.mark.parametrize(
    "first",
    ["checkpoint.keep=1", "checkpoint.final_optimizer=true", "checkpoint.every=1 checkpoint.keep=1", "train.stop_at=9"],
)
@pytest.mark.slow
def test_a_longer_wsd_run_continues_from_where_its_decay_began(first, capsys):
    wsd = [*SHORT, "scheduler=wsd", "scheduler.decay_ratio=0.4"]
    train("whole", *wsd, "train.steps=25", "scheduler.warmup_steps=1")
    train("run", *wsd, *first.split())
    train("fork", *wsd, "train.steps=25", "checkpoint.resume=run")
    capsys.readouterr()
    train("run", *wsd, "train.steps=25")
    assert "Resuming from step 6" in capsys.readouterr().out
    assert_identical_runs("run", "whole")
    assert curve("fork") == curve("whole")[6:]
    assert {6, 15} <= set(optimizer_steps("run"))


def test_the_warm_up_of_a_longer_wsd_run_stays_as_it_was():
    train("run", *SHORT, "scheduler=wsd")
    for stop in (11, 13):
        train("run", *SHORT, "scheduler=wsd", "train.steps=1000", f"train.stop_at={stop}")
    assert curve("run", "lr")[1:] == [3e-3] * 12


def test_a_warm_up_that_is_longer_than_the_run_is_refused():
    settings = ["scheduler.warmup_steps=2000", "train.steps=12"]
    with pytest.raises(InputError, match="scheduler.warmup_steps=2000 is longer than the run"):
        train("run", *settings)
    assert not Path("run").exists()
    assert main(["plan", *TINY, *settings]) == 2
