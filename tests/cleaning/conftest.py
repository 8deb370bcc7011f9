import pytest

from tests.cleaning.corpora import run_in_this_process


@pytest.fixture
def in_process(monkeypatch):
    """Run a job's real steps without the executor's processes, which take a second to start."""
    monkeypatch.setattr("llmtrain.cleaning.local.run_locally", run_in_this_process)
