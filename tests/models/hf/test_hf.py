from pathlib import Path

import pytest
import torch

import llmtrain
from llmtrain import InputError
from llmtrain.cli import main
from tests.helpers import GOLDEN, assert_same_curve, final_weights, hub_folder, random_binidx, train

IDS = torch.arange(40).reshape(2, 20)


def their_logits(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model(IDS).logits


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "opt", "qwen3", "gemma2", "mamba"])
def test_architecture_trains_exports_and_comes_back_as_transformers_saves_it(kind):
    from transformers import AutoModelForCausalLM

    train("run", "model=hf", f"model.config={kind}", "train.steps=2", "train.global_batch_size=2")
    ours = llmtrain.load_model("run")(IDS)
    assert main(["export", "run", "out"]) == 0
    torch.testing.assert_close(their_logits("out"), ours, rtol=0, atol=1e-5)
    AutoModelForCausalLM.from_pretrained("out").save_pretrained("saved")
    torch.testing.assert_close(llmtrain.load_model("saved")(IDS), ours, rtol=0, atol=1e-5)


def test_initial_weights_are_the_architectures_own():
    train("run", "model=hf", "optimizer.lr=0", "train.steps=1")
    weights = final_weights("run")
    assert weights["transformer.h.0.mlp.c_fc.weight"].std().item() == pytest.approx(0.02, rel=0.05)
    assert weights["transformer.h.0.mlp.c_proj.weight"].std().item() == pytest.approx(0.01, rel=0.05)
    assert weights["transformer.ln_f.weight"].eq(1).all()


def test_transformers_llama_gives_our_decoders_curve():
    random_binidx("data")
    for family in ("hf", "llama2_tiny"):
        train(family, f"model={family}", f"model.init_from={GOLDEN / 'llama-gqa'}", "data.path=data")
    assert type(llmtrain.load_model("hf")).__name__ == "HfModel"
    assert_same_curve("hf", "llama2_tiny")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.seq_len=2000", "1024 positions"),
        ("model.settings.atn_pdrop=0", "Did you mean attn_pdrop"),
        ("model.config=./absent", "does not exist"),
        ("model.config=remote.json", "remote code is never run"),
        ("model.config=t5", "cannot build a causal model"),
        ("model.num_heads=5", "cannot build"),
    ],
)
def test_what_it_cannot_do_is_refused_before_step_1(setting, message):
    Path("remote.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    with pytest.raises(InputError, match=message):
        train("run", "model=hf", setting)


@pytest.mark.slow
def test_published_gpt2_loads_by_name():
    folder = hub_folder("distilbert/distilgpt2")
    torch.testing.assert_close(
        llmtrain.load_model("distilbert/distilgpt2")(IDS), their_logits(folder), rtol=0, atol=1e-4
    )
