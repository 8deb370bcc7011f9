"""A finished job's summary, for the terminal and as one HTML page. The page has no script, and loads nothing."""

from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

from llmtrain.cleaning.job import REMOVED
from llmtrain.data.sources.cleaned import format_origin
from llmtrain.system.console import format_count, table

SUMMARY_VERSION = 1
BROKEN_LOG = f"{REMOVED}/broken.log"
_TERMINAL_SAMPLE_LENGTH, _LISTED = 70, 20
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1000px; margin: 1.5em auto; padding: 0 1.2em; overflow-wrap: anywhere }
h1 { font-size: 1.4em } h2 { font-size: 1.15em; margin-top: 1.6em } summary { cursor: pointer; margin: .5em 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
.scroll { overflow-x: auto }
th, td { text-align: right; padding: .2em .7em; border-bottom: 1px solid #8884 } tr > :first-child { text-align: left }
pre { white-space: pre-wrap; background: #8882; margin: .2em 0 1em; padding: .6em; max-height: 12em; overflow: auto }
.origin { opacity: .75; margin: 0 } .broken { color: #d33 }
"""

Summary = dict[str, Any]


def text(summary: Summary) -> str:
    lines = [table(_rows(summary)), ""] if summary["stages"] else []
    for name, stage in summary["stages"].items():
        for reason, count in list(stage["reasons"].items())[:_LISTED]:
            sample = stage["samples"][reason][0]
            start = sample["text"][:_TERMINAL_SAMPLE_LENGTH]
            lines.append(f"{name}: {reason} ({count:,}), such as {format_origin(sample['origin'])}")
            # repr keeps a document's control characters from affecting the terminal.
            lines.append(f"    {start!r}{' ...' * (start != sample['text'])}")
    return "\n".join([*lines, *notes(summary), headline(summary)])


def headline(summary: Summary) -> str:
    return (
        f"Kept {summary['documents_out']:,} of {format_count(summary['documents_in'], 'document')} from "
        f"{format_count(summary['files'], 'file')}, in {format_count(summary['shards'], 'shard')}."
    )


def notes(summary: Summary) -> list[str]:
    counts = dict(summary["notes"])
    replaced = counts.pop("surrogates", 0)
    lines = [f"Replaced lone surrogates by U+FFFD in {format_count(replaced, 'document')}."] if replaced else []
    if masking := summary["stages"].get("masking"):
        lines.append(f"Masked addresses in {format_count(masking['documents_changed'], 'document')}.")
    return lines + [f"{note}." for note in counts][:_LISTED]


def problems(summary: Summary) -> list[str]:
    """Return a line for each broken file."""
    return [
        entry["failure"] or f"{entry['first']} Left out {format_count(entry['records'], 'record')} of this file."
        for entry in summary["broken"]
    ]


def page(output: Path, summary: Summary) -> str:
    title = escape(f"Cleaning report: {output.name}")
    head, *rows = _rows(summary)
    options = ", ".join(f"{key}: {value}" for key, value in summary["options"].items() if value not in (None, []))
    parts = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        *(f"<p>{escape(line)}</p>" for line in (headline(summary), *notes(summary))),
        f'<div class="scroll"><table>{_row(head, "th")}{"".join(_row(row, "td") for row in rows)}</table></div>',
        f'<p class="origin">Bytes are those of the text, in UTF-8. The options were {escape(options)}.</p>',
        *(["<h2>Broken input</h2>", f"<p>{BROKEN_LOG} lists every problem.</p>"] if summary["broken"] else []),
        *(f'<p class="broken">{escape(line)}</p>' for line in problems(summary)),
        *(part for name, stage in summary["stages"].items() if stage["reasons"] for part in _samples(name, stage)),
    ]
    return "\n".join([*parts, "</html>\n"])


def _rows(summary: Summary) -> list[list[str]]:
    rows = [["Stage", "Documents in", "Documents out", "Removed", "Bytes in", "Bytes out"]]
    for name, stage in summary["stages"].items():
        counts = [f"{stage[key]:,}" for key in ("documents_in", "documents_out", "bytes_in", "bytes_out")]
        removed = stage["documents_in"] - stage["documents_out"]
        rows.append([name, *counts[:2], f"{removed:,} ({removed / max(stage['documents_in'], 1):.1%})", *counts[2:]])
    return rows


def _row(cells: Sequence[str], tag: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"


def _samples(name: str, stage: dict[str, Any]) -> Iterator[str]:
    yield f"<h2>Removed by {name}</h2><p>All of these documents are in {REMOVED}/{name}/.</p>"
    for reason, count in stage["reasons"].items():
        yield f"<details open><summary><b>{escape(reason)}</b>: {format_count(count, 'document')}</summary>"
        for sample in stage["samples"][reason]:
            caption = ": ".join(filter(None, [format_origin(sample["origin"]), sample["detail"]]))
            yield f'<p class="origin">{escape(caption)}</p><pre dir="auto">{escape(sample["text"])}</pre>'
        yield "</details>"
