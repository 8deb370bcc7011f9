"""Exact and near deduplication, on datatrove's signatures and hash buckets.

The buckets give pairs of an earlier and a later document. datatrove would merge all pairs into clusters unchecked, and
so join unlike documents by chance or through a chain of similar ones. Here a document goes only if it is similar to an
earlier one that stays.
"""

import os
from array import array
from collections.abc import Callable, Iterable, Iterator
from difflib import SequenceMatcher
from functools import lru_cache, partial
from itertools import combinations, groupby
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
import xxhash
from datatrove.io import DataFolder
from datatrove.pipeline.dedup.minhash import MinhashConfig, MinhashDedupBuckets, MinhashDedupSignature
from datatrove.utils.hashing import HashConfig
from fsspec.implementations.local import LocalFileSystem

from llmtrain.cleaning.job import NEAR_BUCKETS, Job
from llmtrain.cleaning.records import Record, Removal, Stage, origin
from llmtrain.cleaning.stages.shingles import PASSAGES, shingles
from llmtrain.cleaning.stages.text import Splitter
from llmtrain.data.sources.cleaned import format_origin
from llmtrain.system.process import raise_file_limit

_MATCH = 0.75
_MIN_SIMILARITY = 0.6  # To the document that stays, when the match is with another of its copies.
_MIN_SHARED_PASSAGES = 0.3
CONFIGS = {
    "exact": MinhashConfig(num_buckets=1, hashes_per_bucket=4, hash_config=HashConfig(32)),
    # At a similarity of 0.85, two documents share a bucket 999 times in 1,000.
    "near": MinhashConfig(num_buckets=NEAR_BUCKETS, hashes_per_bucket=7, hash_config=HashConfig(32)),
}
_SKETCH = np.dtype([("minhash", "u2", NEAR_BUCKETS * 7), ("passages", "u2", PASSAGES)])
_PLACE = np.dtype((np.uint64, 3))  # The start of a `Record`.
_VERDICT = np.dtype([("kind", "S5"), ("original", "i8"), ("similarity", "f4")])  # The kind is empty if it stays.
_NO_WORDS = Splitter(str.split)  # Unused here, but datatrove would otherwise load spaCy.
# A document's id is its task's number times 2^32, plus its index among the task's documents.
_TASK_SHIFT, _INDEX_MASK = 32, (1 << 32) - 1


def data_folder(path: Path) -> DataFolder:
    """Given a string, datatrove would read some paths as URLs."""
    return DataFolder(str(path), LocalFileSystem())


class ExactSignature(MinhashDedupSignature):
    """One bucket that holds the text's checksum. Unlike datatrove's exact stage, it tells which document was copied."""

    def __init__(self, folder: DataFolder) -> None:
        super().__init__(folder, CONFIGS["exact"], _NO_WORDS)

    def get_shingles(self, text: str) -> np.ndarray:
        return np.frombuffer(xxhash.xxh3_128_digest(text.encode()), np.uint32) >> 1  # The buckets skip 2^32 - 1.

    def get_signature(self, shingles: np.ndarray) -> list[list[int]]:
        return [shingles.tolist()]


class NearSignature(MinhashDedupSignature):
    """MinHash over runs of characters. It also writes each document's sketch, with which a pair is checked."""

    def __init__(self, folder: DataFolder, sketches: BinaryIO) -> None:
        super().__init__(folder, CONFIGS["near"], _NO_WORDS)
        self._sketches = sketches

    def get_shingles(self, text: str) -> np.ndarray:
        short, self._passages = shingles(text)
        return short.reshape(-1, 1)

    def get_signature(self, shingles: np.ndarray) -> list[list[int]]:
        signature = super().get_signature(shingles)
        parts = (np.ravel(signature), np.resize(self._passages, PASSAGES))
        self._sketches.write(np.concatenate(parts, dtype=np.uint16, casting="unsafe").tobytes())
        return signature


def sign(job: Job, task: int, records: Callable[[], Iterator[Record]]) -> None:
    if job.options.exact_dedup:
        ExactSignature(data_folder(job.work("exact/signatures"))).run(records(), task)
    if job.options.near_dedup:
        with job.work(f"sketches/{task:05}").open("wb") as sketches:
            NearSignature(data_folder(job.work("near/signatures")), sketches).run(records(), task)
    places = array("Q", (number for record in records() for number in record[:3]))
    job.work(f"places/{task:05}").write_bytes(places.tobytes())


def match(job: Job, task: int) -> None:
    raise_file_limit()  # datatrove opens one file for each task.
    kind, bucket = [(kind, bucket) for kind, count in job.options.buckets.items() for bucket in range(count)][task]
    signatures, pairs = (data_folder(job.work(f"{kind}/{name}")) for name in ("signatures", "pairs"))
    step = MinhashDedupBuckets(signatures, pairs, config=CONFIGS[kind], lines_to_buffer=256)
    step.run(None, bucket, job.options.buckets[kind])


