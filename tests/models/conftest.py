from functools import cache

import pytest

from llmtrain.models.layers.cpu import avx2, build


@pytest.fixture
def nothing_built(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for module, name in ((build, "load"), (build, "why_unavailable"), (avx2, "is_preferred")):
        monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))
