"""Resolves one entry of `data.path` to its files, which hold text or token ids."""

import glob
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Literal

from llmtrain.config import plugins
from llmtrain.config.data import DataConfig
from llmtrain.data.binidx.reader import BinIdx, pair_paths
from llmtrain.data.binidx.sidecar import ENDING, SKIPPED_ENDING, Sidecar, TokenizerRecord
from llmtrain.data.binidx.token_arrays import TokenArray
from llmtrain.data.readers.chunks import JSON_ENDINGS, TEXT_ENDINGS, holds_token_ids
from llmtrain.data.readers.delimited import DELIMITED_ENDINGS
from llmtrain.data.readers.inputs import InputFile, ending
from llmtrain.data.readers.tables import TABLE_ENDINGS
from llmtrain.data.sources.cleaned import is_report, refuse_unfinished
from llmtrain.data.sources.hub_datasets import dataset_files, is_saved_dataset
from llmtrain.data.sources.selection import aliases, find_held_out, is_documentation, leave_out, without_copies
from llmtrain.errors import InputError, did_you_mean
from llmtrain.storage import hub
from llmtrain.storage.files import reporting_read_errors

_BINARY_ENDINGS = (".bin", ".idx", ".npy")
_DATA_ENDINGS = (*JSON_ENDINGS, *TEXT_ENDINGS, *TABLE_ENDINGS, *DELIMITED_ENDINGS, *_BINARY_ENDINGS)
_UNREADABLE_ENDINGS = (".zip", ".tar", ".tgz", ".bz2", ".xz", ".npz", ".xlsx", ".pkl", ".pt", *_BINARY_ENDINGS)
_DOCUMENTATION = "describing the data"
_SHARD = re.compile(r"(?P<prefix>.*)-(?P<task>\d{5})-of-(?P<tasks>\d{5})\.bin")


@dataclass(frozen=True)
class SourceFiles:
    name: str
    files: list[InputFile]
    """Sorted by name. A binidx pair is listed by its `.bin`, and the embedded corpus has no files."""
    kind: Literal["text", "records of ids", "binary"] = "text"
    """Fine-tuning examples count as text."""
    dtype: str | None = None

    @property
    def is_text(self) -> bool:
        return self.kind == "text"

    @cached_property
    def shards(self) -> list[BinIdx | TokenArray]:
        paths = [Path(str(file)) for file in self.files if self.kind == "binary"]
        return [BinIdx(path) if _is_indexed(path) else TokenArray(path, self.dtype) for path in paths]

    @cached_property
    def sidecars(self) -> list[tuple[Path, Sidecar]]:
        pairs = (shard for shard in self.shards if isinstance(shard, BinIdx))
        return [(shard.bin_path, one) for shard in pairs if (one := Sidecar.of(shard))]

    @cached_property
    def tokenizers(self) -> dict[TokenizerRecord, Path]:
        """The tokenizers that the shards were prepared with, each mapped to one of its shards."""
        first_of_set: dict[Path, tuple[Path, str]] = {}
        for path, one in self.sidecars:
            if one.whole and (named := _SHARD.fullmatch(path.name)):
                other, whole = first_of_set.setdefault(path.with_name(named["prefix"]), (path, one.whole))
                if whole != one.whole:
                    raise InputError(
                        f"{other} and {path} were prepared from different lists of files or with different options, so "
                        "documents may be missing or repeated. Run every --shard again, with --overwrite."
                    )
        return {one.tokenizer: path for path, one in self.sidecars if one.tokenizer}


def shard_prefix(prefix: Path, task: int, tasks: int) -> Path:
    return prefix.with_name(f"{prefix.name}-{task:05}-of-{tasks:05}")


def looks_like_a_dataset(name: str) -> bool:
    """Return whether `name` has the form `owner/name` while no local folder `owner` exists."""
    return hub.is_name(name) and "/" in name and not Path(name).parent.exists()


def is_on_the_hub(name: str, data_format: str) -> bool:
    is_missing = not (Path(name).expanduser().exists() or glob.has_magic(name))
    return (data_format == "hf" and is_missing) or (data_format == "sft" and looks_like_a_dataset(name))


def is_dataset(name: str, data_format: str) -> bool:
    path = Path(name).expanduser()
    return is_on_the_hub(name, data_format) or (data_format == "hf" and path.is_dir()) or is_saved_dataset(path)


