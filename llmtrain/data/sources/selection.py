"""Selects the files of a folder or glob that belong to the corpus. A warning names every file that is left out."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path, PurePath
from typing import TypeVar

from llmtrain.config.data import DataConfig
from llmtrain.data.memos import Memo
from llmtrain.data.readers.decoding import open_decompressed
from llmtrain.data.readers.inputs import HubFile, InputFile, ending, file_stamp, uncompressed
from llmtrain.errors import InputError
from llmtrain.system.console import format_count, logger

File = TypeVar("File", bound=InputFile)

_PROSE = r"(\.(md|markdown|txt|text|rst|html|pdf))?"
_DOCUMENTATION_NAME = re.compile(
    # Words that could also name a corpus count only in capitals.
    rf"(?:(README|LICEN[CS]E|COPYING|CHANGELOG)([-_. ](?!(?i:corpus|data))[-\w ]+(\.\d)?)?|AUTHORS|CHANGES|HISTORY|NEWS"
    rf"|NOTICES?|CREDITS|CONTRIBUTORS|COPYRIGHT|MANIFEST|SECURITY|TERMS|TODO|VERSION|LICENSES)(?i:{_PROSE})"
    r"|(?i:"
    r"(read_?me([-_.][a-z]{2}([-_][a-z]{2})?)?|licen[cs]e|copying|change[-_]?log|release[-_]?notes|citation|contributing"
    rf"|code[-_]of[-_]conduct|terms[-_]of[-_]use|data(set)?[-_]?(card|sheet)|manifest){_PROSE}"
    r"|change[-_]?log[-_.]v?[\d.]+(md|rst|txt)|changes\.txt|(changes|history|notice|authors|checksums?|dataset)\.(md|rst)"
    r"|citation\.(bib|cff)"
    r"|(.*[-_.])?((md5|sha\d*|b[23])(sums?)|check_?sums?)(\.(txt|json|csv|tsv|md5|sha\d*))?|(hashes|md5|sha\d{1,3})(\.txt)?"
    r"|.*\.(md5|sha\d{1,3}|sfv|sig)(\.txt)?"
    r"|(dataset[-_](infos?|dict|metadata)|datapackage|croissant|meta|metadata|manifest|state|stats|statistics)\.json"
    r"|(manifest|metadata)\.(csv|tsv))"
)
_TRAINING = {"train", "training", "trainset"}
_SURELY_HELD_OUT = {"val", "validation", "heldout", "holdout", "valset", "devset", "testset"}
_HELD_OUT = _SURELY_HELD_OUT | {"valid", "dev", "test", "testing", "eval", "evaluation"}
_FILLERS = {"data", "dataset", "set", "split", "part", "shard", "chunk", "of"}


def leave_out(files: Sequence[File], is_unwanted: Callable[[File], object], reason: str) -> list[File]:
    unwanted = dict.fromkeys(filter(is_unwanted, files))
    if unwanted:
        names = ", ".join(map(str, list(unwanted)[:5])) + " and others" * (len(unwanted) > 5)
        logger.warning(f"Left out {format_count(len(unwanted), 'file')} {reason}: {names}.")
    return [file for file in files if file not in unwanted]


def is_documentation(file: InputFile) -> bool:
    """Return whether a file describes the dataset, as a README, a licence or a list of checksums does."""
    return bool(_DOCUMENTATION_NAME.fullmatch(uncompressed(file.name)))


def find_held_out(files: Sequence[Path], folder: PurePath) -> set[Path]:
    """Return the files of a validation or test split that lie beside other data (but not `the_acid_test.txt`)."""
    parts = {file: _words(file.relative_to(folder)) for file in files}
    words = {file: [word for part in parts[file] for word in part] for file in files}
    # The deepest name decides, as in `training_data/val.jsonl`.
    deciding = {
        file: next((part for part in reversed(parts[file]) if (_HELD_OUT | _TRAINING) & set(part)), [])
        for file in files
    }
    suspects = {file for file in files if deciding[file] and not _TRAINING & set(deciding[file])}
    others = [file for file in files if file not in suspects]
    has_training = any(_TRAINING & set(words[file]) for file in others)
    unsplit = {file: tuple(word for word in words[file] if word not in _HELD_OUT | _TRAINING) for file in files}
    base_names = {unsplit[file] for file in others}

    def is_held_out(file: Path) -> bool:
        names_only_a_split = [bool(part) and set(part) <= _HELD_OUT for part in parts[file]]
        holds_records = ending(file) not in (".txt", ".text", ".md")
        if names_only_a_split[0] or not unsplit[file] or unsplit[file] in base_names:
            return True
        if _TRAINING & set(words[file]):
            return any(names_only_a_split)
        if has_training:
            return holds_records or any(names_only_a_split) or deciding[file][0] in _HELD_OUT
        return holds_records and deciding[file][-1] in _SURELY_HELD_OUT

    return set(filter(is_held_out, suspects)) if others else set()


def _words(path: PurePath) -> list[list[str]]:
    """Split each folder's name and the file's name into words, dropping numbers, hashes and extensions."""
    names = [*path.parts[:-1], PurePath(uncompressed(path.name)).stem]
    spaced = (re.sub(r"(?<=[a-z])(?=[A-Z])|\b[0-9a-f]{16,}\b", " ", name).lower() for name in names)
    joined = (re.sub(r"(held|hold)[-_ ]out", r"\1out", name) for name in spaced)
    return [[word for word in re.findall(r"[^\W\d_]+", name) if word not in _FILLERS] for name in joined]


def aliases(file: InputFile) -> set[object]:
    """Return identifiers that a file shares with every link to it and with its compressed copy."""
    if isinstance(file, HubFile):
        return {uncompressed(file.address)}
    names: set[object] = {uncompressed(str(one)) for one in (file.resolve(), file.parent.resolve() / file.name)}
    status = file.stat() if file.exists() else None
    return names | ({(status.st_dev, status.st_ino)} if status and status.st_ino else set())


def without_copies(files: Sequence[File], config: DataConfig) -> list[File]:
    """Drop the links and compressed copies that duplicate another file. An uncompressed file is kept in preference."""
    kept: dict[object, File] = {}
    copies = set()
    for file in sorted(files, key=lambda file: uncompressed(file.name) != file.name):
        names = aliases(file)
        if original := next((kept[name] for name in names if name in kept), None):
            if not _has_same_content(original, file, config):
                raise InputError(
                    f"{file} looks like a compressed copy of {original}, but its content differs. Remove one of them, "
                    "rename one to read both, or name the one that you want."
                )
            copies.add(file)
        kept |= dict.fromkeys(names, original or file)
    return leave_out(files, copies.__contains__, "with the same content as another")


def _has_same_content(one: InputFile, other: InputFile, config: DataConfig) -> bool:
    def blocks(file: InputFile) -> Iterator[bytes]:
        with open_decompressed(file) as (stream, _):
            yield from iter(lambda: stream.read(1 << 20), b"")

    memo = Memo(config, "same content", file_stamp(one), file_stamp(other))
    return memo.get(lambda: all(first == second for first, second in zip_longest(blocks(one), blocks(other))))
