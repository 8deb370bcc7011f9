"""Names on the Hugging Face hub, as local folders."""

import re
from pathlib import Path

from llmtrain.errors import InputError, first_line

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FILE_ENDINGS = (".json", ".model", ".txt", ".pt", ".pth", ".bin", ".safetensors", ".jsonl", ".gz", ".zst", ".parquet")


def is_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not name.endswith(_FILE_ENDINGS)


def absolute(name: str) -> str:
    """A path in the one spelling that is the same from any working directory; a hub name as it is."""
    return str(path.resolve()) if name and (path := Path(name).expanduser()).exists() else name


def locate(name: str, patterns: list[str], what: str) -> Path:
    """`name` itself if it is on disk, else the folder of that hub repository with the files that match `patterns`."""
    path = Path(name).expanduser()
    if name and path.exists():
        return path
    if not is_name(name):
        raise InputError(f"The {what} {name} does not exist. Check the path.")

    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        raise InputError(
            f"The {what} {name} is not on disk and could not be fetched from the Hugging Face hub "
            f"({first_line(error)}). Check the name, set HF_TOKEN for a gated repository or HF_ENDPOINT for a mirror, "
            "or give a local path."
        ) from None
