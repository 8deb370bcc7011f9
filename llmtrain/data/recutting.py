"""Samples of a new length from a source that a run has already split into training and validation data.

Which tokens `split` holds out depends on the length. So a run keeps the split that it first made, and cuts it again.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from llmtrain.data.binidx.reader import BinIdx
from llmtrain.data.binidx.sidecar import Sidecar, ignored_fields
from llmtrain.data.packing import ExampleStream, PackedExamples
from llmtrain.data.samples import Sample, Samples, Windows
from llmtrain.errors import InputError


class JoinedWindows(Samples):
    """The tokens of other windows, end to end, in windows of another length. A seam is like the end of a document."""

    def __init__(self, original: Windows, seq_len: int, *, keeps_rest: bool) -> None:
        """With `keeps_rest`, the tokens that do not fill a window make a last, shorter one."""
        self.stream, self.seq_len, self._runs = original.stream, seq_len, original.run_spans()
        self._firsts = [0, *accumulate(length for _, length in self._runs)]
        targets = max(self._firsts[-1] - 1, 0)
        self._count = -(-targets // seq_len) if keeps_rest else targets // seq_len

    def __len__(self) -> int:
        return self._count

    def spans(self, number: int) -> list[tuple[int, int]]:
        first, spans = number * self.seq_len, []
        end = min(first + self.seq_len + 1, self._firsts[-1])
        while first < end:
            run = bisect_right(self._firsts, first) - 1
            length = min(end, self._firsts[run + 1]) - first
            spans.append((self._runs[run][0] + first - self._firsts[run], length))
            first += length
        return spans

    def read(self, number: int, vocab_size: int, *, masked: bool = False) -> Sample:
        tokens, documents, next_document = [], [], 0
        for start, length in self.spans(number):
            tokens.append(self.stream.read_checked(start, length, vocab_size))
            own = self.stream.documents_of(start, length) if masked else np.zeros(length, np.int64)
            documents.append(next_document + own)
            next_document = documents[-1][-1] + 1
        return Sample.of_documents(np.concatenate(tokens), np.concatenate(documents))

    def scored_ids(self) -> Iterator[np.ndarray]:
        return self.stream.stored_documents()


def recut_windows(training: Windows, held_out: Windows, seq_len: int) -> tuple[Samples, Samples]:
    if not len(recut := JoinedWindows(training, seq_len, keeps_rest=False)):
        raise InputError(
            f"The training data {training.stream.name} is too short for one sample of data.seq_len={seq_len}. "
            "Add data, or lower data.seq_len."
        )
    return recut, JoinedWindows(held_out, seq_len, keeps_rest=True)


class RecordStream(ExampleStream):
    """Examples that know their records. Which records give an example depends on the length."""

    def __init__(self, name: str, cached: Sequence[tuple[BinIdx, Sidecar]]) -> None:
        super().__init__(name, [shard for shard, _ in cached], ignored_fields([sidecar for _, sidecar in cached]))
        self._files = [file for _, sidecar in cached for file in sidecar.sources]

    def record_numbers(self) -> np.ndarray:
        """Return each example's place among all the records of the source."""
        kept = [np.isin(np.arange(one.documents + len(one.left_out)), one.left_out, invert=True) for one in self._files]
        return np.flatnonzero(np.concatenate(kept))


def repack_examples(stream: RecordStream, held_out: Samples, seq_len: int, *, pack: bool) -> tuple[Samples, Samples]:
    """Hold out the records that `held_out` has, which was read at another length."""
    original = held_out.stream
    assert isinstance(original, RecordStream)
    starts = [start for number in range(len(held_out)) for start, _ in held_out.spans(number)]
    records = original.record_numbers()[np.isin(original.document_spans()[:, 0], starts)]
    spans, is_held_out = stream.document_spans(), np.isin(stream.record_numbers(), records)
    if is_held_out.all():
        raise InputError(
            f"{stream.name} has no training example with an answer within data.seq_len={seq_len} tokens. "
            "Raise data.seq_len."
        )
    training = PackedExamples(stream, seq_len, spans[~is_held_out], pack=pack)
    return training, PackedExamples(stream, seq_len, spans[is_held_out], pack=pack)
