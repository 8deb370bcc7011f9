"""Messages for the user, through `logging`. They appear above the progress bar, if there is one."""

import logging
import sys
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
logger.propagate = False
