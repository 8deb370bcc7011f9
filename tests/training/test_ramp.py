"""Batch-size ramps, and learning rate schedules in tokens."""

import json
import math
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmtrain import InputError
from llmtrain.cli import main
from llmtrain.config.schema import Config
from llmtrain.data.order import Order, Phase, Share
from llmtrain.engine.base import Engine
from llmtrain.monitor import progress
from llmtrain.monitor.events import read_events
from llmtrain.training.loop import Trainer
from llmtrain.training.timeline import Timeline
from tests.helpers import TINY, assert_identical_runs, assert_same_curve, curve, optimizer_steps, train, train_on_ranks

SHORT = ["eval.every=0", "model.num_layers=1"]
# In sequences of 32 tokens: batches of 1 until 3, of 5 until 12, and of 8 until 40.
LENGTH = ["train.steps=null", "train.tokens=1280"]
RAMP = [*SHORT, *LENGTH, "train.batch_ramp=[[1,96],[5,384]]"]
SIZES = [1, 1, 1, 5, 5, 8, 8, 8, 8]
SHARES = Share("a", "a", 50, 0, 0.3), Share("b", "b", 70, 0, 0.7)


def batch_sizes(run_dir):
    tokens = [0, *curve(run_dir, "tokens")]
    return [(after - before) // 32 for before, after in pairwise(tokens)]


def traced(run_dir, step, capsys):
    capsys.readouterr()
    assert main(["trace", run_dir, f"--step={step}", "--json"]) == 0
    return [sample["tokens"] for sample in json.loads(capsys.readouterr().out)]


@given(
    ramp=st.lists(st.tuples(st.integers(1, 7), st.integers(1, 6)), max_size=4),
    skips=st.lists(st.tuples(st.integers(1, 20), st.integers(0, 5)), max_size=3),
)
def test_a_ramp_cuts_the_same_samples_into_other_batches_and_a_skip_drops_whole_ones(ramp, skips):
    skipped = [(first, first + more) for first, more in skips]
    order, singly = Order(3, [Phase(1, 8, SHARES, tuple(ramp))], skipped), Order(3, [Phase(1, 1, SHARES)])
    samples = (singly.sample(step, 0) for step in range(1, 10**4))
    sizes = [size for size, count in ramp for _ in range(count)] + [8] * 45
    batches = [[next(samples) for _ in range(size)] for size in sizes]
    kept = [one for number, one in enumerate(batches, 1) if not any(a <= number <= b for a, b in skipped)][:25]
    total = 0
    for step, batch in enumerate(kept, 1):
        assert [order.sample(step, row) for row in range(order.batch_size(step))] == batch
        assert order.steps_for_samples(total + 1) == order.steps_for_samples(total + len(batch)) == step
        total += len(batch)
    stages = Timeline(Config(), order, 25, "", None).stages
    assert [size for size, steps in stages for _ in range(steps)] == list(map(len, kept))


def test_the_learning_rate_follows_the_tokens_and_every_micro_batch_has_one_shape(monkeypatch):
    real, shapes = Engine.forward_backward, set()

    def recording(engine, batches, scale):
        shapes.update(batch.tokens.shape for batch in batches)
        return real(engine, batches, scale)

    monkeypatch.setattr(Engine, "forward_backward", recording)
    train("run", *RAMP, "scheduler=linear", "scheduler.warmup_tokens=100", "scheduler.decay_tokens=1100")
    assert batch_sizes("run") == SIZES
    assert len(shapes) == 1
    before = [0, *curve("run", "tokens")[:-1]]
    assert curve("run", "lr") == pytest.approx([3e-3 * max(min(n / 100, (1100 - n) / 1000), 0) for n in before])


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ("train.steps=null train.tokens=1280 train.batch_ramp=[[2,0.1],[4,0.5]]", [2, 2, 4, 4, 4, 4, 8, 8, 8]),
        ("train.steps=null train.epochs=1 train.batch_ramp=[[2,0.1],[4,0.5]]", [2, 2, 4, 4, 4, 4, 8, 8, 8]),
        ("train.steps=6 train.batch_ramp=[[2,0.5]]", [2, 2, 2, 8, 8, 8]),
    ],
)
def test_a_ramp_in_fractions_of_the_run(settings, sizes, capsys):
    Path("text.txt").write_text("a" * 1280)
    settings = [*SHORT, *settings.split(), "data.path=text.txt", "data.val_fraction=0"]
    settings += ["scheduler=linear", "scheduler.warmup_steps=0"]
    assert main(["plan", *TINY, *settings, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert [stage["batch_size"] for stage in plan["batch_stages"] for _ in range(stage["steps"])] == sizes
    assert (plan["steps"], plan["tokens"]) == (len(sizes), 32 * sum(sizes))
    assert plan["speed"]["days"] * 86400 < 0.9 * plan["steps"] * plan["speed"]["step_seconds"]
    train("run", *settings)
    assert batch_sizes("run") == sizes
    assert curve("run", "lr")[1] == pytest.approx(3e-3 * (1 - 2 / (40 if len(sizes) == 9 else 32)))


@pytest.mark.slow
def test_a_ramp_resumes_bit_for_bit_and_trace_repeat_and_check_follow_it(capsys, monkeypatch):
    train("whole", *RAMP)
    for stop in (2, 3, 4, 7, "null"):
        train("parts", *RAMP, f"train.stop_at={stop}")
    assert_identical_runs("parts", "whole")
    assert main(["repeat", "parts"]) == 0
    assert_identical_runs("parts-repeat", "whole")
    train("flat", *SHORT, "train.steps=2")
    ramped = [sample for step in range(1, 7) for sample in traced("parts", step, capsys)]
    assert ramped[:16] == traced("flat", 1, capsys) + traced("flat", 2, capsys)

    real, sizes = Trainer.train_step, []
    monkeypatch.setattr(
        Trainer, "train_step", lambda run, step: sizes.append(run.timeline.order.batch_size(step)) or real(run, step)
    )
    assert main(["check", *TINY, *RAMP, "run.dir=checked"]) == 0
    assert sizes == [1, 8, 8, 8, 8, 8]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "change", "rest"),
    [
        (2, "train.batch_ramp=[[3,256]]", [3, 3, 8, 8, 8, 8]),
        (4, "train.batch_ramp=[]", [8, 8, 8, 8]),
        (6, "train.batch_ramp=[[4,900]]", [4, 4, 8, 8]),
        (2, "train.global_batch_size=16", [1, 5, 5, 16, 16]),
    ],
)
def test_a_changed_ramp_applies_from_the_tokens_that_are_done(stop, change, rest, capsys):
    train("run", *RAMP, f"train.stop_at={stop}")
    train("run", *RAMP, change, f"train.stop_at={stop + 1}")
    train("run", *RAMP, change)
    assert batch_sizes("run") == SIZES[:stop] + rest
    train("flat", *SHORT, "train.steps=1", "train.global_batch_size=40")
    samples = [sample for step in range(1, stop + len(rest) + 1) for sample in traced("run", step, capsys)]
    assert samples[:40] == traced("flat", 1, capsys)
    assert main(["repeat", "run"]) == 0
    assert_identical_runs("run-repeat", "run")


