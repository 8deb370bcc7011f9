"""The files behind a source of the `datasets` library.

Only finding them is left to that library. Its JSON reader guesses types, and can change a text that looks like a date.
"""

from contextlib import suppress
from pathlib import Path

from llmtrain import hub
from llmtrain.console import warn
from llmtrain.data.readers.inputs import HubFile, InputFile, size_of
from llmtrain.errors import InputError, first_line
from llmtrain.files import cache_folder, checksum, json_bytes, read_json_object


def is_saved_dataset(folder: Path) -> bool:
    """As `save_to_disk` writes one."""
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def dataset_files(name: str, subset: str | None, split: str) -> list[InputFile]:
    """Of a hub name, a local copy of such a repository, or a saved dataset."""
    folder = Path(name).expanduser()
    if is_saved_dataset(folder):
        return list(_saved_files(folder, split))

    if folder.exists():
        return _listed_files(str(folder), subset, split)

    # A run whose tokens are cached must not need the hub to resume.
    memo = cache_folder() / f"dataset-{checksum(repr((name, subset, split)).encode())}.json"
    if problem := hub.unreachable(name, "dataset"):
        error = _unopened(name, problem)
        try:
            known = read_json_object(memo)
        except InputError:
            raise error from None
        warn(f"The hub does not answer for {name} ({problem}), so its files are taken to be those of last time.")
        return [HubFile(address, size, str(error)) for address, size in known.items()]
    files = _listed_files(name, subset, split)
    with suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_bytes(json_bytes({str(file): size_of(file) for file in files}))
    return files


def _listed_files(name: str, subset: str | None, split: str) -> list[InputFile]:
    import datasets
    from huggingface_hub import HfFileSystem

    datasets.disable_progress_bars()
    try:
        splits = datasets.load_dataset_builder(name, subset).config.data_files or {}
        found = [str(address) for address in splits.get(split, [])]
        files = [HubFile(a, HfFileSystem().size(a)) if a.startswith("hf://") else Path(a) for a in found]
    except Exception as error:  # The library lets its HTTP client's errors through.
        raise _unopened(name, " ".join(str(error).split()[:60]) or first_line(error)) from None
    if not files:
        raise _no_split(name, split, list(map(str, splits)))
    return list(files)


def _saved_files(folder: Path, split: str) -> list[Path]:
    try:
        if (folder / "dataset_dict.json").is_file():
            if split not in (splits := read_json_object(folder / "dataset_dict.json")["splits"]):
                raise _no_split(str(folder), split, splits)
            folder /= split
        return [folder / entry["filename"] for entry in read_json_object(folder / "state.json")["_data_files"]]
    except (KeyError, TypeError):
        raise InputError(f"{folder} is not as `save_to_disk` writes a dataset. Save it again.") from None


def _unopened(name: str, problem: str) -> InputError:
    return InputError(
        f"The dataset {name} could not be opened ({problem}). Check the name or path and data.subset; "
        "set HF_TOKEN for a gated repository or HF_ENDPOINT for a mirror."
    )


def _no_split(name: str, split: str, splits: list[str]) -> InputError:
    return InputError(f"The dataset {name} has no split {split}. Choose with data.split: {', '.join(splits)}.")
