import os
import re
import sys
from pathlib import Path

import pytest

from llmtrain.cli import main
from tests.export.llama_cpp import program
from tests.helpers import ROOT, curve, run_cli


@pytest.mark.slow
def test_the_tutorial_goes_from_raw_text_to_a_chat_in_llama_cpp():
    program("llama-cli")
    environment = {"STEPS": "50", "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    small = ["model.hidden_size=64", "model.num_layers=2", "eval.limit=10"]
    result = run_cli("my tutorial", *small, command=[ROOT / "examples/tutorial/run"], env=environment, timeout=900)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    assert curve("my tutorial/annealed", "step")[0] > 40
    losses = curve("my tutorial/chat")
    assert losses[-1] < losses[0]
    assert re.search(r"docstrings +acc_norm( +0\.\d+ ± 0\.\d+){3}\n", result.stdout)
    assert re.search(r"> What does shutil.copy do\?.*Generation: [\d.]+ t/s", result.stdout, re.DOTALL)


def test_the_tutorials_overrides_for_eight_gpus_fit(capsys):
    script, page = ((ROOT / name).read_text() for name in ("examples/tutorial/run", "docs/tutorial.md"))
    common = re.search(r"run=\((.*?)data\.path", script, re.DOTALL)[1].replace("$steps", "20000")
    overrides = re.search(r"STEPS=20000 examples/tutorial/run \S+ (.*?)```", page, re.DOTALL)[1]
    words = re.sub(r"""['"\\]""", "", f"{common} {overrides}").split()
    assert main(["plan", *words, "model.vocab_size=32768", "--devices=8", "--gpu-memory=80", "--json"]) == 0
    assert '"fits": true' in capsys.readouterr().out
