import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import llmtrain
from llmtrain import InputError
from llmtrain.cli import main
from llmtrain.engine.replicated import ReplicatedEngine
from llmtrain.models.base import LanguageModel
from tests.forking import train_each
from tests.helpers import (
    FAMILIES,
    GOLDEN,
    ROOT,
    assert_identical_runs,
    assert_same_curve,
    curve,
    exhaustive,
    final_weights,
    free_port,
    hub_folder,
    on_ranks,
    random_binidx,
    run_cli,
    saved_steps,
    train,
    train_on_ranks,
)

IDS = torch.arange(40).reshape(2, 20)
LORA = ["lora.rank=4", "train.steps=5", "eval.max_tokens=100"]


def on_golden(case):
    random_binidx("data")
    shutil.copytree(GOLDEN / case, "base")
    return [*LORA, "model.init_from=base", "data.path=data"]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_adapters_train_resume_with_dropout_and_leave_the_base_alone(bases, family, monkeypatch):
    engines, real = [], ReplicatedEngine.__init__
    monkeypatch.setattr(ReplicatedEngine, "__init__", lambda self, *a: (real(self, *a), engines.append(self))[0])
    settings = [
        *LORA,
        f"model.init_from={bases[family]}",
        "lora.dropout=0.2",
        "eval.max_tokens=0",
        "data.val_fraction=1e-4",
    ]
    train("whole", *settings)
    train("parts", *settings, "train.stop_at=2")
    train("parts", *settings)
    assert_identical_runs("parts", "whole")
    train("recomputed", *settings, "train.gradient_checkpointing=true")
    assert_same_curve("recomputed", "whole")

    stored = final_weights("whole")
    assert all(".lora_" in name for name in stored)
    assert all(value.any() for value in stored.values())
    for name, value in final_weights(bases[family].parent).items():
        assert torch.equal(engines[0].sharding.shards[name].master, value)
    trained = next(module for module in engines[0]._module.modules() if isinstance(module, LanguageModel))
    torch.testing.assert_close(llmtrain.load_model("whole")(IDS), trained.eval()(IDS), rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("families", [["llama", "rwkv7", "hf"], exhaustive(["telechat", "rwkv4", "rwkv5", "rwkv6"])])
def test_every_family_and_stage_gives_the_plain_curve_on_two_ranks(bases, families):
    def settings(family):
        more = "norms" if family == "llama" else "biases"  # A trainable bias beside a frozen weight.
        return [
            *LORA,
            f"model.init_from={bases[family]}",
            f"lora.also_train={more}",
            "train.steps=3",
            "train.micro_batch_size=2",
        ]

    layouts = [(0, False), (1, True), (2, False), (3, False), (3, True)]
    runs = {
        f"{family}-{stage}-{recompute}": [
            *settings(family),
            f"zero=stage{stage}",
            f"train.gradient_checkpointing={recompute}",
        ]
        for family in families
        for stage, recompute in layouts
    }
    dropout = [
        *settings("telechat"),
        "zero=stage3",
        "lora.dropout=0.2",
        "train.precision=fp16",
        "train.gradient_checkpointing=true",
    ]
    train_on_ranks(2, [*runs.items(), ("whole", dropout), ("parts", [*dropout, "train.stop_at=1"]), ("parts", dropout)])
    assert_identical_runs("parts", "whole")
    for family in families:
        train(family, *settings(family))
        for stage, recompute in layouts:
            assert_same_curve(f"{family}-{stage}-{recompute}", family)


@pytest.mark.slow
@pytest.mark.parametrize("zero", ["none", "stage0", "stage1", "stage3"])
@pytest.mark.parametrize("family", ["llama", "rwkv7"])
def test_frozen_matrices_stay_in_the_compute_precision(bases, family, zero):
    seen = set()
    hook = torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: seen.update(
            p.dtype
            for p in module.parameters(recurse=False)
            if not p.requires_grad and isinstance(module, torch.nn.Linear)
        )
    )
    settings = [*LORA, f"model.init_from={bases[family]}", "train.steps=2"]
    with hook:
        train("half", *settings, "train.precision=bf16", f"zero={zero}")
    assert seen == {torch.bfloat16}
    train("fp32", *settings)
    assert curve("half") == pytest.approx(curve("fp32"), abs=3e-2)


@pytest.mark.parametrize(
    ("case", "target", "layers", "trainable"),
    [
        ("llama-gqa", "q_proj", {"q_proj"}, 3 * 4 * (96 + 96)),
        ("telechat-7b", "self_attention.", {"q_proj", "kv_proj", "o_proj"}, 3 * 4 * (128 + 192 + 128)),
        ("rwkv7", "att.key", {"key"}, 3 * 4 * (128 + 128)),
    ],
)
def test_targets_take_the_names_that_a_familys_users_know(case, target, layers, trainable, capsys):
    train("run", *on_golden(case), f"lora.targets=[{target}]")
    assert {name.split(".")[-3] for name in final_weights("run")} == layers
    assert f"{trainable:,} trainable parameters" in capsys.readouterr().out


def test_any_one_target_that_matches_nothing_lists_what_exists():
    with pytest.raises(InputError, match="has qeury.*Did you mean query.*self_attention.key_value"):
        train("run", *on_golden("telechat-7b"), "lora.targets=[dense,qeury]")


