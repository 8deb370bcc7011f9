import json
import re
from pathlib import Path

import pytest
import torch

import llmtrain
from llmtrain import InputError
from llmtrain.cli import main
from llmtrain.config.compose import Composer
from llmtrain.data.batches import BatchLayout
from llmtrain.engine import select_backend
from llmtrain.models import build_model
from llmtrain.sizing import memory
from llmtrain.system import hardware
from llmtrain.system.hardware import Memory
from tests.helpers import train

GPU = torch.device("cuda")


@pytest.fixture
def machine_with(monkeypatch):
    return lambda size: monkeypatch.setattr(memory, "host_memory", lambda: Memory(size, size))


def test_7b_is_refused_with_its_need_the_room_and_a_way_out(machine_with):
    machine_with(24 << 30)
    with pytest.raises(InputError) as error:
        llmtrain.train(["+experiment=llama2_7b"])
    found = re.match(r"6,738,415,616 parameters need about ([\d.]+) GiB.*24\.0 GiB is available", str(error.value))
    assert float(found[1]) > 16 * 6_738_415_616 / 2**30
    assert "+debug=tiny" in str(error.value)
    assert not Path("runs").exists()


def test_advice_works_and_the_check_can_be_overridden(machine_with):
    machine_with(12 << 20)
    settings = ["data.seq_len=256", "train.micro_batch_size=8", "train.steps=1"]
    with pytest.raises(InputError, match="It should fit with") as error:
        train("run", *settings)
    assert train("run", *settings, *re.search("fit with: (.*)", str(error.value))[1].split()).finished
    assert train("anyway", *settings, "train.memory_check=false").finished


def test_7b_recipe_fits_eight_80_gb_cards():
    config = Composer().jobs(["+experiment=llama2_7b", "data.path=corpus"])[0].config
    layout = BatchLayout.of(config.train.global_batch_size, 8, 1)
    need = select_backend(config, GPU, 8).estimate_memory(build_model(config.model), layout)
    assert need.total_on(GPU) < 0.8 * 80e9


@pytest.mark.parametrize(("stage", "more_per_parameter"), [(1, 4 - 4 / 8), (2, -2 / 8), (3, 2 / 8)])
@pytest.mark.slow
def test_plan_counts_the_fp32_reduction_and_follows_a_cheaper_choice(capsys, stage, more_per_parameter):
    def plan(*more):
        run = ["model=llama2_7b", "train.global_batch_size=8", "train.precision=bf16", f"zero=stage{stage}"]
        assert main(["plan", *run, "--devices=8", "--gpu-memory=80", *more]) == 0
        return capsys.readouterr().out

    choice = "zero.deepspeed.communication_data_type=bf16"
    exact, cheap = json.loads(plan("--json")), json.loads(plan(choice, "--json"))
    assert exact["reduced_bytes_per_step"] == 2 * cheap["reduced_bytes_per_step"] == 4 * exact["parameters"]
    assert "twice the traffic" in plan() and "twice the traffic" not in plan(choice)
    # The embedding is the largest message. At stage 2 the fp32 buffer replaces a bf16 one and its fp32 copy.
    buffers = 4 * 32000 * 4096 + (2 * 2 * 4 * 4096**2 if stage == 3 else 0)
    more = exact["peak_bytes_per_device"] - cheap["peak_bytes_per_device"]
    assert more == more_per_parameter * exact["parameters"] + buffers
    for figures in (exact, cheap):
        assert figures["stages"][stage]["peak_bytes_at_one_row"] == figures["peak_bytes_per_device"]


def test_stage2_keeps_its_fp32_sum_on_the_device_when_it_offloads():
    def gradients(zero):
        config = Composer().jobs(["model=llama2_7b", "train.precision=bf16", f"zero={zero}"])[0].config
        return (
            select_backend(config, GPU, 2).estimate_memory(build_model(config.model), BatchLayout.of(2, 2, 1)).gradients
        )

    assert gradients("stage2_offload") == gradients("stage2") > 4 * 6.7e9 / 2 > gradients("stage3_offload")


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job/step", "job", {"memory.max": "1000", "memory.stat": "anon 300\nfile 600"}),
        ("4:memory:/job", "memory/job", {"memory.limit_in_bytes": "1000", "memory.stat": "total_rss 300"}),
    ],
)
def test_a_containers_limit_counts(tmp_path, membership, folder, files):
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / folder).mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / folder / name).write_text(content + "\n")
    assert hardware._cgroup_limits(tmp_path, tmp_path / "cgroup") == [Memory(1000, 700)]
