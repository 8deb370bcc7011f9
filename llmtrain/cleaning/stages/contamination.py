"""Finds the documents that share 13 consecutive words with a benchmark's record.

datatrove's indexer needs lighteval, and its filter holds the index in every worker's memory. This one is memory-mapped.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np
import regex
import xxhash

from llmtrain.cleaning.job import Job
from llmtrain.cleaning.records import UNITS, Record, Removal
from llmtrain.config.data import DataConfig
from llmtrain.data.readers.chunks import JSON_ENDINGS, read_chunks
from llmtrain.data.readers.decoding import read_text
from llmtrain.data.readers.documents import Document
from llmtrain.data.readers.inputs import InputFile, ending
from llmtrain.data.readers.json_records import BadRecord, Scanner
from llmtrain.errors import InputError
from llmtrain.system.console import format_count, logger

WORDS = 13
_JOINED_FIELDS, _JOINT = 3, 120
_WINDOW, _OVERLAP = 1 << 20, 1 << 12

# Where words have no spaces between them, characters are counted, in sixths of a word.
_WHOLE = 6
_KANA = [*range(0x3041, 0x3100)]
_THAI_LAO_MYANMAR_KHMER = [*range(0x0E00, 0x0F00), *range(0x1000, 0x10A0), *range(0x1780, 0x1800)]
_WEIGHTS = dict.fromkeys(map(chr, _KANA), 3) | dict.fromkeys(map(chr, _THAI_LAO_MYANMAR_KHMER), 2)
_UNSPACED = r"\p{Han}\u3041-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_WORD = regex.compile(rf"(?V1)[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+|[\p{{L}}\p{{N}}\p{{M}}]")
_ASCII_WORD = re.compile("[a-z0-9]+")
_APOSTROPHE = re.compile("['’‘ʼ`\xad\u200b-\u200d]")  # Invisible characters within a word go the same way.
_PUNCTUATION = regex.compile(r"[\p{P}\p{S}]")


def _words(text: str) -> list[str]:
    if text.isascii():
        return _ASCII_WORD.findall(_APOSTROPHE.sub("", text.lower()))
    return _WORD.findall(_APOSTROPHE.sub("", unicodedata.normalize("NFKC", text).casefold()))


def _passages(text: str) -> list[str]:
    """Return every run of 13 words, without case, punctuation or line breaks."""
    words = _words(text)
    if text.isascii() or _WEIGHTS.keys().isdisjoint(words):
        return [" ".join(words[start : start + WORDS]) for start in range(len(words) - WORDS + 1)]
    totals = np.cumsum([0, *(_WEIGHTS.get(word, _WHOLE) for word in words)])
    ends = totals.searchsorted(totals + WORDS * _WHOLE).tolist()
    return [" ".join(words[start:end]) for start, end in enumerate(ends) if end <= len(words)]


def _hashes(passages: Sequence[str]) -> np.ndarray:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, passages)), np.uint64, len(passages))


def _windows(text: str) -> Iterator[str]:
    return (text[start : start + _WINDOW + _OVERLAP] for start in range(0, len(text), _WINDOW))


def _values(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _values(member)
    elif isinstance(value, Document | str) or type(value) in (int, float):
        yield value.text if isinstance(value, Document) else str(value)


def _spellings(record: Any) -> set[str]:
    """Return the ways in which a record's text may turn up in a document."""
    values = list(_values(record))
    parts = [" ".join(_values(value)) for value in record.values()] if isinstance(record, dict) else []
    longest = sorted(parts, key=len)[-_JOINED_FIELDS:]
    texts = {
        *(f"{one[-_JOINT:]} {other[:_JOINT]}" for one, other in permutations(longest, 2)),  # Keys have no order.
        " ".join(values),
        " ".join(value for value in values if len(_words(value[:200])) > 1),  # Without the ids and labels in between.
        " ".join(record) if parts else "",  # The first row of a CSV file that has no header.
    }
    return texts | {_PUNCTUATION.sub(replacement, text) for text in texts for replacement in ("", " ")}


def _records(file: InputFile) -> Iterator[tuple[str, int, Any]]:
    """`--encoding` is the corpus's and does not apply. A benchmark that it garbled would match nothing."""
    try:
        if ending(file) in JSON_ENDINGS:  # Whole, since `read_chunks` skips what is outside a list of records.
            entries = Scanner(str(file), read_text(file, None, int)).values()
            yield from (("line", line, record) for line, record, _ in entries)
        else:
            for chunk in read_chunks(file, DataConfig(), all_columns=True):
                yield from ((chunk.unit, number, record) for number, record in chunk.numbered_records())
    except InputError as error:
        raise InputError(re.sub(r"[^.]*data\.encoding.*", " Save it as UTF-8.", f"--against {error}")) from None


@dataclass(frozen=True)
class BenchmarkIndex:
    files: list[str]
    hashes: np.ndarray
    """Of all the passages, sorted."""
    places: np.ndarray
    """For each hash, its record's file, unit and number."""

    @staticmethod
    def build(files: Sequence[InputFile]) -> "BenchmarkIndex":
        hashes: list[np.ndarray] = []
        places = []
        for index, file in enumerate(files):
            before, short = len(hashes), 0
            for unit, number, record in _records(file):
                if isinstance(record, BadRecord):
                    raise InputError(f"--against {file}, {unit} {number}: {record.reason}")
                found = [_hashes(_passages(part)) for text in _spellings(record) for part in _windows(text)]
                if any(map(len, found)):
                    hashes.append(np.unique(np.concatenate(found)))
                    places.append((index, UNITS.index(unit), number))
                else:
                    short += 1
            if len(hashes) == before:
                raise InputError(f"--against {file} has no record of {WORDS} words or more to look for. Leave it out.")
            if short:
                logger.warning(f"{format_count(short, 'record')} of {file} cannot be found, with under {WORDS} words.")
        owners = np.repeat(np.arange(len(hashes), dtype=np.uint32), list(map(len, hashes)))
        unique, firsts = np.unique(np.concatenate(hashes), return_index=True)
        return BenchmarkIndex(list(map(str, files)), unique, np.array(places, np.uint32)[owners[firsts]])

    def save(self, job: Job) -> None:
        np.save(job.work("benchmarks/hashes.npy"), self.hashes)
        np.save(job.work("benchmarks/places.npy"), self.places)

    @staticmethod
    def load(job: Job) -> "BenchmarkIndex":
        arrays = (np.load(job.work(f"benchmarks/{name}.npy"), mmap_mode="r") for name in ("hashes", "places"))
        return BenchmarkIndex(job.benchmarks, *map(np.asarray, arrays))

    def __call__(self, record: Record) -> Record | Removal:
        for passages in map(_passages, _windows(record.text)):
            hashes = _hashes(passages)
            nearest = self.hashes.searchsorted(hashes).clip(max=len(self.hashes) - 1)
            if len(hits := np.flatnonzero(self.hashes[nearest] == hashes)):
                file, unit, number = self.places[nearest[hits[0]]]
                detail = f'its {UNITS[unit]} {number} also has "{passages[hits[0]]}"'
                return Removal(f"shares {WORDS} words with {self.files[file]}", detail)
        return record
