"""Exact and near deduplication, on datatrove's signatures and hash buckets.

The buckets give pairs of an earlier and a later document. datatrove would merge all pairs into clusters unchecked, and
so join unlike documents by chance or through a chain of similar ones. Here a document goes only if it is similar to an
earlier one that stays.
"""

import struct
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash
from datatrove.io import DataFolder
from datatrove.pipeline.dedup.minhash import MinhashConfig, MinhashDedupBuckets, MinhashDedupSignature
from datatrove.utils.hashing import HashConfig
from fsspec.implementations.local import LocalFileSystem

from llmtrain.cleaning.job import NEAR_BUCKETS, Job
from llmtrain.cleaning.records import Record, Removal, Stage, origin
from llmtrain.cleaning.stages.quality import WORDS
from llmtrain.cleaning.stages.shingles import PASSAGES, shingles
from llmtrain.data.sources.cleaned import format_origin
from llmtrain.system.process import raise_file_limit

MIN_SIMILARITY = 0.75
_MIN_SHARED_PASSAGES = 0.25
_CONFIGS = {
    "exact": MinhashConfig(num_buckets=1, hashes_per_bucket=4, hash_config=HashConfig(32)),
    # At a similarity of 0.85, two documents share a bucket 999 times in 1,000.
    "near": MinhashConfig(num_buckets=NEAR_BUCKETS, hashes_per_bucket=7, hash_config=HashConfig(32)),
}
_SKETCH = np.dtype([("minhash", "u2", NEAR_BUCKETS * 7), ("passages", "u2", PASSAGES)])
_VERDICT = struct.Struct("<Q?Qf")  # The document, whether it is an exact copy, its original, and their similarity.
# A document's id is its task's number times 2^32, plus its index among the task's documents.
_TASK_SHIFT, _INDEX_MASK = 32, (1 << 32) - 1


def data_folder(path: Path) -> DataFolder:
    """Given a string, datatrove would read some paths as URLs."""
    return DataFolder(str(path), LocalFileSystem())


class ExactSignature(MinhashDedupSignature):
    """One bucket that holds the text's checksum. Unlike datatrove's exact stage, it tells which document was copied."""

    def __init__(self, folder: DataFolder) -> None:
        super().__init__(folder, _CONFIGS["exact"], WORDS)

    def get_shingles(self, text: str) -> np.ndarray:
        return np.frombuffer(xxhash.xxh3_128_digest(text.encode()), np.uint32) >> 1  # The buckets skip 2^32 - 1.

    def get_signature(self, shingles: np.ndarray) -> list[list[int]]:
        return [shingles.tolist()]


class NearSignature(MinhashDedupSignature):
    """MinHash over runs of characters. It also writes each document's sketch, with which a pair is checked."""

    def __init__(self, folder: DataFolder, sketches: BinaryIO) -> None:
        super().__init__(folder, _CONFIGS["near"], WORDS)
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
    if job.options.buckets:
        places = array("Q", (number for record in records() for number in record[:3]))
        job.work(f"places/{task:05}").write_bytes(places.tobytes())


def match(job: Job, task: int) -> None:
    raise_file_limit()  # datatrove opens one file for each task.
    kind, bucket = [(kind, bucket) for kind, count in job.options.buckets.items() for bucket in range(count)][task]
    signatures, pairs = (data_folder(job.work(f"{kind}/{name}")) for name in ("signatures", "pairs"))
    step = MinhashDedupBuckets(signatures, pairs, config=_CONFIGS[kind], lines_to_buffer=256)
    step.run(None, bucket, job.options.buckets[kind])