def find_source(
    name: str,
    data_format: str,
    key: str,
    config: DataConfig | None = None,
    split: str = "train",
    *,
    trains: bool = False,
    held_out: Collection[object] = (),
    more_endings: Collection[str] = (),
) -> SourceFiles:
    """Find the files of a file name, binidx prefix, glob, folder or dataset. `key` is the config key that named it.

    With `trains`, files named like a validation or test split are left out. `held_out` has `aliases` to leave out too.
    A folder's files also count as data if they have one of `more_endings`.
    """
    config = replace(config or DataConfig(), format=data_format)  # type: ignore[arg-type]
    files: list[InputFile]
    if is_dataset(name, data_format):
        files = leave_out(dataset_files(name, config, split), is_documentation, _DOCUMENTATION)
    else:
        files = [*_expand(name, data_format, key, trains, more_endings)]
    if held_out:
        names = {file: aliases(file) for file in files}
        unwanted = {alias for own in names.values() if any(one in held_out for one in own) for alias in own}
        files = leave_out(files, lambda file: names[file] & unwanted, "of data.val_path")
        if not files:
            raise InputError(
                f"{key}={name} holds only files of data.val_path, which are never trained on. Name other data for one "
                "of the two, or leave data.val_path out and set data.val_fraction."
            )
    binary = {file for file in files if isinstance(file, Path) and file.suffix.lower() in _BINARY_ENDINGS}
    texts = [file for file in files if file not in binary]
    if data_format == "auto" and binary and texts and not config.dtype:
        raise InputError(f"{key}={name} holds both token ids and text files. Choose with data=binidx or data=jsonl.")
    is_text = data_format != "binidx" and not (data_format == "auto" and binary)
    if not (texts if is_text else binary):
        found, remedy = ("text", "data=jsonl") if texts else ("binidx or an array", "data=binidx")
        raise InputError(f"{key}={name} is {found}, which data={data_format} does not read. Use {remedy}.")
    leave_out(files, lambda file: (file in binary) == is_text, "of token ids" if is_text else "of text")
    if is_text:
        texts = without_copies(texts, config)
        for file in texts:
            if ending(file) in _UNREADABLE_ENDINGS and ending(file) not in plugins.formats():
                raise InputError(f"{file} cannot be read as it is. Unpack it, or convert it to jsonl, Parquet or text.")
        return SourceFiles(name, texts, "records of ids" if holds_token_ids(texts, config) else "text")
    shards = sorted(binary)
    if not glob.has_magic(name):
        _refuse_missing_shards(shards)
    return SourceFiles(name, [*shards], "binary", config.dtype)


def _is_indexed(file: Path) -> bool:
    return file.suffix == ".bin" and any(file.with_suffix(other).exists() for other in (".idx", ENDING))


def _expand(name: str, data_format: str, key: str, trains: bool, more_endings: Collection[str]) -> list[Path]:
    path = Path(name).expanduser()
    # A prefix may share its name with the text or the folder that it was made from.
    if data_format == "binidx" or not path.exists():
        shards = sorted(path.parent.glob(f"{glob.escape(path.name)}-?????-of-?????.bin"))
        # Megatron, NeoX and json2binidx append to the prefix that they are given.
        for prefix in (path, f"{path}_text_document"):
            if any(file.is_file() for file in pair_paths(prefix)):
                if shards:
                    raise InputError(f"{key}={name} could be {prefix}.bin or shards such as {shards[0]}. Remove one.")
                return [pair_paths(prefix)[0]]
        if shards:
            return shards
    if is_report(path):
        raise InputError(f"{key}={name} is the report of `llmtrain clean`, not data. Name its folder instead.")
    if path.exists() and not path.is_dir():
        return [_without_index(path)]
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        siblings = [str(other) for other in path.parent.glob("*")]
        hint = did_you_mean(str(path), siblings) or " Check the path."
        raise InputError(f"{key}={name} does not exist as a file, folder, glob or binidx prefix.{hint}")
    found = (file for match in matches for file in (sorted(_visible_files(match)) if match.is_dir() else [match]))
    files = list(dict.fromkeys(_without_index(file) for file in found if not (_is_sidecar(file) or is_report(file))))
    refuse_unfinished({path, *(file.parent for file in files)})
    # A glob such as `*/README.md` asks for just such files.
    if path.is_dir() or not (all(map(is_documentation, files)) and re.match("[A-Za-z]", path.name)):
        files = leave_out(files, is_documentation, _DOCUMENTATION)
    matched, endings = set(map(_without_index, matches)), (*_DATA_ENDINGS, *more_endings, *plugins.formats())
    files = leave_out(
        files, lambda file: file not in matched and ending(file) not in endings, "of unknown type (use a glob)"
    )
    if trains:
        folder = path if path.is_dir() else Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
        files = leave_out(files, find_held_out(files, folder).__contains__, "named like a validation or test split")
    if not files:
        raise InputError(f"{key}={name} holds no jsonl, JSON, text, CSV, Parquet or token files. Name the files.")
    return files


def _without_index(file: Path) -> Path:
    """Replace an `.idx` by its `.bin`, which stands for the pair."""
    return file.with_suffix(".bin") if file.suffix == ".idx" else file


def _is_sidecar(file: Path) -> bool:
    endings = (end for end in (ENDING, SKIPPED_ENDING) if file.name.endswith(end))
    return any(file.with_name(f"{file.name.removesuffix(end)}.bin").exists() for end in endings)


def _refuse_missing_shards(files: list[Path]) -> None:
    """Refuse an incomplete set of shards, so that a failed task of a job array is noticed."""
    there = set(files)
    sets = {(file.with_name(m["prefix"]), int(m["tasks"])) for file in files if (m := _SHARD.fullmatch(file.name))}
    for prefix, tasks in sets:
        if len({count for other, count in sets if other == prefix}) > 1:
            raise InputError(f"{prefix} has the shards of two different --shard counts. Remove one set.")
        missing = [task for task in range(tasks) if Path(f"{shard_prefix(prefix, task, tasks)}.bin") not in there]
        if missing and any(prefix.parent.glob(f"{glob.escape(prefix.name)}-*{ENDING}")):
            raise InputError(
                f"{prefix} lacks {len(missing)} of its {tasks} shards. Run prepare with --shard {missing[0]}/{tasks} "
                "again, or name the shards that you want with a glob."
            )


def _visible_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files under a folder, except hidden ones. Symbolic links are followed unless they form a cycle."""
    if (real := folder.resolve()) in above:
        return
    with reporting_read_errors(folder):
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    for entry in entries:
        yield from _visible_files(entry, above | {real}) if entry.is_dir() and entry.name != "lost+found" else [entry]
