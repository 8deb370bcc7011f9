"""Names on the Hugging Face hub, as local folders."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from llmtrain.errors import InputError, first_line
from llmtrain.system.log import progress_logger

_SECONDS_FOR_AN_ANSWER = 8
_SECONDS_BEFORE_A_BAR = 2
_RETRY_SECONDS = (1, 2, 4, 8, 16)
_LONGEST_WAIT = 300  # The hub counts requests over five minutes.
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FILE_ENDINGS: tuple[str, ...] = (
    ".json",
    ".model",
    ".txt",
    ".pt",
    ".pth",
    ".bin",
    ".safetensors",
    ".jsonl",
    ".gz",
    ".zst",
    ".parquet",
)
_FILE_ENDINGS += (".csv", ".tsv", ".npy", ".arrow", ".tiktoken")


def is_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not name.endswith(_FILE_ENDINGS)


def absolute(name: str) -> str:
    """A path in the one spelling that is the same from any working directory; a hub name as it is."""
    return str(path.resolve()) if name and (path := Path(name).expanduser()).exists() else name


@contextmanager
def retrying() -> Iterator[None]:
    """Within it, each request that the hub answers with 429 or 5xx is sent again.

    This is done beneath the libraries, which retry only some requests and take other failures for a missing file.
    """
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
            if (usual := next(waits, None)) is None:
                failures.append(RuntimeError(f"the hub keeps answering with status {response.status_code}"))
            else:
                seconds = _seconds_to_wait(response.headers, usual)
                progress_logger.info(
                    f"The hub answered with status {response.status_code}. Retrying in {seconds:.0f} s."
                )
                time.sleep(seconds)
        raise failures[0]

    client.send = send_with_retries
    try:
        yield
    finally:
        client.send = send
        if failures:
            raise failures[0]


def _seconds_to_wait(headers: Any, usual: float) -> float:
    asked = headers.get("Retry-After", "")
    if used_up := re.search(r"\br=0; *t=(\d+)", headers.get("RateLimit", "")):
        asked = asked or used_up[1]
    with suppress(ValueError):
        usual = int(asked) if asked.isdecimal() else parsedate_to_datetime(asked).timestamp() - time.time()
    return min(max(usual, 0), _LONGEST_WAIT)


def commit_of(name: str, kind: str, revision: str | None = None) -> str:
    """The commit that a branch or tag stands at. Where nothing answers, the hub's clients would wait for minutes."""
    from huggingface_hub import HfApi

    try:
        with retrying():
            return str(HfApi().repo_info(name, repo_type=kind, revision=revision, timeout=_SECONDS_FOR_AN_ANSWER).sha)
    except Exception as error:  # The client lets its HTTP library's errors through.
        raise InputError(first_line(error)) from None


def unreachable(name: str, kind: str) -> str | None:
    """Why the hub does not give that repository."""
    try:
        commit_of(name, kind)
    except InputError as error:
        return str(error)
    return None


def locate(name: str, patterns: list[str], what: str) -> Path:
    """`name` itself if it is on disk, else the folder of that hub repository with the files that match `patterns`."""
    path = Path(name).expanduser()
    if name and path.exists():
        return path
    if not is_name(name):
        raise InputError(f"The {what} {name} does not exist. Check the path.")

    problem = unreachable(name, "model")
    try:  # Without the hub, an earlier download will do.
        return _download(name, patterns, cached_only=problem is not None)
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        raise InputError(
            f"The {what} {name} is not on disk and could not be fetched from the Hugging Face hub "
            f"({problem or first_line(error)}). Check the name, set HF_TOKEN for a gated repository or "
            "HF_ENDPOINT for a mirror, or give a local path."
        ) from None


def _download(name: str, patterns: list[str], cached_only: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        """Without the delay, every rank draws a bar for files that are already in the cache."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options, delay=_SECONDS_BEFORE_A_BAR)

        def refresh(self, *args: Any, **options: Any) -> None:
            if not self.disable and self.format_dict["elapsed"] >= self.delay:  # tqdm's own ignores the delay.
                super().refresh(*args, **options)

    return Path(snapshot_download(name, allow_patterns=patterns, local_files_only=cached_only, tqdm_class=LateBar))
