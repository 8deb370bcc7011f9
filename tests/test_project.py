import os
import re
import subprocess
import sys
import zipfile
from collections import Counter
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from llmtrain.config.compose import CONF, Composer
from llmtrain.config.schema import Config
from llmtrain.config.validation import flatten
from llmtrain.config.values import resume_rules
from scripts import document_keys
from tests.helpers import ROOT, train

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


SOURCES = {path.relative_to(ROOT / "llmtrain"): path.read_text() for path in (ROOT / "llmtrain").rglob("*.py")}


def test_folders_stay_small():
    modules = Counter(path.parent for top in ("llmtrain", "scripts", "tests") for path in (ROOT / top).rglob("*.py"))
    assert {folder: count for folder, count in modules.items() if count > 12} == {}
    assert modules[ROOT / "llmtrain"] <= 5


def test_a_family_and_an_engine_stay_in_their_own_files():
    assert len([path for path, text in SOURCES.items() if "telechat" in text.lower()]) <= 3
    about_zero = {path.parts[0] for path, text in SOURCES.items() if re.search(r"ZeRO|ZeroConfig|\bzero[.=]\w", text)}
    assert about_zero == {"engine", "config"}


def test_every_key_says_what_a_change_on_resume_means():
    for section in fields(Config):
        if section.name != "model":  # There, a key without a rule is part of the architecture.
            assert list(resume_rules(section.type)) == [key.name for key in fields(section.type)]


def test_a_resolved_config_has_nothing_left_to_decide():
    train("run", "train.steps=1")
    config = flatten(yaml.safe_load(Path("run/config.yaml").read_text()))
    # For these three, `auto` is a behaviour of its own: detect each file's format, use no template, resume if possible.
    assert {key for key, value in config.items() if value == "auto"} == {
        "data.format",
        "data.template",
        "checkpoint.resume",
    }
    assert all(config[key] for key in ("train.micro_batch_size", "model.num_heads", "model.vocab_size", "eval.seq_len"))


def test_key_tables_are_those_of_the_schema():
    assert document_keys.PAGE.read_text() == document_keys.page(), "run scripts/document_keys.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_link_to_files_and_name_keys_that_exist(page):
    text, known = page.read_text(), document_keys.PAGE.read_text().partition(document_keys.MARK)[2]
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists(), link
    for key in re.findall(
        r"(?<![\w./-])((?:run|data|train|eval|optimizer|scheduler|lora|checkpoint|divergence|log)\.\w+)=", text
    ):
        assert f"`{key}`" in known, key
    for experiment in re.findall(r"\+experiment=(\w+_\w+)", text):
        assert experiment in Composer().groups()["experiment"]


@pytest.mark.slow
def test_wheel_holds_the_config_and_trains_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", ".", str(ROOT)], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall()
    assert len(list(tmp_path.glob("llmtrain/conf/**/*.yaml"))) == len(list(CONF.rglob("*.yaml")))
    assert (tmp_path / "llmtrain/py.typed").exists()
    script = "import llmtrain; assert llmtrain.train(['+debug=tiny']).finished; print(llmtrain.__file__)"
    done = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert done.stdout.endswith(f"{tmp_path}/llmtrain/__init__.py\n")


def test_every_shipped_container_has_shared_memory_an_init_and_time_to_save():
    for service in yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"].values():
        assert (service["shm_size"], service["init"], service["stop_grace_period"]) == ("8gb", True, "10m")
    assert "extends" in yaml.safe_load((ROOT / "docker/compose.two-nodes.yaml").read_text())["services"]["node"]
    Path("docker").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    Path("docker").chmod(0o755)
    environment = os.environ | {"PATH": f".:{os.environ['PATH']}"}
    words = subprocess.check_output([ROOT / "docker/run", "data.path=a b"], env=environment, text=True).splitlines()
    assert {"--shm-size=8g", "--init", "--stop-timeout", "--user"} < set(words)
    assert words[-1] == "data.path=a b"


def test_containers_get_infiniband_where_the_host_has_it_and_start_where_it_has_none():
    cuda_image = (ROOT / "docker/Dockerfile").read_text().partition("AS cuda")[2]
    assert {"libibverbs1", "ibverbs-providers"} < set(re.search("install.sh system(.*)", cuda_image)[1].split())
    cuda = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]["cuda"]
    assert "devices" not in cuda, "a missing device stops the container"
    assert cuda["volumes"][-1].endswith(":/dev/infiniband") and cuda["device_cgroup_rules"] == ["c 231:* rw"]
    assert (cuda["cap_add"], cuda["ulimits"]) == (["IPC_LOCK"], {"memlock": -1})

    Path("docker").write_text('#!/bin/sh\necho "$@"')
    Path("docker").chmod(0o755)
    environment = os.environ | {"PATH": f".:{os.environ['PATH']}", "INFINIBAND": "adapters"}

    def command():
        return subprocess.check_output([ROOT / "docker/run"], env=environment, text=True)

    assert "--device" not in command()
    Path("adapters").mkdir()
    assert "--device" not in command()
    Path("adapters/uverbs0").touch()
    assert re.search("--device adapters:/dev/infiniband --cap-add IPC_LOCK .*--ulimit memlock=-1", command())
