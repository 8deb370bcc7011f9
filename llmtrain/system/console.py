"""Messages for the user. Of many ranks, only the first speaks."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from tqdm import tqdm

from llmtrain.system.rank_info import RankInfo


def say(message: str) -> None:
    if RankInfo.from_environment().rank == 0:
        write(message, sys.stdout)


def warn(message: str) -> None:
    if RankInfo.from_environment().rank == 0:
        write(f"Warning: {message}", sys.stderr)


def write(message: str, stream: TextIO) -> None:
    """Print a line from any rank, above the progress bar if there is one."""
    # A closed terminal or pipe must not end a run.
    with suppress(OSError):
        tqdm.write(message, file=stream)
        stream.flush()


def format_bytes(count: float) -> str:
    if count >= 2**40:
        return f"{count / 2**40:,.1f} TiB"
    if count >= 2**30:
        return f"{count / 2**30:,.1f} GiB"
    return f"{count / 2**20:,.0f} MiB" if count >= 2**20 else f"{count / 2**10:,.0f} KiB"


def counted(count: int, noun: str) -> str:
    """`1 step`, `2,000 steps`, `3 passes`."""
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
