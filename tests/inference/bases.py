"""Tiny published models, made by transformers itself."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import llmtrain

IDS = torch.arange(4, 44).reshape(2, 20)
_SIZES = {
    "vocab_size": 260,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 48,
    "moe_intermediate_size": 16,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}


def publish(kind, folder="base", **settings):
    """Its weights are large enough for every setting to show in the logits."""
    from transformers import AutoConfig, AutoModelForCausalLM

    usual = AutoConfig.for_model(kind)
    sizes = {key: size for key, size in _SIZES.items() if hasattr(usual, key)}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | settings)).eval()
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(path) | changes))


def edit_tensors(path, change):
    save_file({name: value.clone() for name, value in change(load_file(path)).items()}, path, {"format": "pt"})


def transformers_logits(folder, **options):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return model(IDS).logits


def assert_logits(model, expected, **options):
    torch.testing.assert_close(llmtrain.load_model(model, **options)(IDS), expected, rtol=0, atol=1e-4)
