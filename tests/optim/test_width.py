"""muP, and the recipe that derives its settings from the model's size and the run's length."""

import pytest

import llmtrain
from llmtrain.cli import main
from llmtrain.config.compose import Composer
from tests.helpers import final_weights, train
from tests.inference.bases import IDS, assert_logits, read_json, transformers_logits


def change_of_logits(width, settings):
    """How far three steps move the logits. The coordinate check of muP asks that this not grow with the width."""
    common = [*settings, f"model.hidden_size={width}", "model.head_dim=16", "scheduler=constant", "eval.every=0"]
    common += ["model.num_layers=1", "train.global_batch_size=2", "divergence.spike=0", "checkpoint.resume=never"]
    before, after = (
        llmtrain.load_model(train("run", *common, f"optimizer.lr={lr}", f"train.steps={steps}").checkpoint)(IDS)
        for lr, steps in ((0, 1), (1e-3, 3))
    )
    return (after - before).std().item()


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["optimizer=adamw", "optimizer=muon", "model.tie_embeddings=true"])
def test_under_mup_an_update_has_the_same_effect_at_every_width(settings):
    def growth(*more):
        return change_of_logits(512, [settings, *more]) / change_of_logits(64, [settings, *more])

    assert 0.5 < growth("model.mup_base_width=64") < 2 < growth()


def test_the_embedding_has_its_own_learning_rate_and_mup_keeps_the_weight_decay_of_a_step():
    settings = ["scheduler=constant", "train.steps=1", "model.mup_base_width=16"]
    train("before", *settings, "optimizer.lr=0")
    train("after", *settings, "optimizer.lr=0.01", "optimizer.embedding_lr_factor=3", "optimizer.weight_decay=0.5")
    before, after = final_weights("before"), final_weights("after")
    # Adam's first step is the learning rate, and the width is four times the base.
    rates = {"model.embed_tokens": (0.03, 3), "model.layers.0.mlp.up_proj": (0.01 / 4, 1), "lm_head": (0.01 / 4, 1)}
    for layer, (lr, decay_factor) in rates.items():
        step = after[f"{layer}.weight"] - before[f"{layer}.weight"] * (1 - decay_factor * 0.01 * 0.5)
        assert step.abs().max() == pytest.approx(lr, rel=1e-3)


@pytest.mark.parametrize(("tokens", "seq_len", "batch"), [(614_400, 128, 16), (1e10, 2048, 256), (1e12, 4096, 2048)])
def test_speedrun_derives_its_batch_size(tokens, seq_len, batch):
    (job,) = Composer().jobs(
        ["+experiment=speedrun", "data.path=x", f"train.tokens={tokens}", f"data.seq_len={seq_len}"]
    )
    assert (job.config.train.global_batch_size, job.config.train.batch_ramp) == (batch, [(batch // 2, 0.4)])


@pytest.mark.slow
def test_speedrun_exports_as_qwen3():
    sizes = ["model.hidden_size=96", "model.num_layers=2", "train.tokens=4000", "eval.every=0"]
    llmtrain.train(["+experiment=speedrun", *sizes, "run.dir=run"])
    assert main(["export", "run", "out"]) == 0
    assert read_json("out/config.json")["model_type"] == "qwen3"
    assert_logits("run", transformers_logits("out"))
