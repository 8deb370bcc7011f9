"""Formats sizes, counts and tables as text."""

from collections.abc import Sequence


def format_bytes(count: float) -> str:
    if count >= 2**40:
        return f"{count / 2**40:,.1f} TiB"
    if count >= 2**30:
        return f"{count / 2**30:,.1f} GiB"
    return f"{count / 2**20:,.0f} MiB" if count >= 2**20 else f"{count / 2**10:,.0f} KiB"


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, as in `1 step` or `2,000 steps`."""
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
