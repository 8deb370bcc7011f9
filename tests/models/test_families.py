"""What holds for every family."""

from pathlib import Path

import pytest
import torch

import llmtrain
from llmtrain.cli import main
from llmtrain.inference.generation import generate_ids
from tests.helpers import (
    FAMILIES,
    assert_identical_runs,
    assert_same_curve,
    curve,
    final_weights,
    train,
    train_on_ranks,
)

pytestmark = pytest.mark.slow

every_family = pytest.mark.parametrize("family", FAMILIES)


@every_family
def test_it_learns_and_generates_from_its_cache_what_the_full_pass_gives(family, capsys):
    Path("line.jsonl").write_text('{"text": "the ferry leaves at dawn"}\n' * 200)
    train("run", *FAMILIES[family], "data.path=line.jsonl", "train.steps=90", "optimizer.lr=5e-3")
    assert curve("run")[-1] < 0.5
    capsys.readouterr()
    main(["generate", "run", "--prompt", "the ferry", "--temperature", "0"])
    assert capsys.readouterr().out == " leaves at dawn\n"

    model, ids = llmtrain.load_model("run"), list(b"zebra")
    ids += generate_ids(model, ids.copy(), 20, temperature=0, seed=0)
    assert model(torch.tensor([ids]))[0, 4:-1].argmax(-1).tolist() == ids[5:]


@every_family
def test_it_resumes_bit_for_bit_and_recomputes_to_the_same_curve(family):
    train("whole", *FAMILIES[family])
    train("parts", *FAMILIES[family], "train.stop_at=4")
    before = Path("parts/metrics.jsonl").read_bytes()
    train("parts", *FAMILIES[family])
    assert Path("parts/metrics.jsonl").read_bytes().startswith(before)
    assert_identical_runs("parts", "whole")
    train("recomputed", *FAMILIES[family], "train.gradient_checkpointing=true")
    assert_same_curve("recomputed", "whole")


@every_family
def test_its_curve_does_not_depend_on_the_micro_batch(family, bases):
    # From trained weights: RWKV's first gradient norms are above 1,000, where fp32 cannot resolve 1e-4.
    # On the base's own batches, since new ones can bring such a spike too.
    settings = [f"model.init_from={bases[family]}", "data.seed=0"]
    train("whole", *settings)
    train("split", *settings, "train.gradient_checkpointing=true", "train.micro_batch_size=3")
    assert_same_curve("split", "whole")


@every_family
def test_it_tracks_fp32_in_half_precision(family):
    settings = [*FAMILIES[family], "train.steps=4", "data.seq_len=19"]
    train("fp32", *settings)
    for zero, precision, tolerance in (("none", "bf16", 3e-2), ("stage2", "bf16", 3e-2), ("stage3", "fp16", 5e-3)):
        train(zero + precision, *settings, f"zero={zero}", f"train.precision={precision}")
        assert curve(zero + precision) == pytest.approx(curve("fp32"), abs=tolerance)


def test_ddp_and_zero_2_and_3_on_two_ranks_give_its_initial_weights_and_its_curve(bases):
    layouts = {
        "none": ["zero=none"],
        "stage2": ["zero=stage2"],
        "stage3": ["zero=stage3", "train.gradient_checkpointing=true"],
    }
    common = ["train.global_batch_size=7", "train.micro_batch_size=2", "train.steps=5", "eval.max_tokens=100"]
    trained = {family: [f"model.init_from={bases[family]}", *common] for family in FAMILIES}
    initialised = {
        family: [*FAMILIES[family], "train.steps=1", "eval.every=0"] for family in FAMILIES
    }  # At learning rate 0.
    runs = [(family + name, trained[family] + layouts[name]) for family in FAMILIES for name in layouts]
    train_on_ranks(
        2, runs + [(f"{family}-initialised-on-two", [*initialised[family], "zero=stage3"]) for family in FAMILIES]
    )
    for family in FAMILIES:
        train(family, *trained[family])
        for name in layouts:
            assert_same_curve(family + name, family)
        train(f"{family}-initialised", *initialised[family])
        on_two, on_one = final_weights(f"{family}-initialised-on-two"), final_weights(f"{family}-initialised")
        torch.testing.assert_close(on_two, on_one, rtol=0, atol=0)
