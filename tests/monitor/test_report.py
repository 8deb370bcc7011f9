import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from llmtrain.cli import main
from llmtrain.monitor.events import log_event
from tests.helpers import curve, train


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
    assert [len(page.paths(kind)) for kind in ("line", "save", "resume", "rollback")] == [5 * 2 + 1, 5 * 3, 5, 5]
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


@pytest.mark.slow
def test_a_sweep_ends_with_a_ranking_and_its_report_plots_the_loss_against_what_was_swept(capsys):
    sweep = ["optimizer.lr=1e-3,1e-2,1e-4", "optimizer=adamw,muon", "run.name=sweep", "train.steps=3"]
    assert main(["--multirun", "+debug=tiny", *sweep]) == 0
    header, *rows, advice = capsys.readouterr().out.splitlines()[-8:]
    assert header.split() == ["Rank", "Final", "validation", "loss", "optimizer.lr", "optimizer.name", "Run"]
    losses = {str(run): curve(run, "val_loss")[-1] for run in Path("runs/sweep").iterdir()}
    assert [row.split()[-1] for row in rows] == sorted(losses, key=losses.get)
    assert [row.split()[:2] for row in rows] == [[f"{n}", f"{x:.4f}"] for n, x in enumerate(sorted(losses.values()), 1)]
    assert advice.endswith("llmtrain report runs/sweep")

    train("runs/sweep/<b>", "train.stop_at=1")
    assert main(["report", "runs/sweep"]) == 0
    assert "none: it ends at step 1" in capsys.readouterr().out.splitlines()[-2]
    page = Path("runs/sweep/report.html").read_text()
    chart = page.partition("loss by optimizer.lr</h2>")[2].partition("</section>")[0]
    assert re.findall(r'"middle">([^<]*)', chart) == ["0.0001", "0.001", "0.003", "0.01"]
    assert chart.count('class="line') == 2
    heights = [float(y) for y in re.findall(r'class="dot"[^>]*,([\d.]+)h0', chart)]
    assert len(heights) == 6
    assert "<b>" not in page


def test_a_ranking_names_diverged_runs_and_warns_of_losses_that_cannot_be_compared(capsys):
    train("runs/a", "train.stop_at=2", "eval.every=2")
    train("runs/b", "train.stop_at=2", "eval.every=2", "data.val_fraction=0.02")
    with Path("runs/a/metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "val_loss": null}\n')
    capsys.readouterr()
    assert main(["report", "runs", "runs/a"]) == 0
    _, first, second, caveat, _ = capsys.readouterr().out.splitlines()
    assert first.split() == ["1", f"{curve('runs/b', 'val_loss')[-1]:.4f}", "0.02", "runs/b"]
    assert second.split() == ["not", "finite", "null", "runs/a"]
    assert "different validation data" in caveat
