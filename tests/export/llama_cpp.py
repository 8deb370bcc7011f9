"""The real llama.cpp's programs."""

import json
import shutil
import subprocess
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import free_port, started, wait_for

# By default, llama.cpp rounds keys and values to fp16.
_EXACT = "--cache-type-k f32 --cache-type-v f32 --flash-attn off --ctx-size 256 --threads 1 --fit off".split()  # noqa: SIM905


def program(name):
    return shutil.which(name) or pytest.skip("llama.cpp is not on PATH")


def _run(name, file, text, *options):
    command = [program(name), "--model", str(file), "--no-escape", "--prompt", text, *options]
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=120, check=False)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-3000:]
    return result.stdout


def tokenize(file, text):
    return json.loads(_run("llama-tokenize", file, text, "--ids"))


def last_logits(file, text):
    _run(
        "llama-debug", file, text, *_EXACT, "--save-logits", "--logits-output-dir", "logits", "--tensor-filter", "none"
    )
    return torch.from_numpy(np.fromfile(f"logits/llamacpp-{Path(file).stem}.bin", np.float32))


def greedy_tokens(file, text, count):
    """From the server: `llama-completion` prints on a thread that it does not wait for, so it can lose its output."""
    with served(file) as post:
        options = {"temperature": 0, "return_tokens": True, "samplers": ["temperature"]}
        return post("completion", prompt=text, n_predict=count, **options)["tokens"]


@contextmanager
def served(file):
    """Yields a function that posts to the server."""
    port, opener = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode())
        with opener.open(request, timeout=120) as response:
            return json.load(response)

    def is_ready():
        with suppress(urllib.error.URLError, ConnectionError):
            return post("tokenize", content="")

    options = f"--host 127.0.0.1 --port {port} --parallel 1 --offline"
    with started([program("llama-server"), "--model", str(file), *options.split(), *_EXACT]) as process:
        wait_for(is_ready, process)
        yield post
