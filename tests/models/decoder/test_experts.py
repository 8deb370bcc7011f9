import json
from pathlib import Path

import pytest
import torch

from llmtrain.cli import main
from llmtrain.config.families.llama import DecoderConfig
from llmtrain.models.decoder.experts import Router
from llmtrain.optim import muon
from tests.helpers import (
    assert_identical_runs,
    assert_same_curve,
    curve,
    final_weights,
    metrics,
    random_binidx,
    train,
    train_on_ranks,
)
from tests.inference.bases import edit_json, publish

MIXTURE = ["model=qwen3_moe_tiny", "model.num_experts=4"]


def test_the_balancing_loss_is_that_of_transformers_for_each_sequence():
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    torch.manual_seed(0)
    config = DecoderConfig(hidden_size=8, num_layers=1, num_experts=5, router_aux_loss=0.3, router_z_loss=0.02)
    router, x = Router(config.completed()), torch.randn(4, 11, 8)
    router.weight.detach().normal_()
    mask = (torch.arange(11) < torch.tensor([11, 7, 2, 0])[:, None]).float()
    loss, load = router(x, mask)[2]
    logits = x @ router.weight.T
    each = [load_balancing_loss_func((logits[n],), 5, 2, mask[n : n + 1]) * mask[n].sum() for n in range(3)]
    torch.testing.assert_close(loss, 0.3 * sum(each) + 0.02 * logits[mask > 0].exp().sum(-1).log().square().sum())
    assert load.tolist() == logits[mask > 0].topk(2).indices.flatten().bincount(minlength=5).tolist()


@pytest.mark.slow
def test_either_kind_of_balancing_evens_out_the_logged_load():
    kinds = {
        "none": ["model.router_aux_loss=0"],
        "loss": ["model.router_aux_loss=0.1"],
        "bias": ["model.router=sigmoid"],
    }
    busiest = {}
    for name, settings in kinds.items():
        train(name, "model=qwen3_moe_tiny", *settings, "train.steps=150", "divergence.spike=0", "eval.every=0")
        busiest[name] = sum(curve(name, "expert_load/max")[-10:]) / 10
        last = metrics(name, "expert_load/1/7")[-1]
        loads = [[last[f"expert_load/{layer}/{expert}"] for expert in range(8)] for layer in range(2)]
        assert [sum(layer) for layer in loads] == pytest.approx([8, 8])
        assert (last["expert_load/min"], last["expert_load/max"]) == (min(map(min, loads)), max(map(max, loads)))
    assert busiest["none"] > 3 and busiest["loss"] < 2 and busiest["bias"] < 2, busiest


@pytest.mark.slow
def test_one_curve_and_one_load_for_any_micro_batch_engine_and_number_of_expert_ranks():
    experts = ["parallel.shard=2", "parallel.expert=2"]
    layouts = {"experts": experts, "tensor": ["parallel.tensor=2"], "zero": ["zero=stage2", "train.micro_batch_size=3"]}
    models = {
        "loss": [*MIXTURE, "model.router_aux_loss=0.5", "train.global_batch_size=7", "train.steps=6"],
        "bias": [*MIXTURE, "model.router=sigmoid", "optimizer=muon", "train.steps=6"],
    }
    runs = [(model + layout, models[model] + layouts[layout]) for model in models for layout in layouts]
    parts = [("parts", [*models["bias"], *experts, *stop]) for stop in (["train.stop_at=3"], [])]
    train_on_ranks(2, [*runs, *parts, ("moved", [*models["bias"], *experts, "train.stop_at=3"])])
    assert_identical_runs("parts", "biasexperts")
    train("moved", *models["bias"])
    for model, settings in models.items():
        train(model, *settings)
        train(f"{model}one", *settings, "train.micro_batch_size=1", "train.gradient_checkpointing=true")
        for other in (*(model + layout for layout in (*layouts, "one")), *["moved"] * (model == "bias")):
            assert_same_curve(other, model)
            assert curve(other, "expert_load/max") == pytest.approx(curve(model, "expert_load/max"))


