"""Encodes very long documents in pieces, since the libraries need about a hundred bytes of memory per character."""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from llmtrain.tokenizers.base import Ids, Tokenizer

_PIECE = 1 << 18
_OVERLAP = 1 << 11
_WORD_END = re.compile(r"(?<=\w)\W")


def encode_documents(tokenizer: Tokenizer, texts: Sequence[str], *, special_tokens: bool) -> list[Ids]:
    """Encode the texts. With `special_tokens`, a special token that occurs in a text becomes its id."""
    encode = tokenizer.encode_with_markers if special_tokens else tokenizer.encode_batch
    short = iter(encode([text for text in texts if len(text) <= 2 * _PIECE]))
    return [
        next(short) if len(text) <= 2 * _PIECE else np.concatenate(list(_in_pieces(text, lambda t: encode([t])[0])))
        for text in texts
    ]


def _in_pieces(text: str, encode: Callable[[str], Ids]) -> Iterator[np.ndarray]:
    """Yield the ids that `text` has as a whole. Pieces overlap, and are joined only where both give the same ids."""

    def ids_of(start: int, end: int) -> np.ndarray:
        return np.asarray(encode(text[start:end]), np.int32)

    start = lead = 0  # The present piece is encoded from `start`, and its first `lead` ids belong to the one before.
    earliest_cut = _PIECE
    while earliest_cut + 2 * _OVERLAP < len(text):
        word_end = _WORD_END.search(text, earliest_cut, earliest_cut + _OVERLAP)
        cut = word_end.start() if word_end else earliest_cut
        before, around = ids_of(cut - _OVERLAP, cut), ids_of(cut - _OVERLAP, cut + _OVERLAP)
        after = around[len(before) :]
        if not (len(after) and np.array_equal(around[: len(before)], before)):  # A token lies across the cut.
            earliest_cut = cut + max((cut - start - _PIECE) // 4, 1)
            continue
        piece = ids_of(start, cut + _OVERLAP)
        shared = around[len(before) // 2 :]
        if np.array_equal(piece[-len(shared) :], shared):
            yield piece[lead : -len(after)]
            start, lead = cut - _OVERLAP, len(before)
        earliest_cut = cut + max(cut - start, _PIECE)
    yield ids_of(start, len(text))[lead:]
