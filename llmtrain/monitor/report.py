"""One HTML page about one or more runs. It has no script, and loads nothing."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any

from llmtrain.config.validation import flatten
from llmtrain.monitor.charts import Line, Mark, Point, chart
from llmtrain.monitor.events import read_events, read_lines
from llmtrain.monitor.metrics import ABANDONED_FILE, METRICS_FILE, TASK_PREFIX
from llmtrain.monitor.ranking import Ranking, format_value

_CHARTS = {
    "loss": "Loss",
    "val_loss": "Validation loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_s": "Throughput, tokens per second",
}
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6bb1", "#7f7f7f")
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1500px; margin: 1.5em auto; padding: 0 1.2em }
h1 { font-size: 1.4em; overflow-wrap: anywhere } h2 { font-size: 1.05em; margin: 1.2em 0 .3em }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 400px), 1fr)); gap: 0 1.5em }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2em 1.4em .2em 0; border-bottom: 1px solid #8884 }
svg text { font-size: 13px; fill: currentColor; opacity: .7 } svg path { fill: none }
.grid { stroke: #8883 } .line { stroke-width: 1.6; stroke-linejoin: round } .line:hover { stroke-width: 3 }
.dot { stroke-width: 7; stroke-linecap: round } .abandoned { opacity: .3 } .source { stroke-dasharray: 2 3 }
.save { stroke-width: 2 } .resume { stroke-dasharray: 5 4; opacity: .6 } .rollback { stroke: #d11; stroke-width: 2 }
.key, .empty { opacity: .75 }
"""
_LEGEND = (
    "The x axis is the step. A tick below it is a save, a dashed vertical line a resume, and a red one a rollback. "
    "Faint curves are abandoned steps, and dotted ones are single data sources. Hover over a line to see its name."
)


class _Run:
    def __init__(self, folder: Path, colour: str) -> None:
        self.name, self.colour = str(folder), colour
        self.metrics = list(read_lines(folder / METRICS_FILE))
        self.abandoned = list(read_lines(folder / ABANDONED_FILE))
        self.events = read_events(folder)
        self.starts = [event for event in self.events if event["event"] == "start"]

    def lines(self, key: str) -> list[Line]:
        sources = dict.fromkeys(name for line in self.metrics for name in line if name.startswith(f"{key}/"))
        segments = _split_at_gaps(self.abandoned, key)
        return [
            *(Line(f"{self.name}: abandoned", self.colour, points, "abandoned") for points in segments),
            *(Line(f"{self.name}: {name}", self.colour, _points(self.metrics, name), "source") for name in sources),
            Line(self.name, self.colour, _points(self.metrics, key)),
        ]

    def marks(self) -> list[Mark]:
        marks = []
        for event in self.events:
            is_resume = event["event"] == "start" and (event["step"] or event is not self.events[0])
            kind = "resume" if is_resume else event["event"]
            if kind in ("save", "resume", "rollback"):
                label = f"{self.name}: {kind} at step {event['step']:,}. {event.get('message', '')}"
                marks.append(Mark(event["step"], kind, label, self.colour))
        return marks

    def summary(self) -> list[str]:
        def last(key: str, spec: str) -> str:
            return format(points[-1][1], spec) if (points := _points(self.metrics, key)) else ""

        kinds = [mark.kind for mark in self.marks()]
        figures = last("step", ",.0f"), last("tokens", ",.0f"), last("loss", ".4f"), last("val_loss", ".4f")
        return [*figures, *(str(kinds.count(kind)) for kind in ("save", "resume", "rollback"))]


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1 << 14)
    return start.startswith(b'<!doctype html>\n<html lang="en">') and b".abandoned { opacity" in start


