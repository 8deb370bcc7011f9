"""Names on the Hugging Face hub, as local folders."""

import re
from pathlib import Path
from typing import Any

from llmtrain.errors import InputError, first_line

_SECONDS_FOR_AN_ANSWER = 8
_SECONDS_BEFORE_A_BAR = 2
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FILE_ENDINGS = (".json", ".model", ".txt", ".pt", ".pth", ".bin", ".safetensors", ".jsonl", ".gz", ".zst", ".parquet")


def is_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not name.endswith(_FILE_ENDINGS)


def absolute(name: str) -> str:
    """A path in the one spelling that is the same from any working directory; a hub name as it is."""
    return str(path.resolve()) if name and (path := Path(name).expanduser()).exists() else name


def unreachable(name: str, kind: str) -> str | None:
    """Why the hub does not give that repository. Its clients would retry, or wait for an answer, for minutes."""
    from huggingface_hub import HfApi

    try:
        HfApi().repo_info(name, repo_type=kind, timeout=_SECONDS_FOR_AN_ANSWER)
    except Exception as error:  # The client lets its HTTP library's errors through.
        return first_line(error)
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
