"""Folders as people really save them, against `from_pretrained`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import llmtrain
from llmtrain import InputError
from llmtrain.cli import main
from tests.helpers import GOLDEN, assert_identical_runs, final_weights, random_binidx, train
from tests.inference.bases import IDS, assert_logits, edit_json, edit_tensors, publish, read_json, transformers_logits

FILE = "base/model.safetensors"
WRAPPINGS = [
    lambda name: f"_orig_mod.{name}",
    lambda name: f"_forward_module.module._orig_mod.{name}",
    lambda name: "_fsdp_wrapped_module." + name.replace(".0.", ".0._checkpoint_wrapped_module.", 1),
]


@pytest.mark.parametrize("kind", ["llama", "mixtral", "telechat-7b", "rwkv7"])
def test_wrappers_names_are_left_out(kind):
    shutil.copytree(GOLDEN / kind, "base") if (GOLDEN / kind).exists() else publish(kind)
    expected, tensors = llmtrain.load_model("base")(IDS), load_file(FILE)
    Path(FILE).unlink()
    for number, wrapped in enumerate(WRAPPINGS):
        file, out = ("base.pth", f"{number}.pth") if kind == "rwkv7" else ("base/pytorch_model.bin", str(number))
        torch.save({wrapped(name): value for name, value in tensors.items()}, file)
        assert main(["export", file.partition("/")[0], out]) == 0
        assert torch.equal(llmtrain.load_model(out)(IDS), expected)
        assert (torch.load(out) if kind == "rwkv7" else load_file(f"{out}/model.safetensors")).keys() == tensors.keys()


@pytest.mark.parametrize("prefix", ["base_model.model.", "pretrained_model."])
def test_the_names_that_peft_and_trl_put_around_a_model_are_left_out(prefix):
    publish("llama")
    expected = transformers_logits("base")
    edit_tensors(FILE, renamed("", prefix))
    assert_logits("base", expected)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "telechat2"])
def test_head_that_contradicts_the_tie_flag_stays_its_own(kind):
    is_ours = kind == "telechat2"
    shutil.copytree(GOLDEN / kind, "base") if is_ours else publish(kind, tie_word_embeddings=False)
    untied = llmtrain.load_model("base")(IDS)
    edit_json("base/config.json", tie_word_embeddings=True)
    assert_logits("base", untied if is_ours else transformers_logits("base"))
    random_binidx("data")
    train("run", "model.init_from=base", "data.path=data", "train.steps=2")
    assert "lm_head.weight" in final_weights("run")
    for source in ("base", "run"):
        assert main(["export", source, f"{source}-out"]) == 0
        assert read_json(f"{source}-out/config.json")["tie_word_embeddings"] is False
        assert_logits(f"{source}-out", llmtrain.load_model(source)(IDS))


@pytest.mark.parametrize("taken", ["lm_head.weight", "model.embed_tokens.weight"])
def test_lora_that_was_trained_with_one_of_two_contradicting_matrices_opens_and_resumes(taken):
    publish("qwen2", tie_word_embeddings=True)
    random_binidx("data")
    lora = ["model.init_from=base", "data.path=data", "lora.rank=2", "train.steps=3"]
    train("whole", *lora)
    train("run", *lora, "train.stop_at=2")
    expected, tied = llmtrain.load_model("run")(IDS), load_file(FILE)["model.embed_tokens.weight"]
    both = {"lm_head.weight": tied + 1, "model.embed_tokens.weight": tied + 1, taken: tied}
    edit_tensors(FILE, lambda tensors: tensors | both)
    assert_logits("run", expected)
    train("run", *lora)
    assert_identical_runs("run", "whole")


def test_first_telechats_rotary_base_follows_its_size_not_a_wrong_tie_flag():
    shutil.copytree(GOLDEN / "telechat-12b", "base")
    expected = llmtrain.load_model("base")(IDS)
    edit_json("base/config.json", tie_word_embeddings=True)
    assert_logits("base", expected)


def renamed(old, new):
    return lambda tensors: {name.replace(old, new, 1): value for name, value in tensors.items()}


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    "change",
    [
        renamed("model.", ""),
        renamed("model.", "model.model."),
        renamed("model.embed_tokens", "lm_head"),
        lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]},
        lambda tensors: tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)},
        lambda tensors: {name: value.bfloat16() if value.ndim > 1 else value for name, value in tensors.items()},
    ],
    ids=["no prefix", "doubled prefix", "only the head", "both tied names", "old buffer", "mixed dtypes"],
)
def test_what_from_pretrained_accepts_loads_without_a_word(kind, change, capsys):
    publish(kind, tie_word_embeddings=True)
    edit_tensors(FILE, change)
    assert_logits("base", transformers_logits("base", dtype=torch.float32))
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_extra_tensor_is_left_out_by_name_and_a_missing_one_is_refused(kind, capsys):
    publish(kind)
    edit_tensors(FILE, lambda tensors: tensors | {"v_head.summary.weight": torch.ones(1, 32)})
    assert_logits("base", transformers_logits("base"))
    assert "no place for: v_head.summary.weight" in capsys.readouterr().err
    edit_tensors(
        FILE, lambda tensors: {k: v for k, v in tensors.items() if not k.endswith(("up_proj.weight", "3.w1.weight"))}
    )
    with pytest.raises(InputError, match="missing"):
        llmtrain.load_model("base")


@pytest.mark.slow
def test_stored_buffer_is_loaded_kept_through_training_and_exported():
    publish("glm4_moe", n_routed_experts=4, first_k_dense_replace=1)
    name, bias = "model.layers.1.mlp.gate.e_score_correction_bias", torch.tensor([0.31, -0.2, 0.0, 0.1])
    edit_tensors(FILE, lambda tensors: tensors | {name: bias})
    assert_logits("base", transformers_logits("base"))
    random_binidx("data")
    train("run", "model.init_from=base", "data.path=data", "train.steps=2")
    assert main(["export", "run", "out"]) == 0
    assert torch.equal(load_file("out/model.safetensors")[name], bias)
    with pytest.raises(InputError, match="train.precision=fp32"):
        train("half", "model.init_from=base", "data.path=data", "train.precision=bf16")


def test_config_with_an_infinite_number():
    publish("mamba2", num_heads=8, n_groups=1, state_size=4, chunk_size=8)
    assert_logits("base", transformers_logits("base"))


def test_legacy_names_of_norms():
    publish("bert", is_decoder=True)
    edit_tensors(FILE, renamed("LayerNorm.weight", "LayerNorm.gamma"))
    assert_logits("base", transformers_logits("base"))


@pytest.mark.parametrize("shard_size", ["20KB", "1GB"])
def test_the_only_variant_is_taken_and_several_are_named(shard_size):
    model = publish("llama", "plain")
    model.save_pretrained("base", variant="fp32", max_shard_size=shard_size)
    assert_logits("base", model(IDS).logits)
    model.save_pretrained("other", variant="ema", max_shard_size=shard_size)
    shutil.copytree("other", "base", dirs_exist_ok=True)
    with pytest.raises(InputError, match="ema.*fp32"):
        llmtrain.load_model("base")


def test_config_may_name_the_weights_file_and_leave_out_defaults():
    publish("llama", vocab_size=32000, hidden_size=8, head_dim=2)
    Path(FILE).rename("base/mine.safetensors")
    config = read_json("base/config.json") | {"transformers_weights": "mine.safetensors"}
    left_out = ("vocab_size", "rms_norm_eps", "rope_parameters", "tie_word_embeddings", "hidden_act")
    Path("base/config.json").write_text(json.dumps({key: config[key] for key in config if key not in left_out}))
    assert_logits("base", transformers_logits("base"))
    assert main(["export", "base", "out"]) == 0
    assert_logits("base", transformers_logits("out"))
