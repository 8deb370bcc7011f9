import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import llmtrain
from llmtrain.config.families.rwkv import RwkvConfig
from llmtrain.models import build_model
from tests.helpers import GOLDEN, curve, final_weights, random_binidx, train


def initial_weights(version):
    config = RwkvConfig(version=version, vocab_size=300, num_layers=3).for_run(peak_lr=6e-4, seq_len=8)
    model = build_model(config)
    specs = model.parameter_specs()
    return {
        name: model.initial_value(name, spec.shape, torch.Generator().manual_seed(0)) for name, spec in specs.items()
    }


def test_version_4_starts_from_the_vectors_of_transformers_port():
    from transformers import RwkvConfig as TheirConfig
    from transformers import RwkvModel

    ours, theirs = initial_weights(4), RwkvModel(TheirConfig(vocab_size=300, hidden_size=128, num_hidden_layers=3))
    for name, value in theirs.named_parameters():
        if "time_" in name and "time_first" not in name:  # That one it sets to 1, by a misplaced bracket.
            name = name.replace("attention", "att").replace("feed_forward", "ffn")
            name = name.replace("mix_key", "mix_k").replace("mix_value", "mix_v").replace("mix_receptance", "mix_r")
            torch.testing.assert_close(ours[name], value.detach(), rtol=0, atol=2e-6)
    assert ours["blocks.0.att.time_first"][:3].tolist() == pytest.approx([math.log(0.3) + z for z in (0, 0.5, -0.5)])
    assert 5e-4 < ours["emb.weight"].abs().max() <= 6e-4


@pytest.mark.parametrize("version", [5, 6, 7])
def test_later_versions_start_with_identity_blocks_and_orthogonal_matrices(version):
    weights = initial_weights(version)
    assert not weights["blocks.1.att.output.weight"].any()
    assert not weights["blocks.1.ffn.value.weight"].any()
    assert weights["emb.weight"].abs().max() <= 1e-4
    assert weights["blocks.1.att.ln_x.weight"][0].item() == pytest.approx((2 / 3) ** 0.7)
    for name, gain in (("head.weight", 0.5 * math.sqrt(300 / 128)), ("blocks.0.att.key.weight", 0.1)):
        torch.testing.assert_close(weights[name].T @ weights[name], gain**2 * torch.eye(128), rtol=0, atol=1e-5)
    decay = weights["blocks.2.att.w0" if version == 7 else "blocks.2.att.time_decay"].flatten()
    assert decay[[0, -1]].tolist() == pytest.approx([-8.0, 3.0] if version == 7 else [-6.0, -1.0])


@pytest.mark.parametrize("case", ["rwkv4", "rwkv5", "rwkv6", "rwkv7"])
def test_first_update_shows_the_authors_learning_rates_and_weight_decay(case):
    """Adam's first step moves every weight that has a gradient by exactly its rate."""
    random_binidx("data")
    before = dict(llmtrain.load_model(GOLDEN / case).named_parameters())
    settings = ["data.path=data", "train.steps=1", "scheduler=constant", "optimizer.lr=0.01", "optimizer.eps=1e-18"]
    train("run", f"model.init_from={GOLDEN / case}", "optimizer.weight_decay=10", *settings)
    for name, after in final_weights("run").items():
        decays = name.endswith(".weight") and after.ndim == 2
        multiplier = 3 if name.endswith("time_first") else 2 if name.endswith(("time_decay", "att.w0")) else 1
        unused = name in ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")
        moved = (after - before[name] * (0.9 if decays else 1)).abs().max().item()
        assert moved == pytest.approx(0 if unused else 0.01 * multiplier, abs=1e-5), name


@pytest.mark.parametrize("case", ["rwkv7", "rwkv4-preffn-headqk"])
def test_l2wrap_changes_the_gradient_and_not_the_loss(case):
    model = llmtrain.load_model(GOLDEN / case).train()
    ids = torch.randint(100, (2, 20), generator=torch.Generator().manual_seed(0))
    loss = model.loss(ids, torch.ones(2, 19)) / 38
    logits = model(ids[:, :-1])
    entropy = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    penalty = 0.5e-4 * logits.max(-1).values.square().mean()
    ours, plain, added = (
        torch.autograd.grad(7 * x, model.head.weight, retain_graph=True)[0] for x in (loss, entropy, penalty)
    )
    assert loss.item() == pytest.approx(entropy.item(), abs=1e-6)
    assert (ours - plain - added).norm() < 0.01 * added.norm()


def test_generation_state_does_not_grow():
    model = llmtrain.load_model(GOLDEN / "rwkv7")
    cache, sizes = model.new_cache(100), []
    with torch.no_grad():
        for _ in range(3):
            model.next_logits(torch.ones(1, 9, dtype=torch.int64), cache)
            sizes.append(
                sum(tensor.numel() for block in cache for layer in block.values() for tensor in layer.values())
            )
    assert sizes[0] == sizes[2] > 0


def test_version_4s_options_are_refused_elsewhere():
    with pytest.raises(llmtrain.InputError, match="RWKV-4"):
        replace(RwkvConfig(version=7), head_qk=8).completed()


@pytest.mark.slow
def test_binidx_recipe_trains_with_no_tokenizer_and_no_vocabulary_size():
    random_binidx("data", tokens=20_000, vocab_size=1000)
    result = llmtrain.train(["+experiment=rwkv4_binidx", "data.path=data", "train.steps=2", "data.seq_len=32"])
    assert final_weights(result.checkpoint.parent)["emb.weight"].shape == (1000, 512)
    assert curve("runs/rwkv4_binidx", "lr") == pytest.approx([8e-4, math.sqrt(8e-4 * 1e-5)])
