"""Whole runs on the mesh: the curve, resuming, and the errors for a layout that cannot work."""

import re

import pytest
import torch

from llmtrain import InputError
from llmtrain.cli import main
from tests.helpers import (
    FAMILIES,
    TINY,
    assert_same_curve,
    curve,
    final_weights,
    history,
    metrics,
    train,
    train_on_ranks,
)

# No size divides by the ranks, and the gradient is clipped.
AWKWARD = [
    *("model.hidden_size=48", "model.num_heads=4", "model.num_kv_heads=2", "model.intermediate_size=61"),
    *("model.num_layers=5", "model.tie_embeddings=true", "data.seq_len=31", "data.mask_documents=true"),
    *("train.global_batch_size=7", "train.micro_batch_size=2", "train.grad_clip=0.5", "eval.max_tokens=160"),
]
IN_PARTS = "checkpoint.shard_gb=0"


@pytest.mark.slow
def test_a_run_moves_through_layouts_and_stays_on_the_unbroken_curve():
    settings = [*AWKWARD, "train.steps=24", "eval.every=2"]
    train("whole", *settings)
    layouts = [
        (4, f"parallel.shard=2 parallel.tensor=2 {IN_PARTS}"),
        (3, f"zero=stage3 {IN_PARTS}"),
        (4, "parallel.pipeline=2 parallel.virtual_stages=2 parallel.context=2"),
        (1, IN_PARTS),
        (3, "parallel.pipeline=3"),
        (2, "zero=stage2"),
    ]
    for number, (ranks, layout) in enumerate(layouts, start=1):
        before = metrics("run") if number > 1 else []
        output = train_on_ranks(ranks, [("run", [*settings, *layout.split(), f"train.stop_at={4 * number}"])]).stdout
        assert metrics("run")[: len(before)] == before
        assert (f"Resuming from step {len(before)}:" in output) == (number > 1)
    assert_same_curve("run", "whole")
    torch.testing.assert_close(final_weights("run"), final_weights("whole"), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_resume_on_the_same_layout_is_bit_for_bit_and_half_precision_tracks_fp32():
    dropout = "model.hidden_dropout=0.1 model.attention_dropout=0.1 train.gradient_checkpointing=true"
    base = train("base", *AWKWARD, "train.steps=2").checkpoint
    lora = f"model.init_from={base} lora.rank=2"
    # Each has the options that the one-process reference shares, the layout, and the tolerance if it has a reference.
    cases = {
        "replicas": (dropout, f"parallel.shard=2 {IN_PARTS} checkpoint.background=true", None),
        "pipeline": (dropout, "parallel.pipeline=2 parallel.tensor=2", None),
        "bf16": ("", "parallel.tensor=2 parallel.context=2 train.precision=bf16", 2e-2),
        "fp16": ("", "parallel.pipeline=2 parallel.shard=2 train.precision=fp16", 3e-3),
        "lora": (lora, "parallel.pipeline=2 parallel.tensor=2", 1e-4),
        "lora-bf16": (lora, "parallel.shard=4 train.precision=bf16", 2e-2),
    }
    runs, common = [], [*AWKWARD, "train.steps=6", "eval.every=2"]
    for name, (options, layout, _) in cases.items():
        own = [*common, *options.split(), *layout.split(), "checkpoint.every=3"]
        runs += [(name, own), (f"{name}-resumed", [*own, f"checkpoint.resume={name}/job_0_ckpt_3"])]
    result = train_on_ranks(4, runs)
    assert result.stdout.count("Resuming from step 3") == len(cases)
    assert "Warning:" not in re.sub(r"Warning: (train.global_batch_size|This CPU emulates).*", "", result.stderr)
    for name, (options, _, tolerance) in cases.items():
        assert history(f"{name}-resumed") == [line for line in history(name) if line["step"] > 3], name
        torch.testing.assert_close(final_weights(f"{name}-resumed"), final_weights(name), rtol=0, atol=0)
        if tolerance:
            train(f"{name}-reference", *common, *options.split())
            for key in ("loss", "val_loss"):
                assert curve(name, key) == pytest.approx(curve(f"{name}-reference", key), abs=tolerance), name


@pytest.mark.slow
def test_rwkv_and_transformers_models_train_in_bf16():
    layouts = {
        "rwkv7": "parallel.shard=2 parallel.pipeline=2",
        "rwkv4-options": "parallel.pipeline=2",
        "hf": "parallel.shard=4",
    }
    settings = {name: [*FAMILIES[name], "train.steps=4"] for name in layouts}
    train_on_ranks(
        4, [(name, [*settings[name], *layout.split(), "train.precision=bf16"]) for name, layout in layouts.items()]
    )
    for name in layouts:
        train(f"{name}-reference", *settings[name])
        assert curve(name) == pytest.approx(curve(f"{name}-reference"), abs=2e-2), name


@pytest.mark.parametrize(
    ("devices", "overrides", "problem"),
    [
        (4, "zero=stage2 parallel.tensor=2", "cannot be combined with ZeRO stage 2"),
        (4, "parallel.shard=3", "needs a multiple of 3 devices, not 4"),
        (1, "parallel.tensor=2 parallel.pipeline=2", "needs a multiple of 4 devices, not 1.*run.devices=4"),
        (8, "parallel.tensor=4", "must divide model.num_heads=4 and model.num_kv_heads=2"),
        (8, "parallel.tensor=2 parallel.context=4", "must divide model.num_heads=4"),
        (6, "parallel.pipeline=3 parallel.virtual_stages=2", "gives 6 stages, but model.num_layers=5"),
        (4, "model=rwkv7_tiny parallel.tensor=2", "model.family=rwkv does not support parallel.tensor"),
        (4, "model=rwkv7_tiny parallel.context=2", "model.family=rwkv does not support parallel.context"),
        (4, "model=hf parallel.pipeline=2", "model.family=hf does not support parallel.pipeline"),
    ],
)
def test_a_layout_that_cannot_work_exits_2_and_suggests_one_that_does(devices, overrides, problem, capsys):
    shape = ["model.num_heads=4", "model.num_kv_heads=2", "model.num_layers=5"] * ("model=" not in overrides)
    command = ["plan", *TINY, *shape, *overrides.split(), f"--devices={devices}"]
    assert main(command) == 2
    message = capsys.readouterr().err
    assert re.search(problem, message)
    assert main([*command, *re.search(r"Try ((?:[\w.]+=\w+ ?)+)", message)[1].split()]) == 0


@pytest.mark.slow
def test_a_recipe_on_another_cluster_is_told_what_fits_there(capsys):
    command = ["plan", "+experiment=llama2_70b", "data.path=corpus", "--gpu-type=h100"]
    assert main([*command, "--devices=1"]) == 2
    assert "add +debug=tiny" in capsys.readouterr().err
    assert main([*command, "--devices=64"]) == 2
    overrides = capsys.readouterr().err.partition("fits in memory: ")[2].split()
    assert main([*command, "--devices=64", *overrides]) == 0
    assert "it fits" in capsys.readouterr().out


@pytest.mark.slow
def test_repeat_on_fewer_devices_than_the_layout_needs():
    train_on_ranks(2, [("run", ["train.steps=3", "parallel.tensor=2"])])
    assert main(["repeat", "run", "--devices=1"]) == 0
    assert_same_curve("run-repeat", "run")


def test_training_refuses_such_a_layout_before_it_writes_anything(tmp_path):
    with pytest.raises(InputError, match="parallel.shard=2 needs a multiple of 2 devices"):
        train("run", "parallel.shard=2")
    with pytest.raises(InputError, match="parallel.virtual_stages needs a pipeline"):
        train("run", "parallel.virtual_stages=2")
    assert not list(tmp_path.iterdir())
