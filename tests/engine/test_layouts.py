"""The curve does not depend on the back end, the ZeRO stage or the number of ranks."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from llmtrain.config.compose import Composer
from tests.helpers import (
    GOLDEN,
    assert_same_curve,
    curve,
    exhaustive,
    final_weights,
    history,
    metrics,
    random_binidx,
    train,
    train_on_ranks,
)

pytestmark = pytest.mark.slow

ZERO = Composer().groups()["zero"]
# No size divides by the ranks, nor does the batch; there is accumulation, and the gradient is clipped.
AWKWARD = [
    *("model.hidden_size=44", "model.intermediate_size=61", "model.down_bias=true", "train.global_batch_size=7"),
    *("train.micro_batch_size=2", "train.grad_clip=0.5", "train.steps=8", "eval.every=4", "eval.max_tokens=160"),
]
RECOMPUTED, TIED = "train.gradient_checkpointing=true", "model.tie_embeddings=true"


def train_and_resume_under_every_option(ranks, settings):
    """Each option's unbroken run is left in a folder of its name."""
    runs = []
    for zero in ZERO:
        own = [*AWKWARD, *settings, f"zero={zero}", "checkpoint.every=5"]
        runs += [(zero, own), (f"{zero}-resumed", [*own, f"checkpoint.resume={zero}/job_0_ckpt_5"])]
    output = train_on_ranks(ranks, runs).stdout
    assert output.count("Resuming from step 5") == len(ZERO), "one rank prints, and no run started again"
    for zero in ZERO:
        assert history(f"{zero}-resumed") == [line for line in history(zero) if line["step"] > 5]
        torch.testing.assert_close(final_weights(f"{zero}-resumed"), final_weights(zero), rtol=0, atol=0)


@pytest.mark.parametrize(("ranks", "variant"), [(1, [RECOMPUTED, TIED]), (2, [RECOMPUTED]), (3, [TIED])])
def test_every_zero_option_gives_the_one_process_curve_in_fp32_and_resumes_bit_for_bit(ranks, variant):
    train_and_resume_under_every_option(ranks, variant)
    train("plain", *AWKWARD, *variant, "train.micro_batch_size=7", "train.gradient_checkpointing=false")
    assert min(curve("plain", "grad_norm")) > 0.5
    for zero in ZERO:
        assert_same_curve(zero, "plain")
        torch.testing.assert_close(final_weights(zero), final_weights("plain"), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("precision", "micro_batch", "tolerance"), [("bf16", 2, 2e-2), exhaustive("bf16", 4, 2e-2), ("fp16", 2, 3e-3)]
)
def test_every_zero_option_tracks_fp32_in_half_precision_and_resumes_bit_for_bit(precision, micro_batch, tolerance):
    train_and_resume_under_every_option(2, [f"train.precision={precision}", f"train.micro_batch_size={micro_batch}"])
    train("reference", *AWKWARD)
    for zero in ZERO:
        assert curve(zero) == pytest.approx(curve("reference"), abs=tolerance)
        assert curve(zero, "grad_norm") == pytest.approx(curve("reference", "grad_norm"), rel=5 * tolerance)


def test_run_moves_between_stages_and_rank_counts():
    settings = [*AWKWARD, "train.steps=40"]
    train("whole", *settings)
    train("run", *settings, "run.devices=2", "zero=stage2", "train.stop_at=3")
    for ranks, zero, stop in [(3, "stage3", 6), (1, "none", 9), (2, "stage1", "null")]:
        before = metrics("run")
        train_on_ranks(ranks, [("run", [*settings, f"zero={zero}", f"train.stop_at={stop}"])])
        assert metrics("run")[: len(before)] == before
    assert_same_curve("run", "whole")
    torch.testing.assert_close(final_weights("run"), final_weights("whole"), rtol=0, atol=1e-4)

    listed = json.loads(next(Path("run").glob("*_6/*.success")).read_text())["optimizer_files"]
    held = [list(torch.load(Path("run", name), weights_only=True)["state"]) for name in listed]
    assert held == [record["parameters"] for record in listed.values()]
    assert len(held) == 3
    assert sorted(name for names in held for name in names) == sorted(final_weights("run"))


def test_init_from_reaches_the_masters_unrounded():
    random_binidx("data")
    settings = [f"model.init_from={GOLDEN / 'llama-gqa'}", "data.path=data", "optimizer.lr=0", "train.steps=1"]
    layouts = [(zero, precision) for zero in ("stage0", "stage1", "stage2", "stage3") for precision in ("bf16", "fp16")]
    train_on_ranks(2, [(z + p, [*settings, f"zero={z}", f"train.precision={p}"]) for z, p in layouts])
    for zero, precision in layouts:
        published = load_file(GOLDEN / "llama-gqa/model.safetensors")
        torch.testing.assert_close(final_weights(zero + precision), published, rtol=0, atol=0)


def test_more_ranks_than_rows_or_validation_samples():
    settings = ["train.global_batch_size=1", "eval.max_tokens=1", "train.steps=3"]
    train("reference", *settings)
    result = train_on_ranks(2, [(zero, [*settings, f"zero={zero}"]) for zero in ("none", "stage3")])
    assert "1 of 2 sequences per step are padding" in result.stderr
    assert_same_curve("none", "reference")
    assert_same_curve("stage3", "reference")
