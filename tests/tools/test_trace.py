import json
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmtrain import InputError, open_binidx
from llmtrain.cli import main
from llmtrain.data.batches import Batches
from llmtrain.data.order import Order, Phase, Share
from tests.forking import command_line_killed_at, forked
from tests.helpers import (
    TINY,
    assert_identical_runs,
    curve,
    metrics,
    random_binidx,
    saved_steps,
    train,
    wait_for,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def given_to_the_loop(monkeypatch):
    """By step, the tokens and weights of each row."""
    seen, real = {}, Batches.training

    def spy(batches, step):
        parts = real(batches, step)
        seen[step] = [row for part in parts for row in zip(part.tokens.tolist(), part.weights.tolist(), strict=True)]
        return parts

    monkeypatch.setattr(Batches, "training", spy)
    return seen


@pytest.fixture
def trace(capsys):
    def traced(run, step, *more):
        capsys.readouterr()
        assert main(["trace", run, "--step", str(step), "--json", *more]) == 0
        return json.loads(capsys.readouterr().out)

    return traced


def rows(samples):
    return [(sample["tokens"], sample["weights"]) for sample in samples]


def test_trace_is_what_the_loop_was_given_in_every_phase_and_names_the_documents(given_to_the_loop, trace, monkeypatch):
    for seed, name in enumerate("abc"):
        random_binidx(name, 600, seed=seed)
    train("run", "data.path=[a,b]", "data.weights=[3,1]", "train.stop_at=3")
    train("run", "data.path=[a,b]", "data.weights=[3,1]", "train.stop_at=5", "train.global_batch_size=3")
    later = ["data.path=[c,a]", "checkpoint.new_data=true", "data.mask_documents=true", "train.skip_batches=[[8,9]]"]
    train("fork", *later, "checkpoint.resume=run")
    home = Path.cwd()
    monkeypatch.chdir(home.parent)
    for step in range(1, 11):
        samples = trace(str(home / "fork"), step)
        assert rows(samples) == given_to_the_loop[step]
        for sample in samples:
            parts = [
                open_binidx(home / p["file"])[p["document"]][p["offset"] :][: p["length"]] for p in sample["sources"]
            ]
            assert np.concatenate(parts).tolist() == sample["tokens"]


def test_trace_names_the_text_behind_cached_and_prepared_data_and_follows_a_move(trace, capsys):
    Path("d").mkdir()
    texts = {f"d/{name}.jsonl": [f"{name} says {n} " * (n % 4) for n in range(40)] for name in "ab"}
    for name, documents in texts.items():
        Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    main(["prepare", "d", "--tokenizer=bytes", "--output=prepared"])
    for run in ("d", "prepared"):
        train(f"run-{run}", f"data.path={run}", "train.steps=1")
        for sample in trace(f"run-{run}", 1):
            found = []
            for place in sample["sources"]:
                origin = place.get("prepared_from", place)
                ids = [
                    *texts[str(Path(origin["file"]).resolve().relative_to(Path.cwd()))][origin["document"]].encode(),
                    256,
                ]
                found += ids[place["offset"] :][: place["length"]]
            assert found == sample["tokens"]
    before = trace("run-d", 1)
    shutil.move("d", "moved")
    assert main(["trace", "run-d", "--step=1"]) == 2
    assert "--data" in capsys.readouterr().err
    assert rows(trace("run-d", 1, "--data", "moved")) == rows(before)
    assert main(["trace", "run-d", "--step=1", "--data=moved/a.jsonl"]) == main(["trace", "run-d", "--step=2"]) == 2
    assert main(["trace", "run-prepared", "--step=1"]) == 0
    assert " says " in capsys.readouterr().out


def test_trace_of_packed_examples(given_to_the_loop, trace):
    train("run", "data=sft", "data.seq_len=100", "train.steps=2")
    assert rows(trace("run", 2)) == given_to_the_loop[2]


spans = st.lists(st.tuples(st.integers(1, 25), st.integers(0, 4)).map(lambda pair: (pair[0], sum(pair))), max_size=4)


@given(spans, st.integers(1, 12), st.integers(1, 4))
def test_skipping_leaves_out_the_named_batches_and_nothing_else(skipped, change_at, size):
    shares = (Share("a", "a", 1000, 0, 0.7), Share("b", "b", 1000, 0, 0.3))
    plain = Order(0, [Phase(1, size, shares)])
    skipping = plain.skipping(skipped)
    kept = [batch for batch in range(1, 60) if not any(first <= batch <= last for first, last in skipped)]
    for step in range(1, 25):
        assert [skipping.sample(step, row) for row in range(size)] == [
            plain.sample(kept[step - 1], row) for row in range(size)
        ]
    changed = skipping.continued(change_at, size + 1, shares)
    drawn = [changed.sample(step, row) for step in range(1, 25) for row in range(size + (step > change_at))]
    assert len(set(drawn)) == len(drawn) == changed.samples_through(24)


def test_skipped_batches_stay_skipped_across_restarts_and_cannot_be_named_too_late(given_to_the_loop):
    train("plain", "train.steps=13")
    plain = dict(given_to_the_loop)
    train("run", "train.skip_batches=[[3,5]]", "train.stop_at=4")
    with pytest.raises(InputError, match=r"train.skip_batches has \[2,5\].*checkpoint.resume=FOLDER"):
        train("run", "train.skip_batches=[[2,5]]")
    train("run")
    assert [given_to_the_loop[step] for step in range(1, 11)] == [plain[batch] for batch in (1, 2, *range(6, 14))]


def test_each_source_has_its_own_validation_loss_and_a_repeated_one_is_warned_of(capsys):
    random_binidx("noise", 4000, seed=1)
    random_binidx("bits", 700, vocab_size=2)
    settings = ["data.val_fraction=0.2", "eval.max_tokens=0", "train.steps=20"]
    train("run", "data.path=[noise,bits]", "data.weights=[1,3]", *settings)
    said = capsys.readouterr()
    assert f"Warning: bits is repeated {120 / 17:.3g} times" in said.err and "noise is repeated" not in said.err
    assert "75.0% of the batches" in said.out
    (line,) = metrics("run", "val_loss")
    assert line["val_loss/bits"] < 2 < 4 < line["val_loss/noise"]
    assert line["val_loss"] == pytest.approx((25 * line["val_loss/noise"] + 4 * line["val_loss/bits"]) / 29)
    train("by default", "data.path=[noise,bits]", "train.steps=1")
    assert "bits is too small to hold any of it out" in capsys.readouterr().err
    assert set(metrics("by default", "val_loss")[0]) == {"step", "val_loss", "val_loss/noise"}


def test_wsd_run_forked_at_a_milestone_onto_unseen_data_and_killed_resumes_exactly():
    random_binidx("web", 9000)
    random_binidx("books", 9000, seed=1)
    train("trunk", "scheduler=wsd", "data.path=web", "train.steps=30", "checkpoint.milestones=[10]")
    fork = [
        "scheduler=wsd",
        "data.path=[web,books]",
        "checkpoint.resume=trunk/job_0_ckpt_10",
        "checkpoint.new_data=true",
    ]
    fork += ["train.steps=70", "scheduler.decay_steps=55", "checkpoint.every=4"]
    with forked(partial(command_line_killed_at, 23), [*TINY, *fork, "run.dir=killed"]) as process:
        wait_for(lambda: process.poll() is not None)
    assert process.poll() == -signal.SIGKILL
    assert saved_steps("killed")[-1] in (16, 20)  # The last save may still have been under way.
    train("killed", *fork)
    train("whole", *fork)
    assert_identical_runs("killed", "whole")
    assert curve("whole", "step")[0] == 11
