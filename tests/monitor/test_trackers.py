import json
import shutil
import socket
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from llmtrain.monitor import trackers
from tests.helpers import TINY, curve, metrics, run_cli, train, train_on_ranks
from tests.monitor.wandb_server import wandb_server


@pytest.fixture(autouse=True)
def own_wandb_folders(tmp_path, monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)


def records_in(file):
    """A `.wandb` file is a LevelDB log, after a header of 7 bytes: blocks of 32 KiB hold the pieces of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, whole = file.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        length, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        whole, position = whole + content[position + 7 : position + 7 + length], position + 7 + length
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def written(run_dir):
    """For each start: wandb's run, its rows, and the metrics that were defined."""
    starts = []
    for file in sorted(Path(run_dir).glob("wandb/offline-run-*/*.wandb")):
        records = list(records_in(file))
        rows = [
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            for record in records
            if record.HasField("history")
        ]
        run = next(record.run for record in records if record.HasField("run"))
        starts.append((run, rows, [record.metric for record in records if record.HasField("metric")]))
    return starts


@pytest.mark.slow
def test_one_wandb_run_for_all_ranks_keeps_its_id_across_a_resume_and_a_fork_gets_another():
    offline = ["wandb.mode=offline", "wandb.project=ferries", "checkpoint.every=3"]
    runs = [("run", [*offline, "train.stop_at=4"]), ("fork", [*offline, "checkpoint.resume=run"]), ("run", offline)]
    train_on_ranks(2, runs)
    (first, early, defined), (second, late, _) = written("run")
    ((fork, _, _),) = written("fork")
    assert first.run_id == second.run_id != fork.run_id
    assert first.project == "ferries"
    assert (
        json.loads(next(item.value_json for item in first.config.update if item.key == "train"))["precision"] == "fp32"
    )
    assert any(metric.glob_name == "*" and metric.step_metric == "step" for metric in defined)
    assert [{key: row[key] for key in row if not key.startswith("_")} for row in early + late] == metrics("run", "step")
    assert all(0 < row["mfu"] < 1 and row["memory_bytes"] > 1e8 and row["data_wait_s"] >= 0 for row in early)
    assert [row["save_s"] > 0 for row in early] == [False, False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("key", ["", "k" * 40], ids=["no key", "outage"])
def test_without_a_key_or_a_server_wandb_logs_offline(key):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        environment = {"WANDB_BASE_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"} | (
            {"WANDB_API_KEY": key} if key else {}
        )
        result = run_cli(*TINY, "run.dir=run", "wandb.mode=online", env=environment, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "wandb logs offline" in result.stderr and "Traceback" not in result.stderr
    assert [row["loss"] for row in written("run")[0][1] if "loss" in row] == curve("run")


@pytest.fixture
def server(monkeypatch):
    import wandb

    with wandb_server() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        yield server
        wandb.teardown()


@pytest.mark.slow
@pytest.mark.parametrize("status", [409, 410])
def test_run_deleted_on_the_server_gets_one_replacement_that_later_resumes_keep(server, monkeypatch, capsys, status):
    def resume_until(step):
        sys.modules["wandb"].teardown()  # As in a new process, its service has seen no id.
        server.asked_for.clear()
        train("run", "wandb.mode=online", f"train.stop_at={step}")
        return list(dict.fromkeys(server.asked_for))

    monkeypatch.setattr(trackers, "_CONNECT_SECONDS", 5)  # The client retries a 409 for this long.
    (first,) = resume_until(1)
    server.delete(first, status)
    assert resume_until(2) == [first, f"{first}-1"]
    assert f"{first} was deleted on the server" in capsys.readouterr().err
    assert resume_until(3) == [f"{first}-1"]

    server.delete(first, 410)
    shutil.rmtree("run/wandb")
    assert resume_until(4) == [first, f"{first}-1"]
    server.delete(f"{first}-1", 410)
    assert resume_until(5) == [f"{first}-1", f"{first}-2"]
    steps = {run_id: [row["step"] for row in rows if "loss" in row] for run_id, rows in server.rows.items()}
    assert steps == {first: [1], f"{first}-1": [2, 3, 4], f"{first}-2": [5]}

    server.refusals[f"{first}-2"] = 403, "permission denied"
    assert resume_until(6) == [f"{first}-2"], "no other failure opens a new run"
    ((offline, rows, _),) = written("run")
    assert (offline.run_id, rows[0]["step"]) == (f"{first}-2", 6)


@pytest.mark.parametrize("trouble", ["fails", "stalls"])
def test_wandb_that_fails_or_stalls_leaves_training_alone(monkeypatch, capsys, trouble):
    released = threading.Event()
    log = (lambda _: 1 / 0) if trouble == "fails" else lambda _: released.wait()
    run = SimpleNamespace(define_metric=lambda *_, **__: None, log=log, finish=int)
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **_: run, Settings=dict))
    monkeypatch.setattr(trackers, "_CLOSE_SECONDS", 0.2)
    assert train("run", "wandb.mode=offline").finished
    released.set()
    assert len(curve("run")) == 10
    assert "metrics.jsonl has every line" in capsys.readouterr().err


@pytest.mark.slow
def test_tensorboard_shows_each_step_once_after_steps_are_redone():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train("run", "log.tensorboard=true", "checkpoint.every=4", "train.steps=6")
    train("run", "log.tensorboard=true", "checkpoint.every=4")
    events = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [event.step for event in events] == list(range(1, 11))
    assert [event.value for event in events] == pytest.approx(curve("run"))


def test_profile_is_a_trace_of_the_chosen_step_and_changes_no_result():
    train("plain", "train.steps=3")
    train("run", "train.steps=3", "log.profile=2")
    (file,) = Path("run/profiles").iterdir()
    assert file.name == "step-2.rank-0.json"
    assert any(event.get("name") == "aten::embedding" for event in json.loads(file.read_text())["traceEvents"])
    assert curve("run") == curve("plain")
