"""The decoder against transformers, on random small configs of each architecture."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import llmtrain
from llmtrain import InputError
from llmtrain.cli import main
from llmtrain.config.families.architectures import ARCHITECTURES
from llmtrain.inference.generation import generate_ids
from llmtrain.models.decoder import settings as published_settings
from llmtrain.models.layers import attention
from tests.helpers import train
from tests.inference.bases import IDS, assert_logits, edit_json, publish, read_json, transformers_logits

ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.5, "high_freq_factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4.0, "beta_slow": 0.5, "attention_factor": 1.3},
    {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.7},
]


def random_settings(kind, seed):
    draw, layers = random.Random(f"{kind}{seed}"), 3
    pick, coin = draw.choice, lambda: draw.random() < 0.5
    rope = ROPES[(seed + 3 * (len(kind) % 2)) % len(ROPES)] | {"rope_theta": pick([50.0, 1e4])}
    if rope["rope_type"] in ("llama3", "yarn"):
        rope["original_max_position_embeddings"] = pick([16, 64])
    window, types = pick([1, 5, 12]), [pick(["full_attention", "sliding_attention"]) for _ in range(layers)]
    qwen_windows = {"use_sliding_window": seed > 0, "sliding_window": window}
    qwen_windows |= {"layer_types": types} if seed == 1 else {"max_window_layers": 1}
    experts = {"num_experts_per_tok": pick([1, 2, 3]), "moe_intermediate_size": pick([16, 20])}
    routing = experts | {"norm_topk_prob": seed % 2 == 0}
    dense = {"mlp_only_layers": pick([[], [0], [2]]), "decoder_sparse_step": pick([1, 2])}
    own = {
        "llama": {"attention_bias": coin(), "mlp_bias": coin(), "pad_token_id": pick([None, 7])},
        "mistral": {"sliding_window": pick([window, window, None])},
        "ministral": {"sliding_window": window, "layer_types": types},
        "qwen2": qwen_windows,
        "qwen3": qwen_windows | {"attention_bias": coin()},
        "olmo2": {"attention_bias": coin(), "eos_token_id": 2, "pad_token_id": 9},
        "mixtral": {"num_experts_per_tok": pick([1, 2, 3]), "sliding_window": pick([window, None])},
        "qwen2_moe": routing | dense | {"shared_expert_intermediate_size": 2 * experts["moe_intermediate_size"]},
        "qwen3_moe": routing | dense | {"use_sliding_window": coin(), "sliding_window": window},
        "glm4_moe": routing
        | {"n_routed_experts": 4, "n_shared_experts": seed, "first_k_dense_replace": pick([0, 1])}
        | {"use_qk_norm": coin(), "attention_bias": coin(), "partial_rotary_factor": 1.0},
    }
    sizes = {"num_hidden_layers": layers, "num_key_value_heads": pick([1, 2, 4]), "head_dim": pick([8, 12])}
    return sizes | {"tie_word_embeddings": coin(), "rope_parameters": rope, "rms_norm_eps": 1e-3} | own[kind]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.slow
def test_logits_gradients_generation_and_export_equal_transformers(kind, seed, monkeypatch):
    monkeypatch.setattr(attention, "_WINDOW_TILE", 7)
    theirs = publish(kind, **random_settings(kind, seed))
    for buffer in (buffer for name, buffer in theirs.named_buffers() if name.endswith("correction_bias")):
        buffer.normal_(std=0.1)
        theirs.save_pretrained("base")
    ours = llmtrain.load_model("base")
    assert ours.config.family == "llama"
    expected = theirs(IDS, labels=IDS)
    torch.testing.assert_close(ours(IDS), expected.logits, rtol=0, atol=2e-5)

    expected.loss.backward()
    (ours.loss(IDS, torch.ones(2, 19)) / 38).backward()
    gradients = {name: one.grad for name, one in ours.named_parameters() if one.grad is not None}
    wanted = {name: one.grad for name, one in theirs.named_parameters() if one.numel()}
    torch.testing.assert_close(gradients, wanted, rtol=0, atol=2e-5)

    ids = [5, 6, 7]
    ids += generate_ids(ours, ids.copy(), 16, temperature=0, seed=0)
    assert theirs(torch.tensor([ids])).logits[0, 2:-1].argmax(-1).tolist() == ids[3:]

    # From a checkpoint, so that neither the config nor the tensors can simply pass through.
    train("run", "model.init_from=base", "data.tokenizer=bytes", "optimizer.lr=0", "train.steps=1", "eval.every=0")
    Path("base").rename("moved")
    assert main(["export", "run", "out"]) == 0
    assert read_json("out/config.json")["model_type"] == kind
    torch.testing.assert_close(load_file("out/model.safetensors"), load_file("moved/model.safetensors"), rtol=0, atol=0)
    torch.testing.assert_close(transformers_logits("out"), expected.logits, rtol=0, atol=1e-6)
    assert_logits("out", expected.logits)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_missing_key_has_the_default_of_transformers(kind):
    from transformers import AutoConfig

    bare = {"model_type": kind} | ({"partial_rotary_factor": 1.0} if kind == "glm4_moe" else {})
    full = json.loads(AutoConfig.for_model(**bare).to_json_string(use_diff=False))
    read = [published_settings.read_settings(settings) for settings in (bare, full)]
    for keys in read:  # transformers fills these in, and 0 means the same.
        keys["num_kv_heads"] = keys["num_kv_heads"] or keys["num_heads"]
        keys["head_dim"] = keys["head_dim"] or keys["hidden_size"] // keys["num_heads"]
    assert read[0] == read[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ("model=llama3_tiny", "llama"),
        ("model=qwen2_tiny", "qwen2"),
        ("model=qwen3_tiny model.qkv_bias=true", "qwen3"),
        ("model=mistral_tiny model.sliding_window=5", "mistral"),
        ("model=mistral_tiny model.sliding_window=5 model.full_attention_layers=0", "ministral"),
        ("model=olmo2_tiny", "olmo2"),
        ("model=mixtral_tiny", "mixtral"),
        ("model=mixtral_tiny model.shared_experts=1", "qwen2_moe"),
        ("model=qwen3_moe_tiny", "qwen3_moe"),
        ("model=qwen3_moe_tiny model.router=sigmoid", "glm4_moe"),
    ],
)
def test_a_model_trained_from_scratch_exports_as_the_architecture_that_has_its_options(options, kind):
    train("run", *options.split(), "train.steps=4", "optimizer.lr=3e-2", "eval.every=0")
    assert main(["export", "run", "out"]) == 0
    assert read_json("out/config.json")["model_type"] == kind
    assert_logits("run", transformers_logits("out"))


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("qwen3", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type=dynamic"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "truncate": False}}, "truncate=False"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise=0.1"),
        ("glm4_moe", {"n_routed_experts": 4}, "partial_rotary_factor=0.5"),
    ],
)
def test_an_option_that_the_decoder_lacks_falls_back_to_transformers_with_a_message(kind, settings, named, capsys):
    expected = publish(kind, **settings)(IDS).logits
    assert_logits("base", expected)
    assert f"has {named}, which llmtrain's own decoder lacks" in "".join(capsys.readouterr())


def test_a_mistral_config_with_layer_types_is_read_as_transformers_reads_it():
    publish("ministral", sliding_window=4, layer_types=["full_attention", "sliding_attention"])
    edit_json("base/config.json", model_type="mistral")
    assert_logits("base", transformers_logits("base"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("model.post_norm=true", "Set model.post_norm=false for llama, or model.qk_norm=all_heads for olmo2"),
        ("model=qwen3_moe_tiny model.shared_experts=1", "model.qk_norm=none for qwen2_moe"),
        ("model=qwen2_tiny model.qk_norm=head", "model.model_type=qwen3 for qwen3"),
        ("model=telechat_tiny model.sliding_window=8", "Set model.sliding_window=0"),
        ("model.shared_experts=1", "no effect with model.num_experts=0"),
        ("model=mixtral_tiny model.experts_per_token=9", "exceeds model.num_experts=8"),
        ("model=mixtral_tiny model.dense_layers=2", "the blocks are 0 to 1"),
        ("model.rope_factor=2", "no effect with model.rope_scaling=none"),
        ("model.rope_scaling=yarn", "needs model.rope_factor"),
        ("model=mixtral_tiny parallel.expert=2", "Try parallel.shard=2"),
    ],
)
def test_options_that_cannot_work_are_refused_before_anything_is_written(options, message):
    with pytest.raises(InputError, match=message):
        train("run", *options.split())
    assert not Path("run").exists()


@pytest.mark.parametrize(("preset", "template"), [("llama2_tiny", "llama2"), ("olmo2_tiny", "plain")])
def test_only_llama_2_defaults_to_its_chat_template(preset, template):
    train("run", f"model={preset}", "data=sft", "train.steps=1", "eval.every=0")
    assert f"template: {template}\n" in Path("run/config.yaml").read_text()
