import sys
import time
from pathlib import Path

import pytest

from scripts.support import gpu_packages
from scripts.support.gpu_results import Report


def speed(tokens_per_s, is_peer):
    return lambda: {"tokens_per_s": tokens_per_s, "mfu": 0.5, "bytes": 2**30, "shape": "s", "is_peer": is_peer}


def test_results_are_written_as_they_come_and_no_problem_stops_the_next_measurement():
    report = Report(Path("out"), "A machine.")
    report.begin("first", deadline=time.monotonic() + 600)
    report.measure("ours", [], speed(300, is_peer=False))
    report.measure("absent", ["no_such.module"], speed(900, is_peer=True))
    assert "| ours | 300 | no peer |" in Path("out/report.md").read_text()
    assert not report.has_failures
    report.measure("broken", [], lambda: sys.exit("A long story.\nOut of memory."))
    report.measure("slow peer", [], speed(100, is_peer=True))
    assert report.has_failures

    report = Report(Path("out"), "A machine.")
    report.begin("second", deadline=time.monotonic() + 600)
    report.measure("fast peer", [], speed(200, is_peer=True))
    report.measure("bf16", [], lambda: {"tokens_per_s": 100, "loss": 2.0, "bytes": 0})
    report.measure("fp8", [], lambda: {"tokens_per_s": 125, "loss": 2.01, "bytes": 0})
    report.begin("third", deadline=time.monotonic() + 0.01)
    report.measure("endless", [], lambda: time.sleep(600))
    text = Path("out/report.md").read_text()
    assert "| ours | 300 | 1.50 | 50.0% | 1.00 |" in text
    assert "| fp8 | 125 | 1.25 | 2.0100 | +0.50% |" in text
    assert "absent: skipped, because no_such.module could not be found" in text
    assert "broken: failed, see errors.log: Out of memory." in text
    assert "endless: not finished" in text
    with pytest.raises(SystemExit, match="another machine"):
        Report(Path("out"), "Another machine.")


def test_a_python_that_cannot_run_llmtrain_is_told_all_that_it_lacks(monkeypatch):
    monkeypatch.setattr(gpu_packages, "is_installed", lambda module: module not in ("hydra", "pydantic"))
    with pytest.raises(SystemExit, match="it lacks pydantic, hydra-core.*--pack-wheels"):
        gpu_packages.require_llmtrain()
