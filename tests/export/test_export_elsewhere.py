"""An export behaves in transformers 5 and 4.57 as it did here, and keeps what its base brought."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import llmtrain
from llmtrain.cli import main
from tests.helpers import FAMILIES, GOLDEN, random_binidx, train
from tests.inference.bases import IDS, assert_logits, edit_json, publish, read_json, transformers_logits
from tests.transformers4 import run_in_transformers4

TEXT = "The ferry leaves at dawn,  whatever 清晨 🙂\n"
BRIEFLY = ["train.steps=2", "train.global_batch_size=2", "eval.every=0", "data.tokenizer=bytes"]
SCALED = {"factor": 4.0, "original_max_position_embeddings": 8}
BASES = {
    "qwen2": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "qwen3": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 50.0, **SCALED}, "max_position_embeddings": 16},
    "gpt_neox": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}},
    "mixtral": {},
    "qwen3_moe": {},
    "gpt2": {},
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 8,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 90.0},
        },
    },
    "phi3": {
        "pad_token_id": None,
        "max_position_embeddings": 24,
        "original_max_position_embeddings": 8,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4},
    },
}


@pytest.mark.slow
def test_exports_give_our_logits_ids_and_stop_token_in_transformers_4_and_5():
    for kind, settings in BASES.items():
        publish(kind, f"bases/{kind}", **settings)
        train(f"runs/{kind}", "model=hf", f"model.init_from=bases/{kind}", *BRIEFLY)
        assert main(["export", f"runs/{kind}", f"out/{kind}"]) == 0
    for family in ("llama", "telechat"):
        train(f"runs/{family}", *FAMILIES[family], "model.rope_theta=50", "optimizer.lr=5e-2", *BRIEFLY)
        assert main(["export", f"runs/{family}", f"out/{family}", "--format", "llama"]) == 0
    assert "embed_out.weight" in load_file("out/gpt_neox/model.safetensors")

    names = [*BASES, "llama", "telechat"]
    run_in_transformers4(f"""
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

for name in {names}:
    model, report = AutoModelForCausalLM.from_pretrained("out/" + name, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], (name, report)
    ids = AutoTokenizer.from_pretrained("out/" + name)({TEXT!r}).input_ids
    logits = model(torch.tensor({IDS.tolist()})).logits
    torch.save((logits, ids, model.generation_config.eos_token_id), name + ".pt")
""")
    for name in names:
        ours, (logits, ids, end) = llmtrain.load_model(f"runs/{name}")(IDS), torch.load(f"{name}.pt")
        assert (logits - ours).abs().max() < 1e-4, name
        assert (transformers_logits(f"out/{name}") - ours).abs().max() < 1e-4, name
        assert (ids, end) == (list(TEXT.encode()), 256), name


@pytest.mark.parametrize(
    ("kind", "rope", "length"),
    [
        ("llama", {"rope_type": "default"}, 32),
        ("qwen2", {"rope_type": "yarn", **SCALED}, 32),
        ("qwen2", {"rope_type": "dynamic", "factor": 2.0}, 16),
    ],
)
def test_context_length_covers_the_longest_training_unless_that_changes_the_logits(kind, rope, length):
    publish(kind, max_position_embeddings=16, rope_parameters=rope | {"rope_theta": 50.0})
    train("long", "model.init_from=base", *BRIEFLY, "data.seq_len=32")
    train("short", "model.init_from=long", *BRIEFLY, "data.seq_len=8")
    assert main(["export", "short", "out"]) == 0
    assert read_json("out/config.json")["max_position_embeddings"] == length
    assert_logits("short", transformers_logits("out"))


def save_tokenizer(folder, markers):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {
        token: number for number, token in enumerate([*markers, *sorted(pre_tokenizers.ByteLevel.alphabet())])
    }
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(markers)
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_what_the_base_brought_outlives_it_through_a_chain_of_runs_and_exports(kind):
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 3}
    publish(kind, **ids, house_style="terse")
    save_tokenizer("base", ["<s>", "</s>", "<stop>", "<pad>"])
    generation = ids | {"eos_token_id": [2, 1], "do_sample": True, "temperature": 0.6}
    Path("base/generation_config.json").write_text(json.dumps(generation))
    for name in ("LICENSE.txt", "USE_POLICY.md", "README.md", "train.py"):
        Path("base", name).write_text(name)

    settings = BRIEFLY[:-1]
    train("full", "model.init_from=base", *settings, "train.stop_at=1")
    shutil.rmtree("base")
    train("full", "model.init_from=base", *settings)
    train("lora", "model.init_from=full", "lora.rank=2", *settings)
    assert main(["export", "lora", "out"]) == main(["export", "out", "again"]) == 0
    assert read_json("again/generation_config.json") == generation
    assert read_json("again/config.json").items() >= (ids | {"house_style": "terse"}).items()
    assert [Path("again", name).read_text() for name in ("LICENSE.txt", "USE_POLICY.md")] == [
        "LICENSE.txt",
        "USE_POLICY.md",
    ]
    assert not any(Path("again", name).exists() for name in ("README.md", "train.py"))

    assert main(["export", "full", "bytes", "--tokenizer", "bytes"]) == 0
    assert read_json("bytes/generation_config.json") == {"do_sample": True, "temperature": 0.6, "eos_token_id": 256}


@pytest.mark.parametrize("model", [["model=llama2_tiny"], ["model=hf", "model.config=gemma2"]], ids=["llama", "hf"])
def test_no_token_id_comes_from_a_class_default(model):
    from transformers import AutoConfig

    train("run", *model, *BRIEFLY)
    assert main(["export", "run", "out"]) == 0
    config = AutoConfig.from_pretrained("out")
    assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (None, 256, None)


def test_padding_id_stays_where_positions_are_counted_from_it():
    publish("roberta", is_decoder=True)
    assert main(["export", "base", "out", "--tokenizer", "bytes"]) == 0
    assert_logits("base", transformers_logits("out"))


def test_telechat_has_a_name_that_vllm_knows_and_its_code_even_when_the_base_is_gone():
    shutil.copytree(GOLDEN / "telechat2", "base")
    classes = {"AutoModelForCausalLM": "modeling_two.Two"}
    edit_json("base/config.json", auto_map=classes, architectures=["Two"])
    for name in ("modeling_two.py", "LICENSE"):
        Path("base", name).write_text("raise SystemExit")
    random_binidx("ids")
    train("run", "model.init_from=base", "data.path=ids", "train.steps=1")
    shutil.rmtree("base")
    assert main(["export", "run", "out"]) == main(["export", "run", "llama", "--format", "llama"]) == 0
    config = read_json("out/config.json")
    assert (config["architectures"], config["auto_map"]) == (["TeleChat2ForCausalLM"], classes)
    assert config["pad_token_id"] == read_json("llama/config.json")["pad_token_id"] == 3
    assert Path("out/modeling_two.py").exists()
    assert Path("llama/LICENSE").exists()
    assert not Path("llama/modeling_two.py").exists()
    assert "auto_map" not in read_json("llama/config.json")
