"""Packs fine-tuning examples into sequences. The packing depends on the examples alone, not on the seed."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from llmtrain.data.samples import Sample, Samples
from llmtrain.data.stream import TokenStream
from llmtrain.errors import InputError

_DEFAULT_FRACTION, _DEFAULT_MAX_EXAMPLES = 0.01, 1000


class ExampleStream(TokenStream):
    """A stream in the format of `ExampleEncoder`: each value is twice the id, plus 1 if the loss includes it."""

    def ids_in(self, stored: np.ndarray) -> np.ndarray:
        return stored >> 1


class PackedExamples(Samples):
    def __init__(self, stream: TokenStream, seq_len: int, spans: np.ndarray, *, pack: bool) -> None:
        """`spans` has each example's start in the stream and its length."""
        self.stream, self.seq_len, self._spans = stream, seq_len, spans
        self._sequences = best_fit(spans[:, 1], seq_len + 1) if pack else [[number] for number in range(len(spans))]

    def __len__(self) -> int:
        return len(self._sequences)

    def read(self, number: int, vocab_size: int, *, masked: bool = False) -> Sample:
        spans = self._spans[self._sequences[number]]
        stored = np.concatenate([self.stream.read_checked(start, length, vocab_size) for start, length in spans])
        sample = Sample.of_documents(stored >> 1, np.repeat(np.arange(len(spans)), spans[:, 1]))
        return sample._replace(weights=sample.weights * (stored[1:] & 1))

    def spans(self, number: int) -> list[tuple[int, int]]:
        return [(start, length) for start, length in self._spans[self._sequences[number]].tolist()]

    def scored_ids(self) -> Iterator[np.ndarray]:
        for start, length in self._spans:
            stored = self.stream.read(start, length)[1:]
            yield stored[stored & 1 == 1] >> 1


def best_fit(lengths: np.ndarray, capacity: int) -> list[list[int]]:
    """Pack the examples, longest first, each into the fullest sequence that has room. Return their indices."""
    sequences: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []
    for number in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[number])
        if (place := bisect_left(rooms, length)) == len(rooms):
            sequences.append(sequence := [])
            room = capacity
        else:
            room = rooms[place]
            sequence = with_room[room].pop()
            if not with_room[room]:
                del rooms[place]
        sequence.append(number)
        if not with_room[room - length]:
            insort(rooms, room - length)
        with_room[room - length].append(sequence)
    return sequences


def split_examples(stream: TokenStream, seq_len: int, fraction: float | None, *, pack: bool) -> tuple[Samples, Samples]:
    """Return the training and the validation samples. The held-out examples are spread evenly over the source."""
    spans = stream.document_spans()
    if not len(spans):
        raise InputError(
            f"{stream.name} has no example with an answer within data.seq_len={seq_len} tokens. "
            "Raise data.seq_len, or check the records."
        )
    if fraction is None:
        count = min(int(len(spans) * _DEFAULT_FRACTION), _DEFAULT_MAX_EXAMPLES)
    else:
        count = min(max(round(len(spans) * fraction), 1), len(spans) - 1) if fraction else 0
    is_held_out = np.zeros(len(spans), bool)
    is_held_out[(2 * np.arange(count) + 1) * len(spans) // max(2 * count, 1)] = True
    training = PackedExamples(stream, seq_len, spans[~is_held_out], pack=pack)
    return training, PackedExamples(stream, seq_len, spans[is_held_out], pack=pack)
