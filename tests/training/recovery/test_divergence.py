import json
import math
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from llmtrain.cli import main
from llmtrain.config.compose import Composer
from llmtrain.config.schema import DivergenceConfig
from llmtrain.data.order import Order, Phase, Share
from llmtrain.data.sources import embedded
from llmtrain.errors import Failure
from llmtrain.monitor.events import read_events
from llmtrain.training.loop import Trainer
from llmtrain.training.recovery.divergence import DivergenceDetector
from tests.helpers import (
    assert_identical_runs,
    curve,
    optimizer_steps,
    random_binidx,
    train,
    train_on_ranks,
    write_binidx,
)

pytestmark = pytest.mark.slow

RUN = [
    "train.steps=90",
    "data.val_path=../held-out",
    "eval.max_tokens=4096",
    "model.vocab_size=257",
    "model.num_layers=1",
]
SAMPLES, GARBAGE = 3000, range(45, 60)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """A run on text, and beside it that text with noise in the samples of 15 batches in a row."""
    folder = tmp_path_factory.mktemp("divergence")
    ids = np.frombuffer("".join(embedded.documents()).encode(), np.uint8)
    write_binidx(folder / "held-out", [ids[200_000:300_000]], 257)
    text = ids[: SAMPLES * 32 + 1].copy()
    write_binidx(folder / "text", [text], 257)
    order, chance = Order(0, [Phase(1, 8, (Share("", "", SAMPLES, 0, 1.0),))]), np.random.default_rng(0)
    for number in (order.sample(step, row)[1] for step in GARBAGE for row in range(8)):
        text[32 * number + 1 : 32 * number + 32] = chance.integers(256, size=31)
    write_binidx(folder / "noisy", [text], 257)
    train(folder / "run", *on(folder / "run", "text"))
    return folder / "run"


def on(clean, data):
    return [*RUN, f"data.path={clean.parent / data}", f"data.val_path={clean.parent / 'held-out'}"]


@pytest.fixture
def at_batches(monkeypatch):
    """Do something to the run before the steps that take those batches."""

    def arrange(batches, harm):
        real = Trainer.train_step

        def step_with_harm(run, step):
            with pytest.MonkeyPatch.context() as patch:
                if run.timeline.order.batch_of(step) in batches:
                    harm(run, patch)
                return real(run, step)

        monkeypatch.setattr(Trainer, "train_step", step_with_harm)

    return arrange


def poison(run, patch):
    real = run.batches.training
    patch.setattr(run.batches, "training", lambda step: [b._replace(weights=b.weights * math.nan) for b in real(step)])


def huge_update(run, patch):
    real = run.engine.update
    patch.setattr(run.engine, "update", lambda rate, scale: real(3000 * rate, scale))


def assert_near(run, clean):
    assert curve(run, "val_loss")[-1] == pytest.approx(curve(clean, "val_loss")[-1], abs=0.05)
    assert curve(run, "step")[:-1] == list(range(1, 91))


def test_one_poisoned_batch_is_skipped_and_logged_whatever_the_log_interval(clean, at_batches):
    at_batches({33}, poison)
    train("run", *on(clean, "text"))
    assert_near("run", clean)
    assert not read_events(Path("run"), "rollback")
    train("sparse", *on(clean, "text"), "log.every=40")
    assert [step for step, loss in zip(curve("sparse", "step"), curve("sparse"), strict=False) if loss is None] == [33]


@pytest.mark.parametrize(("batches", "harm"), [(range(41, 55), poison), ({41}, huge_update)], ids=["poison", "spike"])
def test_run_rolls_back_and_ends_near_the_clean_one(clean, at_batches, batches, harm):
    at_batches(batches, harm)
    train("run", *on(clean, "text"), "checkpoint.every=10")
    assert len(read_events(Path("run"), "rollback")) == 1
    assert_near("run", clean)


def test_a_rollback_keeps_the_data_that_the_run_started_with(at_batches):
    Path("data").mkdir()
    random_binidx("data/first")
    at_batches(range(4, 20), lambda run, patch: (poison(run, patch), random_binidx("data/later", seed=1)))
    train("run", "data.path=data", "train.steps=20", "checkpoint.every=2")
    before, *after = read_events(Path("run"), "start")
    assert after
    assert [start["phases"] for start in after] == [before["phases"]] * len(after)


def test_without_rollback_the_spike_does_lasting_harm(clean, at_batches, capsys):
    at_batches({41}, huge_update)
    train("run", *on(clean, "text"), "divergence.rollback=false", "checkpoint.every=10", "checkpoint.keep_optimizer=1")
    assert optimizer_steps("run") == [40, 80], "the last good checkpoint stays"
    assert curve("run", "val_loss")[-1] > curve(clean, "val_loss")[-1] + 0.3
    assert "has been high since step 42" in capsys.readouterr().err
    assert not any(job.config.divergence.rollback for job in Composer().jobs(["run.seed=1,2"], sweep=True))