def render(folders: Sequence[Path]) -> str:
    runs = [_Run(folder, colour) for folder, colour in zip(folders, cycle(_COLOURS))]
    marks = [mark for run in runs for mark in run.marks()]
    last_step = max((line["step"] for run in runs for line in run.metrics + run.abandoned + run.events), default=1)
    charts = []
    logged = (key for run in runs for line in run.metrics for key in line if key.startswith(TASK_PREFIX))
    benchmarks = {key: escape(key.removeprefix(TASK_PREFIX).replace("/", ": ", 1)) for key in logged}
    for key, heading in (_CHARTS | benchmarks).items():
        lines = [line for run in runs for line in run.lines(key)]
        svg = chart(lines, marks, last_step, from_zero=key in ("lr", "tokens_per_s"))
        charts.append(f"<section><h2>{heading}</h2>{svg}</section>")
    names = [f"{_swatch(run.colour)} {escape(run.name)}" for run in runs]
    headers = ["Run", "Step", "Tokens", "Loss", "Validation loss", "Saves", "Resumes", "Rollbacks"]
    summary = _table(headers, ([name, *run.summary()] for name, run in zip(names, runs, strict=True)))
    rollbacks = "".join(f"<li>{escape(mark.label)}</li>" for mark in marks if mark.kind == "rollback")
    ranking = _ranking(Ranking(folders)) if len(runs) > 1 else ""
    title = escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{title}</title>'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{_STYLE}</style>\n'
        f'<h1>{title}</h1>{ranking}{summary}\n<div class="charts">{"".join(charts)}</div><p class="key">{_LEGEND}</p>\n'
        f"{rollbacks and f'<h2>Rollbacks</h2><ul>{rollbacks}</ul>'}{_config_tables(runs, names)}</html>\n"
    )


def _config_tables(runs: list[_Run], names: list[str]) -> str:
    configs = [flatten(run.starts[-1]["config"]) if run.starts else {} for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config)
    rows = [[escape(key), *(escape(format_value(config.get(key, ""))) for config in configs)] for key in keys]
    different = [row for row in rows if len(set(row[1:])) > 1 and row[0] != "run.dir"]
    differences = f"<h2>Config differences</h2>{_table(['Key', *names], different)}" if different else ""
    return f"{differences}<details><summary>Every key</summary>{_table(['Key', *names], rows)}</details>"


def _ranking(ranking: Ranking) -> str:
    headers, *rows = ([escape(cell) for cell in row] for row in ranking.rows())
    charts = [
        f"<section><h2>{ranking.title} by {escape(key)}</h2>{_loss_by(key, ranking)}</section>" for key in ranking.swept
    ]
    caveat = ranking.caveat and f"<p>{escape(ranking.caveat)}</p>"
    return f'<h2>Ranking</h2>{_table(headers, rows)}{caveat}<div class="charts">{"".join(charts)}</div><h2>Runs</h2>'


def _loss_by(key: str, ranking: Ranking) -> str:
    """The values are evenly spaced. A line joins the runs that differ in nothing else."""
    values = [entry.config.get(key, "") for entry in ranking.entries]
    ordered = sorted(values, key=lambda value: value if isinstance(value, int | float) else math.inf)
    labels, points = list(dict.fromkeys(map(format_value, ordered))), defaultdict(list)
    for entry, value in zip(ranking.entries, values, strict=True):
        others = " ".join(f"{other}={format_value(entry.config.get(other))}" for other in ranking.swept if other != key)
        if (loss := ranking.loss(entry)) is not None:
            points[others].append((labels.index(format_value(value)) + 1, loss))
    lines = [Line(name, colour, sorted(points[name])) for name, colour in zip(points, cycle(_COLOURS))]
    legend = " ".join(f"{_swatch(line.colour)} {escape(line.label)}" for line in lines if line.label)
    return chart(lines, [], len(labels) + 1, labels=labels) + f'<p class="key">{legend}</p>'


def _swatch(colour: str) -> str:
    return f'<span style="color: {colour}">&#9632;</span>'


def _table(headers: list[str], rows: Iterable[list[str]]) -> str:
    """Return an HTML table. The cells must already be escaped."""
    body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
    return f'<div class="scroll"><table><tr><th>{"</th><th>".join(headers)}</th></tr>{body}</table></div>'


def _points(lines: list[dict[str, Any]], key: str) -> list[Point]:
    points = ((line["step"], line.get(key)) for line in lines)
    return [(step, value) for step, value in points if isinstance(value, int | float) and math.isfinite(value)]


def _split_at_gaps(lines: list[dict[str, Any]], key: str) -> list[list[Point]]:
    """Split the abandoned steps into one segment per resume or rollback, where the steps go back or jump ahead."""
    segments: list[list[Point]] = []
    points = _points(lines, key)
    gaps = [after[0] - before[0] for before, after in pairwise(points)]
    usual_gap = statistics.mode(gaps or [1])
    for gap, point in zip([0, *gaps], points, strict=False):
        if not 0 < gap <= usual_gap:
            segments.append([])
        segments[-1].append(point)
    return segments
