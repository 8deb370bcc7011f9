import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from llmtrain.cli import main
from llmtrain.monitor.events import log_event
from tests.helpers import train


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def paths(self, kind):
        return [attributes["d"] for tag, attributes in self.tags if attributes.get("class", "").strip() == kind]


def test_two_runs_are_overlaid_with_marks_and_differences_and_users_text_stays_text():
    train("a", "train.stop_at=4")
    train("a")
    train("'<img src=x>'", "optimizer.lr=0.01", "run.name='<script>'")
    log_event(Path("a"), "rollback", 7, message="<b>steps</b>")
    assert main(["report", "a", "<img src=x>"]) == 0
    page = Page("a/report.html")
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "b"}
    assert not any(name in ("src", "href") for _, attributes in page.tags for name in attributes)
    assert [len(page.paths(kind)) for kind in ("line", "save", "resume", "rollback")] == [5 * 2, 5 * 3, 5, 5]
    differences = page.texts[page.texts.index("Config differences") : page.texts.index("Every key")]
    assert {"optimizer.lr", "0.003", "0.01", "<script>"} <= set(differences)
    assert "run.seed" not in differences


@pytest.mark.slow
def test_long_damaged_log_gives_a_small_page_that_keeps_its_spike():
    Path("run").mkdir()
    lines = [json.dumps({"step": step, "loss": {54321: 9.0, 7: None}.get(step, 2.0)}) for step in range(1, 100_000)]
    Path("run/metrics.jsonl").write_text("\n".join(lines) + '\n{"step": 1000')
    assert main(["report", "run", "--output=out/page.html"]) == 0
    assert Path("out/page.html").stat().st_size < 50_000
    (loss,) = Page("out/page.html").paths("line")
    assert len(set(re.findall(r",([\d.]+)", loss))) == 2
    assert main(["report", "nowhere"]) == 2
