"""Finds the files of a Hugging Face dataset.

The `datasets` library only lists the files. Its JSON reader guesses types, and can alter a text that looks like a date.
"""

import re
from pathlib import Path
from typing import Any

from llmtrain.config.data import DataConfig
from llmtrain.data.memos import Memo
from llmtrain.data.readers.inputs import HubFile, InputFile
from llmtrain.errors import InputError, first_line
from llmtrain.storage import hub
from llmtrain.storage.files import read_json_object
from llmtrain.system.console import logger

_HASH = re.compile("[0-9a-f]{40,64}")


def is_saved_dataset(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote this folder."""
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def is_commit(revision: str) -> bool:
    return bool(_HASH.fullmatch(revision))


def pinned_commit(name: str, config: DataConfig) -> str:
    """Return the commit that `data.revisions` names, or else the dataset's newest commit."""
    if is_commit(revision := config.revisions.get(name, "")):
        return revision
    memo = Memo(config, "commit", name, revision)
    try:
        memo.write(commit := hub.resolve_commit(name, "dataset", revision or None))
    except InputError as error:
        if not (commit := memo.read()):
            raise _cannot_open(name, str(error)) from None
        logger.warning(f"The hub does not answer for {name} ({error}), so the last known commit is used.")
    return commit


def dataset_files(name: str, config: DataConfig, split: str) -> list[InputFile]:
    """Return a split's files. `name` is a hub dataset, a local copy of such a repository, or a saved dataset."""
    folder = Path(name).expanduser()
    if is_saved_dataset(folder):
        return list(_saved_files(folder, split))
    if folder.exists():
        listed = _listed_files(str(folder), config.subset, split, None)
    else:
        # A commit never changes, so a run whose tokens are cached resumes without the hub.
        commit = pinned_commit(name, config)
        memo = Memo(config, "files", name, commit, config.subset, split)
        listed = memo.get(lambda: _listed_files(name, config.subset, split, commit))
    return [Path(entry) if isinstance(entry, str) else HubFile(*entry) for entry in listed]


def _listed_files(name: str, subset: str | None, split: str, commit: str | None) -> list[Any]:
    import datasets

    datasets.disable_progress_bars()
    try:
        if commit:
            hub.resolve_commit(name, "dataset", commit)  # Gives up quickly if nothing answers.
        with hub.retrying():
            splits = datasets.load_dataset_builder(name, subset, revision=commit).config.data_files or {}
            files = [_listing_entry(str(file)) for file in splits.get(split, [])]
    except Exception as error:  # The library lets its HTTP client's errors through.
        raise _cannot_open(name, " ".join(str(error).split()[:60]) or first_line(error)) from None
    if not files:
        raise _no_split_error(name, split, list(map(str, splits)))
    return files


def _listing_entry(address: str) -> str | tuple[str, int, str]:
    """Return a local path as it is, and a file on the hub as the fields of a `HubFile`."""
    from huggingface_hub import HfFileSystem

    if not address.startswith("hf://"):
        return address
    entry = HfFileSystem().info(address)
    content = entry["lfs"]["sha256"] if entry.get("lfs") else entry.get("blob_id")
    return address, entry["size"], f"{content}-{entry['size']}" if _HASH.fullmatch(content or "") else address


def _saved_files(folder: Path, split: str) -> list[Path]:
    try:
        if (folder / "dataset_dict.json").is_file():
            if split not in (splits := read_json_object(folder / "dataset_dict.json")["splits"]):
                raise _no_split_error(str(folder), split, splits)
            folder /= split
        return [folder / entry["filename"] for entry in read_json_object(folder / "state.json")["_data_files"]]
    except (KeyError, TypeError):
        raise InputError(f"{folder} is not in the format that `save_to_disk` writes. Save it again.") from None


def _cannot_open(name: str, problem: str) -> InputError:
    return InputError(
        f"The dataset {name} could not be opened ({problem}). Check the name or path, data.subset and data.revisions; "
        "set HF_TOKEN for a gated repository or HF_ENDPOINT for a mirror."
    )


def _no_split_error(name: str, split: str, splits: list[str]) -> InputError:
    return InputError(f"The dataset {name} has no split {split}. Choose with data.split: {', '.join(splits)}.")
