"""A live run removes old checkpoints while others read them. Each test lets that happen at one access after another."""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import pytest

from llmtrain.checkpoint.retention import Retention
from llmtrain.cli import main
from llmtrain.config.schema import CheckpointConfig
from llmtrain.sizing.disk import room_for_checkpoints
from tests.helpers import TINY, train

SMALL = ["model.num_layers=1", "eval.every=0", "checkpoint.every=1"]
OLD = "./run/job_0_ckpt_1"  # Once it is gone, a bare name would be looked for on the hub.
WHOLE, OPTIMIZER = CheckpointConfig(keep=1), CheckpointConfig(keep_optimizer=1)


@pytest.fixture(scope="module")
def two_checkpoints(tmp_path_factory):
    return train(tmp_path_factory.mktemp("live"), *SMALL, "train.stop_at=2").checkpoint.parent


@pytest.fixture
def with_removal_at_each_access(two_checkpoints, monkeypatch):
    accesses_left, keeping = [0], []

    def counting(real):
        def access(path, *arguments, **options):
            if "job_0_ckpt_1" in str(path) or str(path).endswith("-1.rank-0.opt"):
                accesses_left[0] -= 1
                if accesses_left[0] == 0:
                    Retention(Path("run"), keeping[-1], 2, ()).apply()
            return real(path, *arguments, **options)

        return access

    for owner, name in ((Path, "open"), (Path, "stat"), (os, "scandir")):
        monkeypatch.setattr(owner, name, counting(getattr(owner, name)))

    def outcomes(action, config, stride=1):
        """The last is that of an action which ended before the removal."""
        keeping.append(config)
        for moment in count(1, stride):
            for folder in ("run", "out"):
                shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(two_checkpoints, "run")
            accesses_left[0] = moment
            outcome = action()
            was_disturbed, accesses_left[0] = accesses_left[0] <= 0, 0
            yield outcome
            if not was_disturbed:
                return

    return outcomes


@pytest.mark.parametrize(("config", "left"), [(WHOLE, ()), (OPTIMIZER, ("weights only",))], ids=["all", "optimizer"])
def test_inspect_takes_no_removal_for_damage(with_removal_at_each_access, capsys, config, left):
    def states():
        assert main(["inspect", "run", "--json"]) == 0
        return tuple(one["state"] for one in json.loads(capsys.readouterr().out)["checkpoints"])

    assert set(with_removal_at_each_access(states, config)) == {(*left, "whole"), ("whole", "whole")}


def test_room_on_the_disk_is_counted_past_a_removal(with_removal_at_each_access):
    rooms = list(with_removal_at_each_access(lambda: room_for_checkpoints(Path("run")), WHOLE))
    assert len(rooms) > 2 and min(rooms) > 0


FORK = [*TINY, *SMALL, "run.dir=out", f"checkpoint.resume={OLD}", "train.stop_at=2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "config", "stride"),
    [
        pytest.param(["export", OLD, "out"], WHOLE, 1, id="export"),
        pytest.param(["generate", OLD, "--prompt=a", "--max-new-tokens=1"], WHOLE, 2, id="generate"),
        pytest.param([*TINY, "run.dir=out", f"model.init_from={OLD}", "train.steps=1"], WHOLE, 3, id="init_from"),
        pytest.param(FORK, WHOLE, 5, id="fork"),
        pytest.param(FORK, OPTIMIZER, 7, id="fork-optimizer"),
    ],
)
def test_reader_ends_well_or_says_what_is_gone(with_removal_at_each_access, capsys, command, config, stride):
    said_too_late = 0
    for status in with_removal_at_each_access(lambda: main(command), config, stride):
        error = capsys.readouterr().err
        if status == 0:
            assert "tokenizer" not in error
            continue
        said_too_late += "was removed while it was being read" in error
        was_never_there = ("does not exist", "holds no model", "no optimizer state", "optimizer state, are gone")
        assert status == 2 and any(words in error for words in ("was removed while", *was_never_there)), error
        assert not Path("out").exists()
    assert status == 0 and said_too_late
