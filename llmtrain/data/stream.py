"""A source's shards as one long stream of token ids."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from llmtrain.data.binidx.reader import BinIdx
from llmtrain.data.binidx.token_arrays import TokenArray
from llmtrain.data.start_tokens import WithStartTokens
from llmtrain.errors import InputError
from llmtrain.storage.files import new_checksum

# A stream of up to this many tokens is read whole at start-up. A larger one is sampled, so that start-up stays quick.
READ_AT_START = 1 << 26
_PROBES, _PROBE_TOKENS = 256, 1024
_BLOCK = 1 << 22
_CACHED_BLOCK = 1 << 16  # A block of this many tokens stays in the CPU cache while it is copied.

Shard = BinIdx | TokenArray | WithStartTokens


class Excerpt(NamedTuple):
    """Consecutive tokens from one document."""

    shard: Shard
    document: int
    offset: int
    length: int


class TokenStream:
    def __init__(
        self, name: str, shards: Sequence[Shard], ignored: Sequence[str] = (), end_id: int | None = None
    ) -> None:
        """`ignored` lists the fields that were not read. With `end_id`, each such token also ends a document."""
        self.name, self.ignored, self._end_id = name, ignored, end_id
        self._shards = shards
        self._starts = [0, *accumulate(shard.token_count for shard in shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        """Return `count` ids from `start`, or fewer at the end of the stream."""
        parts, end = [np.empty(0, np.int64)], min(start + count, len(self))
        while start < end:
            shard, offset = self._locate(start)
            parts.append(shard.read(offset, offset + end - start))
            start += len(parts[-1])
        return np.concatenate(parts)

    def read_checked(self, start: int, count: int, vocab_size: int) -> np.ndarray:
        """Like `read`, but an id outside the vocabulary is an error here rather than an assertion on the device."""
        stored = self.read(start, count)
        ids = self.ids_in(stored)
        if ids.size and not 0 <= ids.min() <= ids.max() < vocab_size:
            index = int(np.argmax((ids < 0) | (ids >= vocab_size)))
            shard, offset = self._locate(start + index)
            file, document = shard.origin_of(shard.document_at(offset))
            raise InputError(
                f"{file}, document {document}: token id {ids[index]} is outside the "
                f"vocabulary of {vocab_size}. Use the tokenizer that made the data, or raise model.vocab_size."
            )
        return stored

    def ids_in(self, stored: np.ndarray) -> np.ndarray:
        return stored

    def excerpts(self, start: int, count: int) -> Iterator[Excerpt]:
        """Split the range that `read` returns into documents, at the boundaries in the index (not at end tokens)."""
        end = min(start + count, len(self))
        while start < end:
            shard, offset = self._locate(start)
            number, before = shard.document_at(offset), start
            while start < end and 0 <= number < len(shard):
                if (length := min(shard.document_start(number + 1) - offset, end - start)) > 0:
                    yield Excerpt(shard, number, offset - shard.document_start(number), length)
                    start, offset = start + length, offset + length
                number += 1
            if start == before:
                raise InputError(f"{shard.bin_path} has no document for token {offset:,}. Convert it again.")

    def documents_of(self, start: int, count: int) -> np.ndarray:
        """Return the document number of each token in the range, counting from 0."""
        lengths = [excerpt.length for excerpt in self.excerpts(start, count)]
        documents = np.repeat(np.arange(len(lengths)), lengths)
        if self._end_id is None:
            return documents
        return np.append(0, np.cumsum((np.diff(documents) > 0) | (self.read(start, count)[:-1] == self._end_id)))

    def stored_documents(self) -> Iterator[np.ndarray]:
        """Yield each document's ids as they are stored, without an inserted start token."""
        for shard in (one.stored if isinstance(one, WithStartTokens) else one for one in self._shards):
            for start, end in pairwise([*shard.document_starts().tolist(), shard.token_count]):
                rest = np.empty(0, np.int64)
                for first in range(start, end, _BLOCK):
                    ids = np.concatenate([rest, shard.read(first, min(first + _BLOCK, end))])
                    ends = np.empty(0, int) if self._end_id is None else np.flatnonzero(ids == self._end_id) + 1
                    *whole, rest = np.split(ids, ends)
                    yield from whole
                yield rest

    def document_spans(self) -> np.ndarray:
        """Return each document's start and length, as an array of shape [documents, 2]."""
        starts = [base + shard.document_starts() for base, shard in zip(self._starts, self._shards, strict=False)]
        edges = np.concatenate([*starts, [len(self)]]).astype(np.int64)
        return np.stack([edges[:-1], np.diff(edges)], 1)

    def check(self, vocab_size: int) -> None:
        """Check all of a small stream, or parts of a large one. The rest is checked when training reads it."""
        if len(self) <= READ_AT_START:
            for shard in self._shards:
                shard.check_index()
        for start, count in self._spans_read_at_start():
            self.read_checked(start, count, vocab_size)

    def highest_id(self) -> int:
        return max((shard.highest_id() for shard in self._shards), default=0)

    @cached_property
    def fingerprint(self) -> str:
        """A checksum of the ids alone. The files' location, sharding and integer type do not change it."""
        digest = new_checksum()
        for start, count in self._spans_read_at_start():
            digest.update(self.read(start, count).astype("<i4").tobytes())
        return f"{len(self)}-{digest.hexdigest()}"

    def _spans_read_at_start(self) -> Iterator[tuple[int, int]]:
        if len(self) <= READ_AT_START:
            return ((start, _CACHED_BLOCK) for start in range(0, len(self), _CACHED_BLOCK))
        return ((probe * (len(self) - _PROBE_TOKENS) // (_PROBES - 1), _PROBE_TOKENS) for probe in range(_PROBES))

    def _locate(self, position: int) -> tuple[Shard, int]:
        number = bisect_right(self._starts, position) - 1
        return self._shards[number], position - self._starts[number]
