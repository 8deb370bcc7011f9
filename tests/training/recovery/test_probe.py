"""Hard batches are no divergence, and a real one is caught though the training loss is very noisy."""

import json
import random
import string
from pathlib import Path

import pytest

from llmtrain.data.sources import embedded
from llmtrain.errors import Failure, InputError
from llmtrain.monitor.events import read_events
from llmtrain.training.loop import Trainer
from tests.helpers import exhaustive, optimizer_steps, train

pytestmark = pytest.mark.slow

SEEDS = [0, 1, exhaustive(2), exhaustive(3)]
COMMON = ["train.global_batch_size=1", "model.num_layers=1", "eval.every=0", "train.steps=200"]


def letters(rng, count):
    return "".join(rng.choices(string.ascii_lowercase, k=count))


def examples(pairs):
    Path("sft.jsonl").write_text("".join(json.dumps({"prompt": q, "completion": a}) + "\n" for q, a in pairs))
    return ["data=sft", "data.path=sft.jsonl", "data.template=plain", "data.seq_len=96", "data.pack=false"]


def mixed_text(rng, seed):
    Path("text.txt").write_text(letters(rng, 8000) + "tick tock " * 800)
    return ["data.path=text.txt"]


def rare_hard_text(rng, seed):
    Path("text.txt").write_text("tick tock " * 1100 + letters(rng, 5000))
    return ["data.path=text.txt", "optimizer.lr=1e-2"]


def fine_tuning(rng, seed):
    return examples((one["input"], one["output"]) for one in rng.sample(embedded.examples(), 40))


def short_and_long_answers(rng, seed):
    return examples((f"q{number}", rng.choice(["yes", letters(rng, 60)])) for number in range(60))


def more_dropout(rng, seed):
    Path("text.txt").write_text("".join(rng.choices(["tick tock ", "ding dong "], k=2000)))
    train("run", *COMMON, "data.path=text.txt", f"run.seed={seed}", "train.stop_at=90")
    return ["data.path=text.txt", f"model.hidden_dropout={rng.choice([0.5, 0.9])}", "model.attention_dropout=0.5"]


def plant_a_huge_update(monkeypatch, at):
    real = Trainer.train_step

    def with_a_huge_update(run, step):
        with pytest.MonkeyPatch.context() as patch:
            update, is_due = run.engine.update, run.timeline.order.batch_of(step) == at
            patch.setattr(run.engine, "update", lambda lr, scale: update(3.0 if is_due else lr, scale))
            return real(run, step)

    monkeypatch.setattr(Trainer, "train_step", with_a_huge_update)


@pytest.fixture(params=[mixed_text, rare_hard_text, fine_tuning, short_and_long_answers, more_dropout])
def uneven(request, seed):
    return [*COMMON, f"run.seed={seed}", *request.param(random.Random(seed), seed)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_healthy_run_with_very_uneven_batches_never_rolls_back(uneven):
    assert train("run", *uneven).finished
    assert not read_events(Path("run"), "rollback")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_planted_divergence_is_caught(uneven, seed, monkeypatch):
    """By one huge update, or by a resume with a huge learning rate, also together with another batch size."""
    at, change = 100 + 7 * seed, []
    if seed % 2:
        train("run", *uneven, f"train.stop_at={at}")
        change = ["optimizer.lr=3", f"train.global_batch_size={seed}"]
    else:
        plant_a_huge_update(monkeypatch, at)
    with pytest.raises(Failure, match="has diverged"):
        train("run", *uneven, *change, "divergence.max_rollbacks=0")


SHORT = ["model.num_layers=1", "eval.every=0", "train.steps=80", "checkpoint.every=10"]


def test_a_divergence_in_the_last_steps_is_rolled_back(monkeypatch):
    plant_a_huge_update(monkeypatch, at=74)
    assert train("run", *SHORT).loss < 3.5
    assert len(read_events(Path("run"), "rollback")) == 1


def test_a_checkpoint_saved_just_after_a_bad_update_does_not_displace_the_good_one(monkeypatch):
    """The training loss is still healthy at that save, so only the probe can tell."""
    plant_a_huge_update(monkeypatch, at=43)
    train("run", *SHORT, "checkpoint.keep_optimizer=1", "train.stop_at=43")
    assert optimizer_steps("run") == [40, 43]


def test_a_change_of_settings_does_not_make_a_diverged_model_the_measure_of_health(monkeypatch):
    plant_a_huge_update(monkeypatch, at=40)
    train("run", *SHORT, "train.stop_at=45")
    with pytest.raises(InputError, match="may have diverged.*model.hidden_dropout"):
        train("run", *SHORT, "model.hidden_dropout=0.1")
    assert train("run", *SHORT, "train.steps=90", "checkpoint.keep=2", "checkpoint.keep_optimizer=1").loss < 3.5


@pytest.mark.parametrize(
    ("run", "resume", "advice"),
    [
        ("run", "auto", "checkpoint.resume=run/job_0_ckpt_30"),
        ("run", "run/job_0_ckpt_30", "checkpoint.resume=run/job_0_ckpt_30"),
        ("fork", "run", "Run it again"),
    ],
)
def test_after_a_divergence_a_lower_learning_rate_starts_from_the_last_good_checkpoint(run, resume, advice):
    train("run", *SHORT, "train.stop_at=30")
    settings = [*SHORT, f"checkpoint.resume={resume}", "checkpoint.every=5", "divergence.max_rollbacks=0"]
    with pytest.raises(Failure, match=advice):
        train(run, *settings, "optimizer.lr=3")
    assert train(run, *settings, "optimizer.lr=1e-3").loss < 3.5
    assert read_events(Path(run), "start")[-1]["step"] == 30


def test_a_model_that_has_memorised_its_data_may_be_warmed_up_again():
    Path("text.txt").write_text("".join(embedded.documents())[:1500])
    small = ["data.path=text.txt", "train.global_batch_size=4", "data.val_fraction=0", "eval.every=0"]
    small += ["divergence.max_rollbacks=0"]
    assert train("base", *small, "train.steps=300").loss < 0.5
    assert train("tuned", *small, "model.init_from=base", "optimizer.lr=1e-2", "train.steps=100").finished
    restarts = ["scheduler=cosine_with_restarts", "scheduler.cycles=2", "optimizer.lr=1e-2", "train.steps=400"]
    assert train("restarts", *small, *restarts).finished