@pytest.mark.slow
def test_a_longer_run_stretches_a_ramp_in_fractions_unless_it_has_ended():
    settings = [*SHORT, *LENGTH, "train.batch_ramp=[[4,0.2]]", "scheduler=wsd", "scheduler.decay_tokens=300"]
    train("during", *settings, "train.stop_at=1")
    train("during", *settings, "train.tokens=2560")
    assert batch_sizes("during") == [4] * 4 + [8] * 8
    train("after", *settings)
    assert optimizer_steps("after") == [5], "the decay begins at 980 tokens, in step 5"
    train("after", *settings, "train.tokens=5120")
    assert batch_sizes("after") == [4] * 2 + [8] * 19


@pytest.mark.slow
def test_a_rollback_across_a_stage_skips_the_bad_samples_whatever_its_checkpoint(monkeypatch):
    real = Trainer.train_step

    def with_bad_samples(run, step):
        order, batches = run.timeline.order, run.batches.training(step)
        if 20 < sum(order.consumed_through(step).values()) <= 44:
            for batch in batches:
                batch.weights.fill_(math.nan)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(run.batches, "training", lambda _: batches)
            return real(run, step)

    monkeypatch.setattr(Trainer, "train_step", with_bad_samples)
    settings = [*SHORT, "train.steps=24", "train.batch_ramp=[[1,640]]", "divergence.patience=2"]
    train("from-0", *settings)
    train("saved", *settings, "checkpoint.every=4")
    assert [event["skipped"] for event in read_events(Path("saved"), "rollback")] == [[19, 24]]
    assert batch_sizes("saved") == [1] * 18 + [8] * 6
    assert_identical_runs("saved", "from-0")


@pytest.mark.slow
def test_every_engine_gives_the_same_curve_under_a_ramp():
    settings = [*RAMP, "model.num_layers=4", "train.micro_batch_size=2"]
    layouts = ["zero=none", "zero=stage0", "zero=stage1", "zero=stage2", "zero=stage3", "parallel.shard=2"]
    layouts += ["parallel.pipeline=2", "parallel.pipeline=2 parallel.virtual_stages=2"]
    runs = [(f"run{number}", [*settings, *layout.split()]) for number, layout in enumerate(layouts)]
    train("one", *settings, "train.micro_batch_size=1")
    train("moved", *settings, "train.stop_at=4")
    train_on_ranks(2, [*runs, ("moved", [*settings, "parallel.pipeline=2"])])
    for name in [*dict(runs), "moved"]:
        assert_same_curve(name, "one")


def test_the_time_left_is_estimated_from_tokens(monkeypatch):
    times, lines = iter([0.0, 10.0]), []
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(times)}))
    monkeypatch.setattr(progress.logger, "info", lines.append)
    bar = progress.Progress(0, 4, total_tokens=1000)
    for step in (1, 2):
        bar.write({"step": step, "tokens": 100 * step, "loss": 1.0, "tokens_per_s": 10.0})
    assert lines[-1].endswith("0:01:20 left")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.batch_ramp=[[1e6,4]]", "has a batch of 1000000"),
        ("train.batch_ramp=[[2,0.1],[4,500]]", "mixes fractions"),
        ("train.batch_ramp=[[2,500],[4,500]]", "must end after"),
        ("train.batch_ramp=[[2,1e6]]", "outlasts the run"),
        ("train.batch_ramp=[2,4]", "train.batch_ramp=.* is not valid"),
        ("scheduler.warmup_tokens=1e6", "scheduler.warmup_tokens=1000000 is longer than the run"),
    ],
)
def test_a_ramp_or_warm_up_that_cannot_work_is_refused(setting, message):
    with pytest.raises(InputError, match=message):
        train("run", setting)
    assert not Path("run").exists()
