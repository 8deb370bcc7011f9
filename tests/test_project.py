import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from llmtrain.config.compose import CONF, Composer
from scripts import document_keys
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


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
