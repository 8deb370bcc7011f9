import math
import os
import pty
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import yaml

from llmtrain.cli import COMMANDS, main
from llmtrain.config.compose import Composer
from llmtrain.data import stream
from llmtrain.data.sources.embedded import documents
from llmtrain.run_dir import lock
from tests.helpers import (
    LLMTRAIN,
    ROOT,
    TINY,
    assert_identical_runs,
    curve,
    random_binidx,
    run_cli,
    saved_steps,
    snapshot,
    started,
    train,
    wait_for,
    write_binidx,
)


@pytest.mark.parametrize(
    ("arguments", "parts"),
    [
        ("+trian.steps=5", ["trian.steps", "train.steps"]),
        ("data=jsonl data.path=absent.jsonl", ["absent.jsonl"]),
        ("data.path=good data.val_path=absent", ["data.val_path=absent"]),
        ("data.tokenizer=./absent.model", ["absent.model"]),
        ("model.init_from=./absent", ["./absent"]),
        ("data=binidx data.path=cut", ["cut.bin", "truncated"]),
        ("data.path=wide model.vocab_size=100", ["wide.bin", "document 1", "id 4321", "100"]),
        ("data.path=wide data.tokenizer=bytes", ["id 4321", "257"]),
        ("data.path=short.txt", ["short.txt", "6 tokens", "33"]),
        ("data.path=broken.jsonl", ["broken.jsonl, line 2"]),
        ("model=llama2_7b model.vocab_size=32000 data.path=short.txt", ["data.tokenizer"]),
        ("model.num_heads=5", ["model.num_heads=5", "model.hidden_size=64"]),
        ("run.dir=short.txt/run", ["run.dir=short.txt/run"]),
        ("run.dir=/proc/run", ["run.dir=/proc/run"]),
        ("--frobnicate", ["--frobnicate"]),
        ("--config-dir absent", ["absent"]),
    ],
)
def test_bad_input_exits_2_before_step_1_and_names_the_cause(arguments, parts, capsys):
    random_binidx("good")
    random_binidx("cut")
    os.truncate("cut.bin", 1000)
    write_binidx(Path("wide"), [[1] * 500, [2, 4321], [1] * 500], 5000)
    Path("short.txt").write_text("short")
    Path("broken.jsonl").write_text('{"text": "fine"}\n{"text": "cut\n')
    assert main([*TINY, *arguments.split()]) == 2
    message = capsys.readouterr().err
    assert all(part in message for part in parts), message
    assert not Path("runs").exists()


def test_bad_id_in_data_too_large_to_scan_is_named_when_met_and_the_steps_before_are_saved(monkeypatch, capsys):
    monkeypatch.setattr(stream, "READ_AT_START", 0)
    monkeypatch.setattr(stream, "_PROBE_TOKENS", 1)
    write_binidx(Path("data"), [[1] * 1234, [2, 4321], [1] * 9000], 5000)
    assert (
        main([*TINY, "data.path=data", "model.vocab_size=100", "train.steps=50", "run.dir=run", "data.val_fraction=0"])
        == 2
    )
    assert "data.bin, document 1: token id 4321" in capsys.readouterr().err
    assert saved_steps("run") == [len(curve("run"))]


@pytest.mark.parametrize(
    "arguments",
    ["--help", "--cfg job", "+trian.steps=5", "trian", "check trian=1", "plan trian=1"]
    + [pytest.param(f"{command} --help", marks=pytest.mark.slow) for command in COMMANDS],
)
@pytest.mark.slow
def test_help_and_config_errors_come_without_torch(arguments):
    result = run_cli(*arguments.split(), command=[sys.executable, "-X", "importtime", "-m", "llmtrain"])
    assert result.returncode == (2 if "trian" in arguments else 0)
    assert " torch\n" not in result.stderr
    assert "Traceback" not in result.stderr
    assert ("example:" in result.stdout) == ("--help" in arguments)


def test_cfg_prints_the_composed_config_with_overrides_on_both_sides(capsys):
    assert (
        main(
            [
                "--local_rank=0",
                "--local-rank",
                "0",
                "train",
                "train.steps=7",
                "--cfg",
                "job",
                "model=llama2_70b",
                "--resolve",
            ]
        )
        == 0
    )
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["train"]["steps"], config["model"]["num_kv_heads"], config["run"]["dir"]) == (
        7,
        8,
        "runs/llama2_70b",
    )
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_repeated_sweep_does_only_what_is_unfinished():
    assert main(["-m", "+debug=tiny", "data.seq_len=32", "optimizer.lr=1e-3"]) == 0
    (finished,) = Path("runs").iterdir()
    before = snapshot(finished)
    sweep = ["--multirun", "+debug=tiny", "data.seq_len=32", "optimizer.lr=1e-3,2e-3,3e-3"]
    assert main([*sweep, "train.stop_at=4"]) == main(sweep) == 0
    assert snapshot(finished) == before
    assert [saved_steps(folder) for folder in sorted(Path("runs").iterdir())] == [[10], [4, 10], [4, 10]]
    train("alone")
    assert_identical_runs("runs/llama2_tiny-debug-data.seq_len=32,optimizer.lr=0.003", "alone")


@pytest.mark.slow
@pytest.mark.parametrize("experiment", Composer().groups()["experiment"])
def test_every_recipe_trains_under_debug(experiment, capsys):
    assert main([f"+experiment={experiment}", "+debug=tiny"]) == 0
    losses = curve(f"runs/{experiment}-debug")
    assert len(losses) == 10
    assert losses[-1] < losses[0]
    assert "trial" in capsys.readouterr().out


@pytest.mark.slow
def test_demo_learns_more_than_letter_frequencies_and_prints_a_sample():
    counts = Counter("".join(documents()).encode())
    entropy = -sum(count / counts.total() * math.log(count / counts.total()) for count in counts.values())
    result = run_cli()
    assert result.returncode == 0, result.stderr
    assert curve("runs/llama2_tiny", "val_loss")[-1] < entropy - 0.7
    assert len(result.stdout.partition("A sample from the model:\ndef ")[2]) > 20


@pytest.mark.slow
def test_terminal_gets_a_progress_bar():
    screen, terminal = pty.openpty()
    environment = os.environ | {"COLUMNS": "100", "PYTHONPATH": str(ROOT)}
    subprocess.run(["stty", "cols", "100", "rows", "30"], stdin=terminal, check=True)
    subprocess.run([*LLMTRAIN, *TINY], stdout=terminal, env=environment, check=True)
    shown = os.read(screen, 1 << 16).decode()
    assert all(part in shown for part in ("\rstep 10/10", "loss", "tokens/s", "left"))


@pytest.mark.slow
def test_signal_saves_and_exits_143_and_a_second_job_is_kept_out(monkeypatch, capsys):
    monkeypatch.setattr(lock, "_EXIT_WAIT_SECONDS", 0)
    settings = ["train.steps=100000", "checkpoint.every=5"]
    with started([*LLMTRAIN, *TINY, "run.dir=run", *settings]) as process:
        wait_for(lambda: saved_steps("run"), process)
        assert main([*TINY, "run.dir=run", *settings]) == 2
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 143
    assert "Another job" in capsys.readouterr().err
    assert saved_steps("run")[-1] == len(curve("run"))


@pytest.mark.parametrize("arguments", ["-p model", "--resolve", "plan --host-memory 9"])
def test_a_flag_that_would_do_nothing_is_refused(arguments, capsys):
    assert main(arguments.split()) == 2
    assert "need" in capsys.readouterr().err
    assert not Path("runs").exists()
