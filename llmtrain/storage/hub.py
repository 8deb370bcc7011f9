"""Resolves names on the Hugging Face hub to local folders."""

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from llmtrain.errors import InputError, first_line
from llmtrain.system.console import progress_logger
from llmtrain.system.rank_info import RankInfo

_TIMEOUT_SECONDS = 8
_RETRY_SECONDS = (1, 2, 4, 8, 16)
_MAX_WAIT_SECONDS = 300  # The hub counts requests over five minutes.
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.(arrow|bin|csv|gz|jsonl?|model|npy|parquet|pth?|safetensors|tiktoken|tsv|txt|zst)$")


def is_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not _FILE_SUFFIX.search(name)


def absolute(name: str) -> str:
    """Return an existing path as an absolute one, and anything else, such as a hub name, unchanged."""
    return str(path.resolve()) if name and (path := Path(name).expanduser()).exists() else name


@contextmanager
def retrying() -> Iterator[None]:
    """Retry every request that gets status 429 or 5xx. The libraries would take some of those for missing files."""
    from huggingface_hub import get_session

    client: Any = get_session()
    send, failures = client.send, list[Exception]()

    def send_with_retries(request: Any, **options: Any) -> Any:
        waits = iter(_RETRY_SECONDS)
        while not failures:
            response = send(request, **options)
            if response.status_code != 429 and response.status_code < 500:
                return response
            response.close()
            if (backoff := next(waits, None)) is None:
                failures.append(RuntimeError(f"the hub keeps answering with status {response.status_code}"))
                break
            seconds = _seconds_to_wait(response.headers, backoff)
            progress_logger.info(f"The hub answered with status {response.status_code}. Retrying in {seconds:.0f} s.")
            time.sleep(seconds)
        raise failures[0]

    client.send = send_with_retries
    try:
        yield
    finally:
        client.send = send
        if failures:
            raise failures[0]


def _seconds_to_wait(headers: Any, seconds: float) -> float:
    header = headers.get("Retry-After", "")
    if exhausted := re.search(r"\br=0; *t=(\d+)", headers.get("RateLimit", "")):
        header = header or exhausted[1]
    with suppress(ValueError):
        seconds = int(header) if header.isdecimal() else parsedate_to_datetime(header).timestamp() - time.time()
    return min(max(seconds, 0), _MAX_WAIT_SECONDS)


def resolve_commit(name: str, kind: str, revision: str | None = None) -> str:
    """Return the commit of a branch or tag. The timeout is short, as the hub's clients would wait for minutes."""
    from huggingface_hub import HfApi

    try:
        with retrying():
            return str(HfApi().repo_info(name, repo_type=kind, revision=revision, timeout=_TIMEOUT_SECONDS).sha)
    except Exception as error:  # The client lets its HTTP library's errors through.
        raise InputError(first_line(error)) from None


def locate(name: str, patterns: list[str], what: str) -> Path:
    """Return `name` if it is on disk. Otherwise download that repository's files that match `patterns`."""
    path = Path(name).expanduser()
    if name and path.exists():
        return path
    if not is_name(name):
        raise InputError(f"The {what} {name} does not exist. Check the path.")

    commit, problem = None, None
    try:
        commit = resolve_commit(name, "model")
    except InputError as error:
        problem = str(error)
    try:
        return _download(name, patterns, commit)
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        raise InputError(
            f"The {what} {name} is not on disk and could not be fetched from the Hugging Face hub "
            f"({problem or first_line(error)}). Check the name, set HF_TOKEN for a gated repository or "
            "HF_ENDPOINT for a mirror, or give a local path."
        ) from None


def _download(name: str, patterns: list[str], commit: str | None) -> Path:
    """`commit` is None when the hub is unreachable, and then only the cache is used."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    show_bars = RankInfo.from_environment().rank == 0
    with suppress(FileNotFoundError):  # The hub would also draw bars for files that are already cached.
        snapshot_download(name, revision=commit, allow_patterns=patterns, local_files_only=True)
        show_bars = False
    with ExitStack() as stack:
        if not (show_bars or are_progress_bars_disabled()):
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        return Path(snapshot_download(name, allow_patterns=patterns, local_files_only=commit is None))
