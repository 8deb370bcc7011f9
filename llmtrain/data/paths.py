"""What one entry of `data.path` stands for: binidx pairs, or files of text."""

import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from llmtrain import hub, plugins
from llmtrain.console import counted, warn
from llmtrain.data import sidecar
from llmtrain.data.binidx import BinIdx, pair_of
from llmtrain.data.readers.chunks import JSON_ENDINGS, TEXT_ENDINGS
from llmtrain.data.readers.hub_datasets import dataset_files, is_saved_dataset
from llmtrain.data.readers.inputs import InputFile, ending, unreadable
from llmtrain.data.readers.tables import TABLE_ENDINGS
from llmtrain.data.sidecar import SKIPPED_ENDING
from llmtrain.errors import InputError, did_you_mean

_BINIDX_ENDINGS = (".bin", ".idx")
_UNREADABLE_ENDINGS = (".csv", ".tsv", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".npy")
_HELD_OUT_SPLITS = {"test", "val", "valid", "validation", "dev"}
_SHARD = re.compile(r"(?P<prefix>.*)-(?P<task>\d{5})-of-(?P<tasks>\d{5})\.bin")


@dataclass(frozen=True)
class SourceFiles:
    name: str
    files: list[InputFile]
    """In order of name; for binidx, each pair's `.bin`. Empty for the embedded corpus."""
    is_text: bool

    @cached_property
    def shards(self) -> list[BinIdx]:
        return [] if self.is_text else [BinIdx(str(file)) for file in self.files]

    @cached_property
    def sidecars(self) -> list[tuple[Path, sidecar.Sidecar]]:
        return [(shard.bin_path, one) for shard in self.shards if (one := sidecar.Sidecar.of(shard))]

    @cached_property
    def tokenizers(self) -> dict[sidecar.TokenizerRecord, Path]:
        """Those that the shards were prepared with, each with one such shard."""
        first_of_set: dict[Path, tuple[Path, str]] = {}
        for path, one in self.sidecars:
            if one.whole and (named := _SHARD.fullmatch(path.name)):
                other, whole = first_of_set.setdefault(path.with_name(named["prefix"]), (path, one.whole))
                if whole != one.whole:
                    raise InputError(
                        f"{other} and {path} were prepared from different lists of files or with different options, so "
                        "documents may be missing or doubled. Run every --shard again, with --overwrite."
                    )
        return {one.tokenizer: path for path, one in self.sidecars}


def shard_prefix(prefix: Path, task: int, tasks: int) -> Path:
    return prefix.with_name(f"{prefix.name}-{task:05}-of-{tasks:05}")


def looks_like_a_dataset(name: str) -> bool:
    """`owner/name`, where there is no folder `owner`."""
    return hub.is_name(name) and "/" in name and not Path(name).parent.exists()


def find_source(name: str, data_format: str, key: str, subset: str | None = None, split: str = "train") -> SourceFiles:
    """The files of a file, binidx prefix, glob, folder or dataset. `key` is the config key that named it."""
    path = Path(name).expanduser()
    is_dataset = data_format == "hf" and (path.is_dir() or not (path.exists() or glob.has_magic(name)))
    if is_dataset or is_saved_dataset(path) or (data_format == "sft" and looks_like_a_dataset(name)):
        return _text_source(name, dataset_files(name, subset, split))
    files = _expand(name, data_format, key)
    pairs = sorted({pair_of(file)[0] for file in files if file.suffix in _BINIDX_ENDINGS})
    texts = [file for file in files if file.suffix not in _BINIDX_ENDINGS]
    if data_format == "auto" and pairs and texts:
        raise InputError(f"{key}={name} holds both binidx pairs and text files. Choose with data=binidx or data=jsonl.")
    is_text = data_format != "binidx" and not (data_format == "auto" and pairs)
    if not (texts if is_text else pairs):
        found, remedy = ("text", "data=jsonl") if texts else ("binidx", "data=binidx")
        raise InputError(f"{key}={name} is {found}, which data={data_format} does not read. Use {remedy}.")
    if not is_text and not glob.has_magic(name):
        _refuse_missing_shards(pairs)
    return _text_source(name, [*texts]) if is_text else SourceFiles(name, [*pairs], is_text=False)


