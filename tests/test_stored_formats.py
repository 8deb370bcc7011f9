"""What an earlier release stored must open. The folders are never made again; a new format gets one of its own."""

import json
import shutil
from pathlib import Path

import pytest

import llmtrain
from llmtrain.cli import main
from tests.helpers import ROOT, curve


@pytest.mark.parametrize("stored", sorted((ROOT / "tests/reference/stored").iterdir()), ids=lambda path: path.name)
def test_a_stored_run_and_its_data_open_and_go_on_as_they_would_have(stored, capsys):
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    assert main(["trace", "run", "--step=2", "--json"]) == 0
    assert [sample["tokens"] for sample in json.loads(capsys.readouterr().out)] == expected["tokens_of_step_2"]
    for model in ("run", "export"):
        assert main(["eval", model, "--data=prepared", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(expected["eval_loss"], abs=1e-5)
    assert main(["inspect", "run"]) == main(["report", "run"]) == 0

    earlier = curve("run")
    assert llmtrain.train(expected["overrides"]).finished
    assert "Resum" in capsys.readouterr().out
    assert curve("run")[: len(earlier)] == earlier
    assert curve("run") == pytest.approx(expected["losses"], abs=1e-5)
