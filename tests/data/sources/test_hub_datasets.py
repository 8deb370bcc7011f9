import hashlib
import json
import re
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlparse

import pytest

from llmtrain import InputError, open_binidx
from llmtrain.cli import main
from tests.helpers import TINY, assert_identical_runs, assert_same_curve, run_cli, train

pytestmark = pytest.mark.slow

SPLITS = {"train": [f"the ferry number {n} leaves at dawn" for n in range(99)], "validation": ["2024-02-29"] * 9}


@pytest.fixture
def repository():
    """As on the hub. It returns the files' contents by name."""
    import datasets

    Path("repo/data").mkdir(parents=True)
    for split, texts in SPLITS.items():
        datasets.Dataset.from_dict({"text": texts}).to_parquet(f"repo/data/{split}-00000-of-00001.parquet")
        Path(f"{split}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    datasets.DatasetDict({split: datasets.Dataset.from_dict({"text": t}) for split, t in SPLITS.items()}).save_to_disk(
        "saved"
    )
    return {str(file.relative_to("repo")): file.read_bytes() for file in Path("repo").rglob("*.parquet")}


@pytest.mark.parametrize("path", ["repo", "saved"])
def test_a_dataset_trains_as_its_jsonl_does(repository, path):
    train("jsonl", "data.path=train.jsonl", "data.val_path=validation.jsonl", "train.steps=2")
    train("run", "data=hf", f"data.path={path}", "data.val_split=validation", "train.steps=2")
    assert_identical_runs("run", "jsonl")
    with pytest.raises(InputError, match="has no split dev. Choose with data.split: train, validation"):
        train("other", "data=hf", f"data.path={path}", "data.split=dev")
    assert main(["prepare", path, "--split=validation", "--tokenizer=bytes", "--output=out"]) == 0
    assert [bytes(ids[:-1].tolist()).decode() for ids in open_binidx("out")] == SPLITS["validation"]


@pytest.fixture
def upstream(repository):
    """The files of each commit, the newest last; the requests so far; and whether each fails the first time."""
    return SimpleNamespace(commits={"a" * 40: repository}, requests=[], is_flaky=False)


@pytest.fixture
def hub(upstream):
    """As much of the hub's protocol as its client uses for one dataset, `me/ferries`."""

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            address = urlparse(self.path)
            path, status = unquote(address.path), 200
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            upstream.requests.append(request := (self.command, self.path, self.headers.get("Range")))
            if upstream.is_flaky and upstream.requests.count(request) == 1:
                self.send_response((429, 503, 520)[len(upstream.requests) % 3])
                self.send_header("Retry-After", "0")
                return self.end_headers()
            commit = next(iter(re.findall("[0-9a-f]{40}", path)), list(upstream.commits)[-1])
            repository = upstream.commits[commit]
            entries = [{"type": "directory", "path": "data", "oid": "0"}]
            entries += [
                {"type": "file", "path": name, "oid": hashlib.sha1(content).hexdigest(), "size": len(content)}
                for name, content in repository.items()
            ]
            if "/resolve/" in path:
                body = repository.get(path.partition("/resolve/")[2].partition("/")[2])
                if body and (wanted := self.headers.get("Range")):
                    first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                    body, status = body[first : last + 1], 206
            elif "/tree/" in path:
                folder = path.partition("/tree/")[2].partition("/")[2]
                deep = parse_qs(address.query).get("recursive", [""])[0].lower() == "true"
                body = [
                    e
                    for e in entries
                    if (e["path"].startswith(folder) if deep else e["path"].rpartition("/")[0] == folder)
                ]
            elif "/paths-info/" in path:
                asked = parse_qs(sent)["paths"]
                body = [entry for entry in entries if entry["path"] in asked]
            else:
                siblings = [{"rfilename": name} for name in repository]
                body = {"id": "me/ferries", "sha": commit, "siblings": siblings} if "/me/ferries" in path else None
            content = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(404 if body is None else status)
            headers = {"Content-Length": len(content), "X-Repo-Commit": commit, "ETag": '"0"'}
            for name, value in (headers | ({"X-Error-Code": "EntryNotFound"} if body is None else {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            return self.wfile.write(content * (self.command != "HEAD"))

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_dataset_on_the_hub_is_streamed(hub, tmp_path):
    environment = {
        "HF_ENDPOINT": hub,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    }
    result = run_cli("prepare", "me/ferries", "--tokenizer=bytes", "--output=out", env=environment)
    assert result.returncode == 0, result.stderr
    assert [bytes(ids[:-1].tolist()).decode() for ids in open_binidx("out")] == SPLITS["train"]
    script = (
        "from llmtrain.config.schema import DataConfig as Data; from llmtrain.data.corpus import CorpusFiles as Files\n"
        "print(*Files.find(Data('sft', 'me/ferries')).training[0].files)\n"
        "print(*Files.find(Data('hf', 'saved', val_path='me/ferries')).validation[0].files)"
    )
    assert run_cli("-c", script, command=[sys.executable], env=environment).stdout.count("train-00000") == 2
    offline = run_cli("-c", script, command=[sys.executable], env=environment | {"HF_HUB_OFFLINE": "1"})
    assert offline.stdout.count("train-00000") == 2 and "last known commit" in offline.stderr
    uncached = run_cli("prepare", "me/ferries", "--tokenizer=bytes", "--output=b", env={"HF_HUB_OFFLINE": "1"})
    assert uncached.returncode == 2 and "HF_ENDPOINT" in uncached.stderr


def test_a_run_keeps_its_commit_and_its_tokens_on_a_busy_hub(hub, upstream, repository, tmp_path):
    environment = {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}

    def run(*arguments):
        result = run_cli(*arguments, env=environment)
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    command = [*TINY, "data=hf", "data.path=me/ferries", "data.cache_dir=cache", "train.steps=2"]
    upstream.is_flaky = True
    assert "Retrying" in run(*command, "run.dir=run", "train.stop_at=1")
    upstream.is_flaky = False
    upstream.commits["b" * 40] = repository | {"notes.md": b"New."}
    said = run(*command, "run.dir=second")
    assert f"at {'b' * 40}" in said and "Tokenising" not in said
    upstream.commits["c" * 40] = dict(zip(repository, reversed(repository.values()), strict=True))
    upstream.requests.clear()
    assert f"at {'a' * 40}" in run(*command, "run.dir=run", "run.devices=2")
    run("trace", "run", "--step=2")
    assert not upstream.requests
    assert_same_curve("run", "second")


@pytest.mark.parametrize("names", [("me/ferries", "bytes"), ("a.txt", "me/tokenizer")])
def test_a_hub_that_never_answers_is_given_up_on(names, tmp_path):
    Path("a.txt").write_text("text")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HOME": str(tmp_path / "hf")}
        result = run_cli("prepare", names[0], "--tokenizer", names[1], "--output=out", env=environment, timeout=60)
    assert result.returncode == 2
    assert "HF_ENDPOINT" in result.stderr