def _text_source(name: str, files: list[InputFile]) -> SourceFiles:
    for file in files:
        if ending(file) in _UNREADABLE_ENDINGS and ending(file) not in plugins.formats():
            raise InputError(f"{file}: {ending(file)} files are not supported. Convert it to jsonl, Parquet or text.")
    return SourceFiles(name, files, is_text=True)


def _expand(name: str, data_format: str, key: str) -> list[Path]:
    path = Path(name).expanduser()
    # A prefix may share its name with the text or the folder that it was made from.
    if data_format == "binidx" or not path.exists():
        shards = sorted(path.parent.glob(f"{glob.escape(path.name)}-?????-of-?????.bin"))
        # Megatron, NeoX and json2binidx append to the prefix that they are given.
        for prefix in (path, f"{path}_text_document"):
            if any(file.is_file() for file in pair_of(prefix)):
                if shards:
                    raise InputError(f"{key}={name} could be {prefix}.bin or shards such as {shards[0]}. Remove one.")
                return [pair_of(prefix)[0]]
        if shards:
            return shards
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        siblings = [str(other) for other in path.parent.glob("*")]
        hint = did_you_mean(str(path), siblings) or " Check the path."
        raise InputError(f"{key}={name} does not exist as a file, folder, glob or binidx prefix.{hint}")
    files = [file for match in matches for file in (_data_files_in(match) if match.is_dir() else [match])]
    files = [file for file in dict.fromkeys(files) if not _describes_a_pair(file)]
    if not files:
        raise InputError(f"{key}={name} holds no jsonl, JSON, text, Parquet or binidx files. Name others with a glob.")
    return files


def _describes_a_pair(file: Path) -> bool:
    endings = (end for end in (sidecar.ENDING, SKIPPED_ENDING) if file.name.endswith(end))
    return any(file.with_name(f"{file.name.removesuffix(end)}.bin").exists() for end in endings)


def _refuse_missing_shards(files: list[Path]) -> None:
    """A task of a job array that failed must not go unnoticed."""
    there = set(files)
    sets = {(file.with_name(m["prefix"]), int(m["tasks"])) for file in files if (m := _SHARD.fullmatch(file.name))}
    for prefix, tasks in sets:
        if len({count for other, count in sets if other == prefix}) > 1:
            raise InputError(f"{prefix} has the shards of two different --shard counts. Remove one set.")
        missing = [task for task in range(tasks) if Path(f"{shard_prefix(prefix, task, tasks)}.bin") not in there]
        if missing and any(prefix.parent.glob(f"{glob.escape(prefix.name)}-*{sidecar.ENDING}")):
            raise InputError(
                f"{prefix} lacks {len(missing)} of its {tasks} shards. Run prepare with --shard {missing[0]}/{tasks} "
                "again, or name the shards that you want with a glob."
            )


def _visible_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Links are followed, but not round in a circle."""
    if (real := folder.resolve()) in above:
        return
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError as error:
        raise unreadable(folder, error) from None
    for entry in entries:
        yield from _visible_files(entry, above | {real}) if entry.is_dir() and entry.name != "lost+found" else [entry]


def _data_files_in(folder: Path) -> list[Path]:
    endings = (*JSON_ENDINGS, *TEXT_ENDINGS, *TABLE_ENDINGS, *_BINIDX_ENDINGS, *plugins.formats())
    files: list[Path] = []
    others: list[Path] = []
    for file in sorted(file for file in _visible_files(folder) if not _describes_a_pair(file)):
        is_notes = file.name.upper().startswith(("README", "LICENSE", "LICENCE"))
        (files if ending(file) in endings and not is_notes else others).append(file)
    if files and others:
        warn(f"Left out {counted(len(others), 'file')} in {folder}, such as {others[0].name}. A glob takes any file.")
    _warn_of_splits(folder, files)
    return files


def _warn_of_splits(folder: Path, files: list[Path]) -> None:
    words = {file: set(re.findall("[a-z]+", str(file.relative_to(folder)).lower())) for file in files}
    held_out = [file for file in files if words[file] & _HELD_OUT_SPLITS and "train" not in words[file]]
    if held_out and any("train" in words[file] for file in files):
        warn(
            f"All of {folder} is read as one source, also {held_out[0].relative_to(folder)}, which looks held out. "
            "Name the training files with a glob, or take a dataset's split with data=hf or with prepare's --split."
        )
