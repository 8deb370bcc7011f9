"""What one entry of `data.path` stands for: binidx pairs, or text files."""

import glob
from dataclasses import dataclass
from pathlib import Path

from llmtrain.console import counted, warn
from llmtrain.data.binidx import pair_of
from llmtrain.data.documents import JSON_ENDINGS, TEXT_ENDINGS, ending
from llmtrain.errors import InputError, did_you_mean

_BINIDX_ENDINGS = (".bin", ".idx")
_UNREADABLE_ENDINGS = (".parquet", ".arrow", ".csv", ".tsv", ".zip", ".tar", ".bz2", ".xz", ".npy")


@dataclass(frozen=True)
class SourceFiles:
    name: str
    files: list[Path]
    """In order of name; for binidx, each pair's `.bin`. Empty for the embedded corpus."""
    is_text: bool


def find_source(name: str, data_format: str, key: str) -> SourceFiles:
    """The files of a file, binidx prefix, glob or folder. `key` is the config key that named it."""
    files = _expand(name, data_format, key)
    pairs = sorted({pair_of(file)[0] for file in files if file.suffix in _BINIDX_ENDINGS})
    texts = [file for file in files if file.suffix not in _BINIDX_ENDINGS]
    if data_format == "auto" and pairs and texts:
        raise InputError(f"{key}={name} holds both binidx pairs and text files. Choose with data=binidx or data=jsonl.")
    is_text = data_format in ("jsonl", "sft") or (data_format == "auto" and not pairs)
    if not (texts if is_text else pairs):
        found, remedy = ("text", "data=jsonl") if texts else ("binidx", "data=binidx")
        raise InputError(f"{key}={name} is {found}, which data={data_format} does not read. Use {remedy}.")
    for file in texts if is_text else []:
        if ending(file) in _UNREADABLE_ENDINGS:
            raise InputError(f"{file}: {ending(file)} files are not supported. Convert it to jsonl, text or binidx.")
    return SourceFiles(name, texts if is_text else pairs, is_text)


def _expand(name: str, data_format: str, key: str) -> list[Path]:
    path = Path(name).expanduser()
    # A prefix may share its name with the text or the folder that it was made from.
    if data_format == "binidx" or not path.exists():
        # Megatron, NeoX and json2binidx append to the prefix that they are given.
        for prefix in (path, f"{path}_text_document"):
            if any(file.is_file() for file in pair_of(prefix)):
                return [pair_of(prefix)[0]]
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        siblings = [str(other) for other in path.parent.glob("*")]
        hint = did_you_mean(str(path), siblings) or " Check the path."
        raise InputError(f"{key}={name} does not exist as a file, folder, glob or binidx prefix.{hint}")
    files = [file for match in matches for file in (_data_files_in(match) if match.is_dir() else [match])]
    if not files:
        raise InputError(f"{key}={name} holds no .jsonl, .json, .txt or binidx files. Name other files with a glob.")
    return list(dict.fromkeys(files))


def _data_files_in(folder: Path) -> list[Path]:
    visible = (file for file in folder.rglob("*") if not any(p.startswith(".") for p in file.relative_to(folder).parts))
    files: list[Path] = []
    others: list[Path] = []
    for file in sorted(file for file in visible if not file.is_dir()):
        is_notes = file.name.upper().startswith(("README", "LICENSE", "LICENCE"))
        is_data = ending(file) in (*JSON_ENDINGS, *TEXT_ENDINGS, *_BINIDX_ENDINGS) and not is_notes
        (files if is_data else others).append(file)
    if files and others:
        warn(f"Left out {counted(len(others), 'file')} in {folder}, such as {others[0].name}. A glob takes any file.")
    return files
