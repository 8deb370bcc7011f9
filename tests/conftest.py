import gc
import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Tiny models are no faster on more threads, and bit-for-bit comparisons need the same count in every process.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """Token caches stay out of the user's home, but downloads and compiled ops are still shared with it."""
    home_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    os.environ.setdefault("HF_HOME", f"{home_cache}/huggingface")
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", f"{home_cache}/torch_extensions")
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def own_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """A briefly trained model of each family: at RWKV's initial weights, most gradients are zero."""
    from tests.helpers import FAMILIES, train

    folder = tmp_path_factory.mktemp("bases")
    return {family: train(folder / family, *FAMILIES[family], "eval.every=0").checkpoint for family in FAMILIES}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the GPU tests, and only those")
    parser.addoption("--exhaustive", action="store_true", help="also run the cases that CI has no time for")


def pytest_configure(config):
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    """A full garbage collection walks all of torch and transformers, and DeepSpeed asks for one at each start."""
    gc.freeze()
    gc.set_threshold(700, 10, 1000)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        items[:] = [item for item in items if item.get_closest_marker("gpu")]
        return
    if not config.getoption("--exhaustive"):
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs --gpu and a CUDA device"))