def choose(job: Job) -> None:
    """Decide which documents go, in the order of the input, and write each task's verdicts."""
    sketch = _row_reader(job, "sketches", _SKETCH)
    originals: list[dict[int, int] | np.ndarray] = []
    _sort_pairs_by_task(job)
    for task in range(job.tasks):
        removed: dict[int, int] = {}
        originals.append(removed)

        def kept_for(document: int) -> int:
            while (original := _look_up(originals[document >> _TASK_SHIFT], document)) is not None:
                document = original
            return document

        exact = dict(_pairs_of(job, "exact", task).tolist())
        near = {later: [pair[1] for pair in pairs] for later, pairs in _grouped(_pairs_of(job, "near", task))}
        with job.work(f"verdicts/{task:05}").open("wb") as verdicts:
            for document in sorted(exact.keys() | near.keys()):
                is_exact = document in exact
                for original in sorted(set(map(kept_for, [exact[document]] if is_exact else near[document]))):
                    similarity = 1.0 if is_exact else _similarity(sketch(original), sketch(document))
                    if similarity >= MIN_SIMILARITY:
                        removed[document] = original
                        verdicts.write(_VERDICT.pack(document, is_exact, original, similarity))
                        break
        originals[task] = np.array([list(removed), list(removed.values())], np.int64)  # A sixth of the dict's size.


def _look_up(originals: dict[int, int] | np.ndarray, document: int) -> int | None:
    if isinstance(originals, dict):
        return originals.get(document)
    index = originals[0].searchsorted(document)
    return int(originals[1, index]) if index < originals.shape[1] and originals[0, index] == document else None


def _grouped(pairs: np.ndarray) -> Iterator[tuple[int, Iterator[list[int]]]]:
    return groupby(map(np.ndarray.tolist, pairs), itemgetter(0))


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


def _pairs_of(job: Job, kind: str, task: int) -> np.ndarray:
    """Return the distinct pairs of (later, earlier) whose later document is in this task, sorted."""
    if kind not in job.options.buckets:
        return np.empty((0, 2), np.int64)
    return np.unique(np.fromfile(job.work(f"{kind}/by_task/{task:05}"), np.int64).reshape(-1, 2), axis=0)


def _similarity(one: np.ndarray, other: np.ndarray) -> float:
    passages = [set(sketch["passages"].tolist()) for sketch in (one, other)]
    if len(passages[0] & passages[1]) < _MIN_SHARED_PASSAGES * max(map(len, passages)):
        return 0.0
    return np.count_nonzero(one["minhash"] == other["minhash"]) / len(one["minhash"])


def _row_reader(job: Job, name: str, dtype: np.dtype) -> Callable[[int], np.ndarray]:
    """Return a function that reads a document's row from its task's file."""

    @lru_cache(maxsize=256)
    def rows(task: int) -> np.ndarray:
        return np.asarray(np.memmap(job.work(f"{name}/{task:05}"), dtype, "r"))

    return lambda document: rows(document >> _TASK_SHIFT)[document & _INDEX_MASK]


class Verdicts:
    """Applies the choices of `choose` to one task's documents."""

    def __init__(self, job: Job, task: int) -> None:
        stored = _VERDICT.iter_unpack(job.work(f"verdicts/{task:05}").read_bytes())
        self._verdicts = {document & _INDEX_MASK: verdict for document, *verdict in stored}
        self._files, self._place = job.files, _row_reader(job, "places", np.dtype((np.uint64, 3)))
        self._current: list | None = None
        self.stages: dict[str, Stage] = {
            f"{kind}-dedup": partial(self._judge, kind == "exact") for kind in job.options.buckets
        }

    def follow(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yield the task's records. The stages judge the one that was yielded last."""
        for index, record in enumerate(records):
            self._current = self._verdicts.get(index)
            yield record

    def _judge(self, wants_exact: bool, record: Record) -> Record | Removal:
        if not self._current or self._current[0] != wants_exact:
            return record
        is_exact, original, similarity = self._current
        kept = f"the copy that stays is {format_origin(origin(self._files, *self._place(original)))}"
        return Removal("exact copy", kept) if is_exact else Removal("near copy", f"{similarity:.0%} similar; {kept}")