def test_rollback_gives_one_result_whatever_the_checkpoints_restarts_and_ranks_and_trace_follows(clean, capsys):
    settings = on(clean, "noisy")
    train("whole", *settings)
    (rollback,) = read_events(Path("whole"), "rollback")
    assert rollback["onset"] == GARBAGE[0]
    assert_near("whole", clean)
    for stop in (38, 49, "null"):
        train("parts", *settings, "checkpoint.every=6", f"train.stop_at={stop}", "checkpoint.resume=auto")
    assert_identical_runs("parts", "whole")
    train_on_ranks(2, [("ranks", [*settings, "zero=stage2", "checkpoint.every=20", "checkpoint.resume=never"])])
    assert curve("ranks") == pytest.approx(curve("whole"), abs=1e-4)
    assert main(["repeat", "whole"]) == 0
    assert_identical_runs("whole-repeat", "whole")

    def share_of_noise(*more):
        capsys.readouterr()
        main(["trace", "whole", "--step=50", "--json", *more])
        return np.mean(np.array([sample["tokens"] for sample in json.loads(capsys.readouterr().out)]) > 127)

    assert share_of_noise() < 0.01 < 0.3 < share_of_noise("--abandoned=1")
    abandoned = [json.loads(line) for line in Path("whole/metrics.abandoned.jsonl").read_text().splitlines()]
    assert abandoned[-1]["step"] == rollback["step"] and abandoned[-1]["loss"] > 5


def test_diverged_state_never_displaces_the_good_checkpoint_and_rollbacks_are_bounded(clean, at_batches):
    at_batches(range(31, 10**6), huge_update)
    with pytest.raises(Failure, match="rolled back 1 time.*checkpoint.resume=run/job_0_ckpt_"):
        train(
            "run",
            *on(clean, "text"),
            "checkpoint.every=1",
            "checkpoint.keep=1",
            "checkpoint.keep_optimizer=1",
            "divergence.max_rollbacks=1",
        )
    assert read_events(Path("run"), "start")[1]["step"] == 30
    assert optimizer_steps("run")[0] == 30
    assert all(
        weight.abs().max() < 2 for weight in torch.load(next(Path("run").glob("*_30/*.pt")), weights_only=True).values()
    )


def test_fork_that_diverges_at_once_goes_back_to_where_it_began_and_keeps_a_signal(clean, at_batches):
    train("trunk", *on(clean, "text"), "train.stop_at=30")

    def poison_and_signal(run, patch):
        poison(run, patch)
        if run.detector._checked_through == 40 and run._unread:  # Step 42 begins, and step 41 is unread.
            shutil.copytree(clean / "job_0_ckpt_90", "trunk/job_0_ckpt_90")
            signal.raise_signal(signal.SIGTERM)

    at_batches(range(33, 46), poison_and_signal)
    result = train("fork", *on(clean, "text"), "checkpoint.resume=trunk")
    assert (result.step, result.interrupted) == (31, True)
    assert [event["skipped"] for event in read_events(Path("fork"), "rollback")] == [[31, 52]]
    shutil.rmtree(result.checkpoint)
    train("fork", *on(clean, "text"), "train.stop_at=50")
    assert curve("fork", "step") == list(range(31, 51)) and None not in curve("fork")


@pytest.mark.parametrize("noise", [0.02, 0.3, 1.0])
def test_a_long_noisy_healthy_curve_never_diverges(noise):
    chance, detector = random.Random(0), DivergenceDetector(DivergenceConfig(), None, 8, 257, lambda step: 1.0)
    for step in range(1, 20_000):
        outlier = 3.0 * (chance.random() < 0.02)
        detector.check_step(step, 2 + 8 / math.sqrt(step) + noise * chance.lognormvariate(0, 0.6) + outlier, 1.0)
        assert detector.state()["strikes"] < DivergenceConfig.patience


def test_a_real_noisy_run_and_a_phase_on_harder_data_never_roll_back(clean):
    settings = [
        *on(clean, "text"),
        "train.steps=400",
        "train.global_batch_size=1",
        "scheduler=cosine_with_restarts",
        "scheduler.cycles=4",
    ]
    train("run", *settings, "train.stop_at=350")
    assert np.std(np.diff(curve("run"))) > 0.4
    write_binidx(Path("noise"), [np.random.default_rng(0).integers(256, size=9000)], 257)
    assert train("run", *settings, "data.path=noise", "checkpoint.new_data=true").finished
    assert not read_events(Path("run"), "rollback")