def choose(job: Job) -> None:
    """Decide which documents go, in the order of the input, and write each task's verdicts."""
    _sort_pairs_by_task(job)
    for task in range(job.tasks):
        documents = job.work(f"places/{task:05}").stat().st_size // _PLACE.itemsize
        job.work(f"verdicts/{task:05}").write_bytes(bytes(documents * _VERDICT.itemsize))
    sketch, verdict = _row_reader(job, "sketches", _SKETCH), _row_reader(job, "verdicts", _VERDICT, "r+")
    kept_for = partial(_kept_for, verdict)

    def remove(document: int, kind: str, original: int, similarity: float) -> None:
        row = verdict(document)
        row["kind"], row["original"], row["similarity"] = kind, original, similarity

    def matched_originals(document: int, candidates: list[int]) -> Iterator[int]:
        """Yield the documents that stay and that this one matches, directly or through one of their copies."""
        for original, copies in groupby(sorted(candidates, key=kept_for), kept_for):
            if any(_similarity(sketch(one), sketch(document)) >= _MATCH for one in {original, *copies}):
                yield original

    for task in range(job.tasks):
        exact, near = _candidates(job, "exact", task), _candidates(job, "near", task)
        for document in sorted(exact.keys() | near.keys()):
            if document in exact:
                remove(document, "exact", kept_for(exact[document][0]), 1.0)
                continue
            # Two edited versions may not match each other, and then both stay until their source turns up.
            for first, later in combinations([*matched_originals(document, near[document]), document], 2):
                both_stay = not (verdict(first)["kind"] or verdict(later)["kind"])
                if both_stay and (similarity := _similarity(sketch(first), sketch(later))) >= _MIN_SIMILARITY:
                    remove(later, "near", first, similarity)
    for task in range(job.tasks):  # Other nodes must see what was written through the memory maps.
        with job.work(f"verdicts/{task:05}").open("r+b") as file:
            os.fsync(file.fileno())


def _kept_for(verdict: Callable[[int], np.ndarray], document: int) -> int:
    while (row := verdict(document))["kind"]:
        document = int(row["original"])
    return document


def _sort_pairs_by_task(job: Job) -> None:
    """Move each pair to the file of its later document's task, so that one task's pairs are in memory at a time."""
    for kind in job.options.buckets:
        for task in range(job.tasks):
            job.work(f"{kind}/by_task/{task:05}").write_bytes(b"")
        for path in job.work(f"{kind}/pairs").iterdir():
            with path.open("rb") as file:
                while len(block := np.fromfile(file, "<u4", 1 << 24).astype(np.int64).reshape(-1, 2, 2)):
                    pairs = (block[:, ::-1, 0] << _TASK_SHIFT | block[:, ::-1, 1])[block[:, 1, 0].argsort()]
                    tasks, starts = np.unique(pairs[:, 0] >> _TASK_SHIFT, return_index=True)
                    for task, some in zip(tasks, np.split(pairs, starts[1:]), strict=True):
                        with job.work(f"{kind}/by_task/{task:05}").open("ab") as target:
                            target.write(some.tobytes())


def _candidates(job: Job, kind: str, task: int) -> dict[int, list[int]]:
    """Map each of a task's documents to the earlier ones that it was paired with."""
    if kind not in job.options.buckets:
        return {}
    pairs = np.fromfile(job.work(f"{kind}/by_task/{task:05}"), np.int64).reshape(-1, 2)
    ordered = map(np.ndarray.tolist, pairs[pairs[:, 0].argsort()])
    return {later: list({pair[1] for pair in group}) for later, group in groupby(ordered, lambda pair: pair[0])}


def _similarity(one: np.ndarray, other: np.ndarray) -> float:
    similarity = np.count_nonzero(one["minhash"] == other["minhash"]) / len(one["minhash"])
    if similarity < _MIN_SIMILARITY:
        return similarity
    in_order = SequenceMatcher(None, one["passages"].tolist(), other["passages"].tolist()).ratio()
    return similarity if in_order >= _MIN_SHARED_PASSAGES else 0.0


def _row_reader(job: Job, name: str, dtype: np.dtype, mode: Literal["r", "r+"] = "r") -> Callable[[int], np.ndarray]:
    """Return a function that gives a document's row of its task's file, as a view."""

    @lru_cache(maxsize=256)
    def rows(task: int) -> np.ndarray:
        return np.asarray(np.memmap(job.work(f"{name}/{task:05}"), dtype, mode))

    return lambda document: rows(document >> _TASK_SHIFT)[document & _INDEX_MASK]


class Verdicts:
    """Applies the choices of `choose` to one task's documents."""

    def __init__(self, job: Job, task: int) -> None:
        self._verdicts = np.fromfile(job.work(f"verdicts/{task:05}"), _VERDICT)
        self._files, self._place = job.files, _row_reader(job, "places", _PLACE)
        self._kept_for = partial(_kept_for, _row_reader(job, "verdicts", _VERDICT))
        self.stages: dict[str, Stage] = {f"{kind}-dedup": partial(self._judge, kind) for kind in job.options.buckets}

    def follow(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yield the task's records. The stages judge the one that was yielded last."""
        for record, verdict in zip(records, self._verdicts, strict=True):
            self._current = verdict.item()
            yield record

    def _judge(self, kind: str, record: Record) -> Record | Removal:
        found, original, similarity = self._current
        if found.decode() != kind:
            return record
        kept = f"the copy that stays is {format_origin(origin(self._files, *self._place(self._kept_for(original))))}"
        return Removal(f"{kind} copy", kept if kind == "exact" else f"{similarity:.0%} similar; {kept}")
