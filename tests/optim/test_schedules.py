import math

import pytest
import torch
import transformers.optimization as hf

from llmtrain import InputError
from llmtrain.config.compose import Composer
from llmtrain.optim.schedules import Schedule

PEAK, STEPS = 1e-3, 50


def rates(*overrides, steps=STEPS):
    schedule = Schedule(Composer().jobs(overrides)[0].config.scheduler, PEAK, steps)
    return [schedule(step) for step in range(1, steps + 1)]


@pytest.mark.parametrize("warmup", [0, 7])
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        ("cosine", "cosine", {}),
        ("cosine scheduler.min_lr=1e-4", "cosine_with_min_lr", {"min_lr": 1e-4}),
        ("linear", "linear", {}),
        ("polynomial scheduler.power=2 scheduler.min_lr=1e-5", "polynomial", {"power": 2, "lr_end": 1e-5}),
        ("cosine_with_restarts", "cosine_with_restarts", {}),
        ("cosine_with_restarts scheduler.cycles=3", "cosine_with_restarts", {"num_cycles": 3}),
        ("constant", "constant", {}),
        ("constant_with_warmup", "constant_with_warmup", {}),
        ("inverse_sqrt", "inverse_sqrt", {}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 5}),
        (
            "wsd scheduler.decay_steps=20 scheduler.min_lr=1e-4",
            "warmup_stable_decay",
            {"num_decay_steps": 20, "min_lr_ratio": 0.1},
        ),
    ],
)
def test_agrees_with_transformers(ours, theirs, options, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=PEAK)
    scheduler = hf.get_scheduler(theirs, optimizer, warmup, STEPS, options)
    expected = []
    for _ in range(STEPS):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates(*f"scheduler={ours}".split(), f"scheduler.warmup_steps={warmup}") == pytest.approx(expected, rel=1e-9)


def test_exponential_is_geometric():
    expected = [PEAK * 0.01 ** (done / STEPS) for done in range(STEPS)]
    assert rates("scheduler=exponential", "scheduler.min_lr=1e-5", "scheduler.warmup_steps=0") == pytest.approx(
        expected
    )


@pytest.mark.parametrize("name", ["cosine", "linear", "polynomial", "cosine_with_restarts", "exponential"])
@pytest.mark.parametrize("length", ["scheduler.decay_steps=20", "scheduler.decay_ratio=0.4"])
def test_rate_stays_at_the_minimum_after_the_decay(name, length):
    values = rates(f"scheduler={name}", length, "scheduler.min_lr=1e-5")
    assert values[19] > 1e-5
    assert values[20:] == [1e-5] * 30


def test_warm_up_by_ratio_from_a_start_rate_and_steps_win():
    assert rates("scheduler.warmup_ratio=0.08", "scheduler.warmup_start_lr=2e-4")[:5] == pytest.approx(
        [2e-4, 4e-4, 6e-4, 8e-4, 1e-3]
    )
    assert rates("scheduler.warmup_ratio=0.5", "scheduler.warmup_steps=2")[2] == PEAK
    assert rates("scheduler.warmup_ratio=0.07", steps=100)[7] == PEAK


@pytest.mark.slow
@pytest.mark.parametrize("name", Composer().groups()["scheduler"])
@pytest.mark.parametrize("warmup", [0, 1, 5])
def test_a_run_of_one_step_has_a_rate(name, warmup):
    assert math.isfinite(rates(f"scheduler={name}", f"scheduler.warmup_steps={warmup}", steps=1)[0])


def test_contradictions_are_refused():
    with pytest.raises(InputError, match="scheduler.min_lr"):
        rates("scheduler.min_lr=0.1")
    with pytest.raises(InputError, match="inside the warm-up"):
        rates("scheduler.warmup_steps=20", "scheduler.decay_steps=10")


def test_a_decay_of_zero_is_none_for_wsd_and_the_whole_run_for_the_others():
    assert set(rates("scheduler=wsd", "scheduler.decay_ratio=0", "scheduler.warmup_steps=0")) == {PEAK}
    assert rates("scheduler.decay_ratio=0") == rates()