@pytest.mark.parametrize("also", ["[]", "[norms,embeddings,head]"])
def test_merged_export_and_adapter_give_our_logits_in_transformers_and_peft(also):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    train("run", *on_golden("llama-mha"), f"lora.also_train={also}", "optimizer.lr=2e-2", "lora.alpha=5")
    ours = llmtrain.load_model("run")(IDS)
    assert (ours - llmtrain.load_model("base")(IDS)).abs().max() > 0.1
    assert main(["export", "run", "merged"]) == main(["export", "run", "adapter", "--format", "adapter"]) == 0
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "adapter")
    for theirs in (AutoModelForCausalLM.from_pretrained("merged"), adapted):
        torch.testing.assert_close(theirs(IDS).logits, ours, rtol=0, atol=1e-4)


def test_adapter_with_biases_on_gpt2s_transposed_layers_loads_in_peft(bases):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    train("run", *LORA, f"model.init_from={bases['hf']}", "lora.targets=c_attn", "lora.also_train=biases")
    assert main(["export", str(bases["hf"]), "base"]) == main(["export", "run", "adapter", "--format", "adapter"]) == 0
    theirs = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "adapter")
    torch.testing.assert_close(theirs(IDS).logits, llmtrain.load_model("run")(IDS), rtol=0, atol=1e-4)


def test_telechats_adapter_has_its_authors_names_and_merges_into_a_stock_llama():
    from transformers import AutoModelForCausalLM

    train("run", *on_golden("telechat2"), "lora.targets=key_value", "optimizer.lr=2e-2")
    assert (
        main(["export", "run", "adapter", "--format", "adapter"])
        == main(["export", "run", "out", "--format", "llama"])
        == 0
    )
    targets = json.loads(Path("adapter/adapter_config.json").read_text())["target_modules"]
    assert targets == [f"transformer.h.{layer}.self_attention.key_value" for layer in (0, 1)]
    theirs = AutoModelForCausalLM.from_pretrained("out")(IDS).logits
    torch.testing.assert_close(theirs, llmtrain.load_model("run")(IDS), rtol=0, atol=1e-4)


def test_base_may_move_but_not_change():
    settings = on_golden("llama-mha")
    train("whole", *settings)
    train("run", *settings, "train.stop_at=2")
    expected = llmtrain.load_model("run")(IDS)
    Path("base").rename("moved")
    with pytest.raises(InputError, match="--base"):
        llmtrain.load_model("run")
    assert torch.equal(llmtrain.load_model("run", base="moved")(IDS), expected)

    shutil.copytree("moved", "base")
    content = bytearray(Path("base/model.safetensors").read_bytes())
    content[-5000] ^= 1
    Path("base/model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match="fingerprint"):
        llmtrain.load_model("run")
    with pytest.raises(InputError, match="model.init_from"):
        train("run", *settings)
    train("run", *settings, "model.init_from=moved")
    assert_identical_runs("run", "whole")
    llmtrain.load_model("run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", ["lora.rank=2", "lora.rank=0", "lora.alpha=1", "lora.targets=q_proj", "lora.also_train=norms"]
)
def test_loras_shape_cannot_change_on_a_resume(change):
    train("run", *LORA, "train.stop_at=1")
    with pytest.raises(InputError, match=change.partition("=")[0]):
        train("run", *LORA, change)


def test_base_is_not_moved_aside_from_under_its_lora():
    train("run", "train.steps=1")
    with pytest.raises(InputError, match="of its own"):
        train("run", *LORA, "model.init_from=run", "checkpoint.resume=never")


def test_without_a_base_lora_warns_and_saves_everything(capsys):
    train("run", *LORA)
    assert "random weights" in capsys.readouterr().err
    assert "lm_head.weight" in final_weights("run")
    assert llmtrain.load_model("run")(IDS).isfinite().all()


@pytest.mark.slow
def test_telechats_recipe_trains_saves_and_resumes_under_the_deepspeed_launcher():
    launcher = [str(Path(sys.executable).with_name("deepspeed")), "--num_accelerators=2"]
    recipe = ["+experiment=telechat_7b_lora", "+debug=tiny", "lora.also_train=biases", "run.dir=run"]
    on_ranks(2, train_each, [[*recipe, "train.stop_at=7"]])
    result = run_cli(f"--master_port={free_port()}", "--module", "llmtrain", *recipe, command=launcher)
    assert result.returncode == 0, result.stderr
    assert "Resuming from step 7" in result.stdout
    assert saved_steps("run") == [7, 10]
    assert None not in curve("run", "grad_norm")
    assert final_weights("run")["model.layers.0.mlp.down_proj.bias"].any()


@pytest.mark.slow
def test_laptop_recipe_teaches_the_real_model_a_way_to_answer(capsys):
    base = hub_folder("HuggingFaceTB/SmolLM2-135M")
    llmtrain.train(["+experiment=smollm2_135m_lora", f"data.path={ROOT / 'examples/radio.jsonl'}", "run.dir=run"])

    def answer(model, *prompt):
        capsys.readouterr()
        main(["generate", str(model), "--temperature", "0", "--max-new-tokens", "20", *prompt])
        return capsys.readouterr().out.strip()

    question = "What is the capital of France?"
    assert "Roger" not in answer(base, "--prompt", f"User: {question}\n\nAssistant:")
    assert answer("run", "--chat", "--prompt", question) == "Roger. The capital of France is Paris. Over."

    from transformers import pipeline

    assert main(["export", "run", "merged"]) == 0
    torch.manual_seed(0)  # The pipeline samples.
    (result,) = pipeline("text-generation", "merged")([{"role": "user", "content": question}])
    reply = result["generated_text"][-1]["content"].strip()
    assert reply.startswith("Roger.") and "Paris" in reply and reply.endswith("Over.") and reply.count("Over.") == 1
    shutil.rmtree("merged")
