"""Hard batches are no divergence, and a real one is caught though the training loss is very noisy."""

import json
import random
import string
from pathlib import Path

import pytest

from llmtrain.data import embedded
from llmtrain.errors import Failure
from llmtrain.monitor.events import read_events
from llmtrain.training import loop
from tests.helpers import train

pytestmark = pytest.mark.slow

SEEDS = range(4)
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
    at, real, change = 100 + 7 * seed, loop.train_step, []

    def with_a_huge_update(run, step):
        with pytest.MonkeyPatch.context() as patch:
            update = run.engine.update
            patch.setattr(run.engine, "update", lambda lr, scale: update(3.0 if step == at else lr, scale))
            return real(run, step)

    if seed % 2:
        train("run", *uneven, f"train.stop_at={at}")
        change = ["optimizer.lr=3", f"train.global_batch_size={seed}"]
    else:
        monkeypatch.setattr(loop, "train_step", with_a_huge_update)
    with pytest.raises(Failure, match="has diverged"):
        train("run", *uneven, *change, "divergence.max_rollbacks=0")