@pytest.mark.parametrize("experts_at_once", [1, 3])
def test_muon_treats_each_experts_matrix_as_torch_treats_a_lone_one(experts_at_once, monkeypatch):
    monkeypatch.setattr(muon, "_STACK_ELEMENTS", experts_at_once * 2 * 96 * 64)
    settings = [*MIXTURE, "optimizer=muon", "scheduler=constant", "optimizer.weight_decay=0", "train.stop_at=1"]
    train("before", *settings, "optimizer.lr=0")
    train("after", *settings, "optimizer.lr=0.1")
    before, after = final_weights("before"), final_weights("after")
    state = torch.load(next(Path("after").glob("*.opt")), weights_only=True)["state"]
    assert set(state["model.layers.0.mlp.gate.weight"]) == {"exp_avg", "exp_avg_sq"}
    for stack, shape in (("gate_up_proj", (8, 96, 64)), ("down_proj", (4, 64, 96))):
        name = f"model.layers.0.mlp.experts.{stack}"
        steps, momenta = (after[name] - before[name]).view(shape), state[name]["momentum_buffer"].view(shape)
        for step, momentum in zip(steps, momenta, strict=True):
            alone = torch.zeros_like(step, requires_grad=True)
            alone.grad = momentum / momentum.norm()
            torch.optim.Muon([alone], lr=0.1, adjust_lr_fn="match_rms_adamw").step()  # It works in bf16.
            assert (step - alone).norm() < 0.1 * alone.norm()


@pytest.mark.slow
def test_plan_counts_the_active_parameters(capsys):
    publish("mixtral", num_local_experts=8)
    plans, _ = [], capsys.readouterr()
    for model in ("model=mixtral_8x7b", "model.init_from=base", "model.init_from=base model=hf"):
        assert main(["plan", *model.split(), "data.seq_len=4", "--devices=64", "--gpu-type=h100", "--json"]) == 0
        plans.append(json.loads(capsys.readouterr().out))
    assert plans[0]["active_parameters"] == 12_879_925_248
    assert plans[0]["flops_per_token"] == pytest.approx(6 * 12.75e9, rel=0.001)  # Without the embedding.
    assert plans[1]["active_parameters"] == plans[2]["active_parameters"] < plans[2]["parameters"]
    assert plans[2]["flops_per_token"] == pytest.approx(6 * plans[2]["active_parameters"], rel=0.01)


def test_model_hf_trains_a_mixture_whose_config_names_a_loss_that_its_code_lacks():
    publish("glm4_moe", n_routed_experts=4, router_aux_loss_coef=0.1)
    assert train("run", "model=hf", "model.init_from=base", "data.tokenizer=bytes", "train.steps=1").finished


@pytest.mark.parametrize("more", [[], ["train.gradient_checkpointing=true"]])
def test_model_hf_adds_the_auxiliary_loss_of_transformers(more, capsys):
    theirs = publish("mixtral")
    edit_json("base/config.json", router_aux_loss_coef=0.7)
    random_binidx("data")
    settings = ["model=hf", "model.init_from=base", "data.path=data", "train.steps=1", "eval.every=0"]
    train("run", *settings, *more, "train.global_batch_size=3", "train.micro_batch_size=2")
    capsys.readouterr()
    assert main(["trace", "run", "--step=1", "--json"]) == 0
    tokens = torch.tensor([sample["tokens"] for sample in json.loads(capsys.readouterr().out)])
    theirs.router_aux_loss_coef = 0.7
    for part in tokens.split(2):  # The second micro-batch is padded in the run.
        labels = {"labels": part[:, :-1], "shift_labels": part[:, 1:].contiguous()}
        (theirs(part[:, :-1], **labels, output_router_logits=True).loss * len(part) / 3).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in theirs.parameters()])
    assert curve("run", "grad_norm") == pytest.approx([norm.item()], rel=1e-5)
