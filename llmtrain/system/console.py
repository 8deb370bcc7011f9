"""Messages for the user: the logger, which prints above any progress bar, and sizes, counts and tables as text."""

import logging
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

from tqdm import tqdm

from llmtrain.system.rank_info import RankInfo

logger = logging.getLogger("llmtrain")
"""Information goes to stdout and warnings to stderr, both from rank 0 only. Errors go to stderr from any rank."""
progress_logger = logger.getChild("progress")
"""Goes to stderr from any rank, so that it stays out of a command's JSON output."""

_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_progress = record.name == progress_logger.name
        if is_progress or record.levelno >= logging.ERROR or RankInfo.from_environment().rank == 0:
            stream = sys.stderr if is_progress or record.levelno >= logging.WARNING else sys.stdout
            with suppress(OSError):  # A closed terminal or pipe must not end a run.
                tqdm.write(_PREFIXES.get(record.levelno, "") + record.getMessage(), file=stream)
                stream.flush()


logger.addHandler(_TerminalHandler())
logger.setLevel(logging.INFO)
# transformers imports torchao if that is installed. It warns of kernels that fp8 training does not use, and of a
# deprecation that users cannot act on.
logging.getLogger("torchao").addFilter(lambda record: "Failed to load" not in str(record.msg))
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant()" not in str(record.msg))
logger.propagate = False


def format_bytes(count: float) -> str:
    if count >= 2**40:
        return f"{count / 2**40:,.1f} TiB"
    if count >= 2**30:
        return f"{count / 2**30:,.1f} GiB"
    return f"{count / 2**20:,.0f} MiB" if count >= 2**20 else f"{count / 2**10:,.0f} KiB"


def format_count(count: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def format_stages(stages: Iterable[tuple[int, int]]) -> str:
    """Describe a ramp, given each batch size and its number of steps."""
    return ", then ".join(f"batch {size} for {format_count(steps, 'step')}" for size, steps in stages)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
