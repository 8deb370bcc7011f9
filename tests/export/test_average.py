import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import llmtrain
from llmtrain.cli import main
from llmtrain.inference.pretrained import open_pretrained
from tests.chat_tokenizers import chat_tokenizer
from tests.helpers import FAMILIES, final_weights, train

pytestmark = pytest.mark.slow

SAVING = ["train.steps=4", "checkpoint.every=1", "checkpoint.keep=3", "eval.every=0"]


@pytest.mark.parametrize("family", ["telechat", "mixture", "rwkv4-options", "rwkv7", "hf"])
def test_the_average_of_a_runs_last_checkpoints_is_their_mean_and_a_model_like_any_other(family, capsys):
    train("run", *FAMILIES[family], *SAVING)
    assert main(["average", "run", "--last=3", "--output=mean"]) == 0
    parts = [llmtrain.load_model(f"run/job_0_ckpt_{step}").state_dict() for step in (2, 3, 4)]
    expected = {name: torch.stack([part[name] for part in parts]).double().mean(0).float() for name in parts[0]}
    torch.testing.assert_close(llmtrain.load_model("mean").state_dict(), expected, rtol=0, atol=0)
    assert open_pretrained("mean").defaults == open_pretrained("run").defaults
    train("again", "model.init_from=mean", "optimizer.lr=0", "train.steps=1", "eval.every=0")
    assert all(value.equal(expected[name]) for name, value in final_weights("again").items())
    assert main(["generate", "mean", "--prompt=a", "--max-new-tokens=1"]) == 0
    assert main(["export", "mean", "exported"]) == 0


def test_loras_are_merged_first_and_exports_mix_with_checkpoints(bases):
    train("lora", f"model.init_from={bases['llama']}", "lora.rank=2", "train.steps=2")
    assert main(["export", str(bases["llama"]), "base", "--dtype=bf16"]) == 0
    assert main(["average", "lora", "base", "-o", "mean", "--dtype=bf16"]) == 0
    merged, base = llmtrain.load_model("lora").state_dict(), load_file("base/model.safetensors")
    expected = {name: ((merged[name].double() + base[name]) / 2).bfloat16() for name in base}
    torch.testing.assert_close(load_file("mean/model.safetensors"), expected, rtol=0, atol=0)
    assert json.loads(Path("mean/config.json").read_text())["dtype"] == "bfloat16"


def test_what_cannot_be_averaged_is_refused(bases, capsys):
    train("run", *SAVING)
    train("theta", *SAVING, "model.rope_theta=500")
    for name, tokenizer in (("bytes", "bytes"), ("other", chat_tokenizer("tokenizer"))):
        train(name, "train.steps=1", "eval.every=0", "model.vocab_size=400", f"data.tokenizer={tokenizer}")
    for arguments, cause in {
        "run theta": "different architectures: model.rope_theta is 10000.0 and 500.0",
        f"run {bases['rwkv7']}": "different architectures",
        "bytes other": "different tokenizers",
        "run --last=4": "has 3 checkpoints",
        "run": "--last N",
        "run --last=2 --output=run": "already exists",
    }.items():
        assert main(["average", "--output=mean", *arguments.split()]) == 2
        assert cause in capsys.readouterr().err
        assert not Path("mean").exists()
