"""Cuts a token stream into samples, and holds some of them out for validation."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from llmtrain.data.stream import TokenStream
from llmtrain.errors import InputError

_DEFAULT_FRACTION, _DEFAULT_MAX_TOKENS = 0.01, 1 << 22
# Corpora are often sorted, so the held-out part is spread over the stream rather than taken from its end.
_HELD_OUT_BLOCKS = 16


class Sample(NamedTuple):
    tokens: np.ndarray
    weights: np.ndarray
    """The loss weight of each token but the first."""
    segments: np.ndarray
    """The document number of each token but the last."""

    @staticmethod
    def of_documents(tokens: np.ndarray, documents: np.ndarray) -> "Sample":
        """Build a sample whose loss excludes each document's first token, which has no context to predict it from."""
        return Sample(tokens, (documents[1:] == documents[:-1]).astype(np.float32), documents[:-1])


class Samples(ABC):
    """The samples of one source. Each is a sequence of up to `seq_len + 1` ids."""

    stream: TokenStream
    seq_len: int

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, number: int, vocab_size: int, *, masked: bool = False) -> Sample:
        """Read one sample. With `masked`, its segments and loss weights follow the document boundaries."""

    @abstractmethod
    def spans(self, number: int) -> list[tuple[int, int]]:
        """Return the start and the length of each part of the stream that a sample holds."""

    @abstractmethod
    def scored_ids(self) -> Iterator[np.ndarray]:
        """Yield each document's ids that count towards the loss, so that evaluation can count their bytes."""


class Windows(Samples):
    """Fixed-length windows of a stream. They form contiguous runs, in which neighbours overlap by one token."""

    def __init__(self, stream: TokenStream, seq_len: int, runs: Sequence[tuple[int, int]]) -> None:
        """Each run is its first token's position and its number of windows."""
        self.stream, self.seq_len = stream, seq_len
        self._run_starts = [start for start, _ in runs]
        self._firsts = [0, *accumulate(count for _, count in runs)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def position(self, number: int) -> int:
        run = bisect_right(self._firsts, number) - 1
        return self._run_starts[run] + (number - self._firsts[run]) * self.seq_len

    def run_spans(self) -> list[tuple[int, int]]:
        """Return the start and the length of each run that has windows."""
        counts = [last - first for first, last in pairwise(self._firsts)]
        return [
            (start, count * self.seq_len + 1) for start, count in zip(self._run_starts, counts, strict=True) if count
        ]

    def read(self, number: int, vocab_size: int, *, masked: bool = False) -> Sample:
        start = self.position(number)
        tokens = self.stream.read_checked(start, self.seq_len + 1, vocab_size)
        documents = self.stream.documents_of(start, len(tokens)) if masked else np.zeros_like(tokens)
        return Sample.of_documents(tokens, documents)

    def spans(self, number: int) -> list[tuple[int, int]]:
        return [(self.position(number), self.seq_len + 1)]

    def scored_ids(self) -> Iterator[np.ndarray]:
        return self.stream.stored_documents()


def every_token(stream: TokenStream, seq_len: int) -> Windows:
    """Return samples that predict each token but the first exactly once. The last sample may be short."""
    if len(stream) < 2:
        raise InputError(f"The validation data {stream.name} has {len(stream)} tokens, and needs 2. Name other data.")
    return Windows(stream, seq_len, [(0, -(-(len(stream) - 1) // seq_len))])


def split(stream: TokenStream, seq_len: int, fraction: float | None) -> tuple[Windows, Windows]:
    """Return training and validation samples that share no token. They depend on neither the seed nor the layout."""
    total = (len(stream) - 1) // seq_len
    if fraction is None:
        held_out = min(int(total * _DEFAULT_FRACTION), max(_DEFAULT_MAX_TOKENS // seq_len, 1))
    else:
        held_out = max(round(total * fraction), 1) if fraction else 0
    blocks = min(held_out, _HELD_OUT_BLOCKS)
    # Each contiguous run of windows needs one token more than its windows predict.
    training = (len(stream) - max(2 * blocks, 1)) // seq_len - held_out
    if training < 1:
        needed = (1 + max(held_out, 0)) * seq_len + max(2 * blocks, 1)
        remedy = ", or set data.val_fraction=0" if total >= 1 else ""
        raise InputError(
            f"The training data {stream.name} is too short: it has {len(stream):,} tokens, and one sample of "
            f"data.seq_len={seq_len}{' beside the held-out ones' if held_out > 0 else ''} needs {needed:,}. "
            f"Add data, or lower data.seq_len{remedy}."
        )
    if not held_out:
        return Windows(stream, seq_len, [(0, training)]), Windows(stream, seq_len, [])

    training_runs: list[tuple[int, int]] = []
    held_out_runs: list[tuple[int, int]] = []
    position = 0
    for block in range(blocks):
        for runs, windows in ((training_runs, training), (held_out_runs, held_out)):
            count = windows * (block + 1) // blocks - windows * block // blocks
            runs.append((position, count))
            position += count * seq_len + 1
    return Windows(stream, seq_len, training_runs), Windows(stream, seq_len, held_out_runs)
