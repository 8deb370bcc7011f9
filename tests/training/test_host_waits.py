"""The host runs a step ahead of the device, and the metrics are complete all the same."""

import math

import pytest
import torch

from llmtrain.errors import Failure
from llmtrain.training.checkpoints import CheckpointManager
from llmtrain.training.loop import Trainer
from tests.helpers import curve, metrics, on_ranks, train
from tests.training.device_waits import recording_waits

SHORT = ["train.steps=4", "train.global_batch_size=4", "train.micro_batch_size=2", "model.num_layers=1", "eval.every=0"]
PACKED = "data.mask_documents=true data.seq_len=31"
STEADY = (2, 3)  # The first step sets things up, and the last one saves.


def waits_of(settings, run_dir="run"):
    with recording_waits() as waits:
        train(run_dir, *SHORT, *settings.split())
    assert waits[4], "the last step must read its own loss"
    return [wait for step in STEADY for wait in waits.get(step, [])]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "",
        PACKED,
        "optimizer=muon train.precision=bf16",
        f"model=rwkv7_tiny {PACKED}",
        "train.batch_ramp=[[2,0.5]]",
        "model=qwen3_moe_tiny optimizer=muon train.z_loss=1e-4",
        "model=mistral_tiny model.sliding_window=8",
    ],
)
def test_a_steady_step_never_waits_for_the_device(settings):
    assert waits_of(settings) == []


def assert_no_waits(cases):
    waits = {case: waits_of(case, f"run{number}") for number, case in enumerate(cases)}
    assert not any(waits.values()), waits


@pytest.mark.slow
def test_a_steady_step_on_several_ranks_never_waits_for_the_device():
    layouts = ["zero=none", "parallel.shard=2 optimizer=muon", *(f"parallel.{one}=2" for one in ("tensor", "context"))]
    on_ranks(
        2, assert_no_waits, [f"{layout} {PACKED}" for layout in [*layouts, "parallel.pipeline=2 model.num_layers=2"]]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "wait",
    [
        lambda loss: loss.item(),
        lambda loss: loss.tolist(),
        lambda loss: loss[None][loss[None] > 0],
        lambda loss: torch.tensor(1.0, device=loss.device),
        lambda loss: torch.empty(()).copy_(loss, non_blocking=True).item(),
    ],
    ids=["item", "tolist", "mask", "upload", "early read"],
)
def test_a_planted_wait_is_found(wait, monkeypatch):
    real = Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", lambda *args: (wait((result := real(*args))[0]), result)[1])
    assert len(waits_of("train.global_batch_size=1")) == len(STEADY)


def test_the_metrics_are_complete_at_each_validation_save_and_stop(monkeypatch):
    real, logged = CheckpointManager.save, {}

    def save(manager, state, *args, **kwargs):
        logged[state.step] = len(curve("run"))
        return real(manager, state, *args, **kwargs)

    monkeypatch.setattr(CheckpointManager, "save", save)
    result = train("run", "checkpoint.every=3", "eval.every=4", "train.stop_at=7")
    assert logged == {3: 3, 6: 6, 7: 7}
    assert curve("run", "step") == [1, 2, 3, 4, 4, 5, 6, 7]
    assert result.loss == curve("run")[-1]
    assert [line["step"] for line in metrics("run") if line["save_s"]] == [4, 7]


def test_a_crash_keeps_the_metrics_of_the_step_before_it(monkeypatch):
    real = Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", lambda run, step: 1 / 0 if step == 4 else real(run, step))
    with pytest.raises(ZeroDivisionError):
        train("run")
    assert curve("run", "step") == [1, 2, 3]


@pytest.mark.parametrize("every", [1, 7])
def test_a_divergence_is_found_at_the_step_that_uses_up_the_patience(every, monkeypatch):
    real, steps = Trainer.train_step, []

    def bad_from_step_3(run, step):
        steps.append(step)
        loss, norm = real(run, step)
        return loss, norm * math.nan if step >= 3 else norm

    monkeypatch.setattr(Trainer, "train_step", bad_from_step_3)
    with pytest.raises(Failure, match="steps 3 to 6 had no finite gradient"):
        train("run", "divergence.patience=4", "divergence.max_rollbacks=0", f"log.every={every}")
    assert steps[-1] == curve("run", "step")[-1] == 6
