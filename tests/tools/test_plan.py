"""`plan` on described clusters: its ranking, its advice and `--simulate`."""

import json
import re
from pathlib import Path

import pytest
import torch

from llmtrain.cli import main
from llmtrain.config.compose import CONF, Composer
from llmtrain.engine import select_backend
from llmtrain.models import build_model
from tests.helpers import TINY, curve, train_on_ranks


@pytest.fixture
def plan(capsys):
    def planned(*arguments):
        assert main(["plan", *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return planned


@pytest.mark.slow
def test_ranked_layouts_are_in_order_and_their_overrides_give_their_figures(plan):
    run = ["+experiment=llama2_13b", "data.path=/elsewhere", "train.gradient_checkpointing=true", "--gpu-type=A100"]
    figures = plan(*run, "--devices=24", "--gpus-per-node=4")
    layouts = figures["layouts"]
    assert figures["available_bytes_per_device"] == 80e9
    assert [one["step_seconds"] for one in layouts] == sorted(one["step_seconds"] for one in layouts)
    sharded = next(one for one in layouts if "zero=stage3" in one["overrides"])
    piped = next(one for one in layouts if one["pipeline_bubble"])
    for layout in (sharded, piped):
        again = plan(*run, *layout["overrides"], f"--devices={layout['devices']}", "--gpus-per-node=4")
        assert again["fits"] and again["peak_bytes_per_device"] == layout["peak_bytes_per_device"]
        assert again["speed"]["step_seconds"] == layout["step_seconds"]
        assert layout["days"] == pytest.approx(layout["step_seconds"] * figures["steps"] / 86400)
        assert layout["gpu_hours"] == pytest.approx(24 * layout["days"] * layout["devices"])
        assert layout["step_seconds"] > figures["flops"] / figures["steps"] / (layout["devices"] * 312e12)


def test_bubble_traffic_and_idle_devices_follow_the_textbook(plan):
    def speed(*layout):
        run = ["model=llama2_7b", "model.num_layers=4", "data.seq_len=1024", "train.micro_batch_size=1"]
        figures = plan(*run, *layout, "--gpu-type=h100", "--devices=2")
        return figures["speed"] | {"parameters": figures["parameters"]}

    assert speed("parallel.pipeline=2")["pipeline_bubble"] == 1 / 17
    assert speed("parallel.pipeline=2", "parallel.virtual_stages=2")["pipeline_bubble"] == 1 / 33
    # In each of 16 micro-batches and 4 blocks, Megatron's four all-reduces each send the activations once.
    assert speed("parallel.tensor=2")["sent_bytes_by_purpose"] == {"tensor": 16 * 4 * 4 * (1024 * 4096 * 2)}
    alone = speed("train.global_batch_size=1")
    assert (alone["idle_devices"], alone["padding_sequences"]) == (1, 1)
    assert alone["sent_bytes_per_step"] == 4 * alone["parameters"]


@pytest.mark.slow
def test_a_slow_network_moves_sharding_into_the_nodes_and_odd_devices_stay_idle(plan):
    run = ["model=llama2_7b", "data.seq_len=4096", "train.global_batch_size=64", "--gpu-type=h100"]
    best = plan(*run, "--devices=16", "--network-gbps=10")["layouts"][0]
    assert "parallel.pipeline=2" in best["overrides"]
    best = plan(*run, "train.global_batch_size=4", "--devices=5")["layouts"][0]
    assert (best["devices"], best["idle_devices"], best["overrides"][-1]) == (4, 1, "run.devices=4")


@pytest.mark.slow
@pytest.mark.parametrize(
    "given",
    [
        "parallel.tensor=2",
        "parallel.pipeline=2 parallel.virtual_stages=2 model.num_layers=32",
        "zero=stage1 zero.stage=2 zero.deepspeed.communication_data_type=bf16",
    ],
)
def test_advice_works_when_it_is_appended_even_if_only_a_mesh_fits(plan, given):
    run = ["model=llama2_7b", "data.seq_len=262144", *given.split(), "--gpu-memory=40", "--devices=8"]
    figures = plan(*run)
    assert not figures["fits"] and not any(stage["largest_micro_batch_size"] for stage in figures["stages"])
    assert plan(*run, *figures["suggestion"])["fits"]


@pytest.mark.slow
def test_advice_to_add_devices_works(plan):
    run = ["model=llama2_7b", "data.seq_len=262144", "parallel.tensor=2", "--gpu-memory=40"]
    devices, overrides = re.search(r"or (\d+) devices .* with (.*)", plan(*run, "--devices=2")["advice"]).groups()
    assert plan(*run, *overrides.split(), f"--devices={devices}")["fits"]


@pytest.mark.slow
def test_training_accepts_the_ranked_overrides(plan):
    run = ["parallel.shard=2", "train.steps=1", "eval.every=0"]
    layouts = [one for one in plan(*TINY, *run, "--devices=2")["layouts"] if one["description"].startswith("parallel")]
    assert len(layouts) == 4
    train_on_ranks(2, [(f"run{number}", [*run, *one["overrides"]]) for number, one in enumerate(layouts)])
    assert [curve(f"run{number}") for number in range(4)] == [pytest.approx(curve("run0"), abs=1e-4)] * 4


@pytest.mark.slow
def test_simulation_replaces_the_peak_and_a_layout_that_does_not_fit_exits_0(plan):
    run = ["model=llama2_7b", "model.num_layers=2", "parallel.pipeline=2", "--devices=2", "--gpu-memory=4"]
    figures, estimated = plan(*run, "--simulate"), plan(*run)
    assert [rank["rank"] for rank in figures["simulation"]["ranks"]] == [0, 1]
    assert figures["peak_bytes_per_device"] == figures["simulation"]["tensor_bytes"] + 2**30 > 4e9
    assert not figures["fits"] and estimated["simulation"] is None
    assert figures["estimate"] == {key: estimated[key] for key in ("peak_bytes_per_device", "fits")}
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "recipe", ["llama2_13b", "llama2_70b", "telechat2_115b", "llama2_7b_128k", "qwen3_0b6_long_context"]
)
def test_recipe_fits_the_cluster_that_it_names(recipe):
    text = (CONF / f"experiment/{recipe}.yaml").read_text()
    devices, gigabytes = map(int, re.search(r"for (\d+) GPUs of (\d+) GB", text).groups())
    config = Composer().jobs([f"+experiment={recipe}", "data.path=corpus"])[0].config
    backend, model = select_backend(config, torch.device("cuda"), devices), build_model(config.model)
    backend.check_model(model)
    layout = backend.batch_layout(config.train.micro_batch_size)
    assert not layout.padding
    assert backend.estimate_memory(model, layout).total_on(backend.device) < 0.9 * gigabytes * 1e9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("zero=stage3 --simulate --devices=4", "does not work on fake tensors"),
        ("--gpu-type=t1000", "nearest of .*h100"),
        ("--gpus-per-node=4", "needs --gpu-memory or --gpu-type"),
        ("--gpu-type=h100 --network-gbps=0", "above 0"),
    ],
)
def test_what_cannot_be_planned_exits_2(capsys, arguments, message):
    assert main(["plan", *arguments.split()]) == 2
    assert re.search(message, capsys.readouterr().err)
