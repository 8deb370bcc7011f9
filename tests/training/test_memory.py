import re
from pathlib import Path

import pytest
import torch

import llmtrain
from llmtrain import InputError, hardware
from llmtrain.config.compose import Composer
from llmtrain.data.batches import BatchLayout
from llmtrain.hardware import Memory
from llmtrain.models import build_model
from llmtrain.training import memory
from tests.helpers import train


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
    need = memory.estimate(build_model(config.model), config, layout, torch.device("cuda"))
    assert need.on_device < 0.8 * 80e9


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
