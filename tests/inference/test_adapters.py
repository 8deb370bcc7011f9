"""peft's adapter folders, against what peft computes with the adapter unmerged."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import llmtrain
from llmtrain import InputError
from llmtrain.cli import main
from tests.helpers import GOLDEN, assert_identical_runs, random_binidx, train
from tests.inference.bases import IDS, assert_logits, edit_json, edit_tensors, publish, transformers_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TIED = {"tie_word_embeddings": True}
WEIGHTS = "adapter/adapter_model.safetensors"


def adapt(model, method="LoraConfig", *, vocabulary=None, **settings):
    """Saves an adapter as if it had been trained, and returns its logits."""
    import peft

    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    adapted = peft.get_peft_model(model, getattr(peft, method)(task_type="CAUSAL_LM", **settings)).eval()
    for parameter in adapted.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.peft_config["default"].base_model_name_or_path = "base"
    adapted.save_pretrained("adapter", save_embedding_layers="auto" if vocabulary is None else True)
    return adapted(IDS).logits


@pytest.mark.parametrize(
    ("kind", "base", "adapter"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}),
        ("llama", {}, {"use_dora": True, "target_modules": "all-linear"}),
        ("llama", {}, {"init_lora_weights": "pissa"}),
        ("llama", {}, {"modules_to_save": ["embed_tokens", "lm_head", "norm"], "vocabulary": 270}),
        ("llama", TIED, {"vocabulary": 258}),
        ("llama", TIED, {"modules_to_save": ["lm_head"]}),
        ("llama", TIED, {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", TIED, {"trainable_token_indices": [5, 9]}),
        ("llama", {}, {"method": "IA3Config"}),
        ("llama", {}, {"method": "LoHaConfig", "target_modules": ["o_proj"]}),
        ("qwen2", TIED, {"target_modules": ["lm_head", "k_proj"], "bias": "all"}),
        ("qwen2", {}, {"lora_bias": True}),
        ("gpt2", {}, {"fan_in_fan_out": True, "vocabulary": 270}),
        ("mixtral", {}, {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_adapter_loads_and_exports_as_peft_computes_it(kind, base, adapter):
    expected = adapt(publish(kind, **base), **adapter)
    assert_logits("adapter", expected)
    assert main(["export", "adapter", "out"]) == 0
    assert not Path("out/adapter_config.json").exists()
    torch.testing.assert_close(transformers_logits("out"), expected, rtol=0, atol=1e-4)


def test_base_is_found_beside_the_adapter_in_its_folder_or_where_it_is_said_to_be(monkeypatch):
    expected = adapt(publish("llama"))
    for part in ("base", "adapter"):
        shutil.copytree(part, "both", dirs_exist_ok=True)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert_logits("../adapter", expected)
    Path("../base").rename("moved")
    assert_logits("../both", expected)
    assert_logits("../adapter", expected, base="moved")
    for name in ("/no/such/base", ".", None):
        edit_json("../adapter/adapter_config.json", base_model_name_or_path=name)
        with pytest.raises(InputError, match="--base"):
            llmtrain.load_model("../adapter")


def test_adapter_and_base_by_hub_name_fetch_one_form_of_the_weights(monkeypatch):
    expected = adapt(publish("llama"))
    edit_json("adapter/adapter_config.json", base_model_name_or_path="team/base")
    torch.save({}, "base/pytorch_model.bin")
    torch.save(load_file(WEIGHTS), "adapter/adapter_model.bin")
    Path(WEIGHTS).unlink()

    def locate(name, patterns, what):
        (cached := Path("cache", name.replace("/", "--"))).mkdir(parents=True, exist_ok=True)
        for file in (file for pattern in patterns for file in Path(name.removeprefix("team/")).glob(pattern)):
            shutil.copy(file, cached)
        return cached

    monkeypatch.setattr("llmtrain.storage.hub.locate", locate)
    assert main(["plan", "model.init_from=team/adapter", "data.tokenizer=bytes"]) == 0
    assert not list(Path("cache").rglob("*.safetensors"))
    assert_logits("team/adapter", expected)
    assert not Path("cache/team--base/pytorch_model.bin").exists()


def test_adapter_as_a_bin_file_with_a_wrappers_names_and_a_stray_config():
    expected = adapt(publish("llama"))
    tensors = {name.replace(".model.", "._orig_mod.model.", 1): value for name, value in load_file(WEIGHTS).items()}
    torch.save(tensors, "adapter/adapter_model.bin")
    Path(WEIGHTS).unlink()
    shutil.copy("base/config.json", "adapter")
    assert_logits("adapter", expected)


@pytest.mark.parametrize(
    ("adapter", "change", "message"),
    [
        ({"method": "PromptTuningConfig", "num_virtual_tokens": 2}, dict, "PROMPT_TUNING"),
        ({"alora_invocation_tokens": [5]}, dict, "cannot merge"),
        ({}, lambda tensors: dict(list(tensors.items())[1:]), "lora_A.*is missing"),
        ({}, lambda tensors: tensors | {"base_model.model.score.weight": torch.ones(2)}, "score.weight"),
        ({"vocabulary": 270}, lambda tensors: {k: v for k, v in tensors.items() if "lm_head" not in k}, "lm_head"),
    ],
)
def test_adapter_that_cannot_be_merged_whole_is_refused_by_name(adapter, change, message):
    adapt(publish("llama"), **adapter)
    edit_tensors(WEIGHTS, change)
    with pytest.raises(InputError, match=message):
        llmtrain.load_model("adapter")


@pytest.mark.parametrize("case", ["telechat2", "telechat-7b", "rwkv7"])
def test_our_own_adapters_come_back(case):
    random_binidx("data")
    settings = ["lora.rank=2", "lora.also_train=[norms,embeddings]", "optimizer.lr=2e-2", "train.steps=2"]
    train("run", f"model.init_from={GOLDEN / case}", "data.path=data", *settings)
    assert main(["export", "run", "adapter", "--format", "adapter"]) == 0
    assert_logits("adapter", llmtrain.load_model("run")(IDS))


@pytest.mark.slow
def test_lora_on_an_adapter_starts_from_it_has_the_bases_tokenizer_and_resumes(capsys):
    model = publish("llama", "plain")
    assert main(["export", "plain", "base", "--tokenizer", "bytes"]) == 0
    expected = adapt(model)
    settings = ["model.init_from=adapter", "lora.rank=2", "train.steps=4"]
    train("still", *settings, "optimizer.lr=0")
    assert_logits("still", expected)
    train("whole", *settings)
    train("parts", *settings, "train.stop_at=2")
    train("parts", *settings)
    assert_identical_runs("parts", "whole")
    assert main(["generate", "adapter", "--prompt=a", "--max-new-tokens=2"]) == 0
    edit_json("adapter/adapter_config.json", lora_alpha=1)
    with pytest.raises(InputError, match="fingerprint"):
        llmtrain.load_model("whole")


def test_lora_that_was_trained_without_the_adapter_beside_its_base_still_opens():
    model = publish("llama")
    random_binidx("data")
    train("run", "model.init_from=base", "data.path=data", "lora.rank=2", "train.steps=2")
    expected = llmtrain.load_model("run")(IDS)
    adapt(model)
    shutil.copytree("adapter", "base", dirs_exist_ok=True)
    assert_logits("run", expected)
    assert train("run", "model.init_from=base", "data.path=data", "lora.rank=2", "train.steps=3").finished
