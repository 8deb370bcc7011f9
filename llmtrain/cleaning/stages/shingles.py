"""Turns a text into the shingles that MinHash compares.

datatrove's shingles are runs of five words, without digits or punctuation. Chinese has no spaces, and tables may
differ only in digits, so these are runs of characters. An edit of 1% then costs the same in every language: at most 8%
of the shingles, which leaves a Jaccard similarity of at least 0.85.
"""

from typing import NamedTuple

import numpy as np
import xxhash

_MIN_LENGTH = 100
"""In a shorter text, even one character is 1%. It is a near copy only if it differs in case or spacing alone."""
PASSAGES = 32
_SAMPLE = 512  # The smallest hashes are the same sample of any text, and bound the time and memory for a long one.
_WINDOW = 1 << 20
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Shingles(NamedTuple):
    short: np.ndarray
    """Hashes of runs of 8 characters. Each repeat of a run has a hash of its own."""
    passages: np.ndarray
    """Hashes of runs of 32 characters that occur only once, in the text's order. Texts of few distinct words, such as
    tables of 0 and 1, have the same short runs by chance, but not these."""


def shingles(text: str) -> Shingles:
    short, passages = [], [np.empty(0, np.uint64)]
    for start in range(0, len(text) or 1, _WINDOW):
        window = " ".join(text[start : start + _WINDOW].casefold().split())
        if len(window) < _MIN_LENGTH:
            short.append(np.array([xxhash.xxh3_64_intdigest(window.encode())], np.uint64))
            continue
        eights = _joined(np.frombuffer(window.encode("utf-32-le"), np.uint32).astype(np.uint64), (1, 2, 4))
        short.append(_smallest(_numbered(np.sort(eights)), _SAMPLE))
        passages.append(_smallest_singles(_joined(eights, (8, 16))))
    sample, singles = _smallest(np.concatenate(short), _SAMPLE), _smallest_singles(np.concatenate(passages))
    # A text that has no passages can then match only one with the same shingles.
    return Shingles(sample, singles if len(singles) else sample.sum(keepdims=True))


def _mixed(hashes: np.ndarray) -> np.ndarray:
    hashes = hashes * _ODD
    return (hashes ^ (hashes >> 29)) * _ODD


def _joined(hashes: np.ndarray, lengths: tuple[int, ...]) -> np.ndarray:
    """Turn the hashes of runs of a length into those of runs twice as long, for each of `lengths`."""
    for length in lengths:
        hashes = _mixed(hashes[:-length]) + hashes[length:]
    return _mixed(hashes)


def _numbered(ordered: np.ndarray) -> np.ndarray:
    positions = np.arange(len(ordered), dtype=np.uint64)
    firsts = np.maximum.accumulate(positions * np.concatenate([[True], ordered[1:] != ordered[:-1]]))
    return _mixed(ordered + (positions - firsts))


def _smallest(hashes: np.ndarray, count: int) -> np.ndarray:
    return np.partition(hashes, count)[:count].copy() if len(hashes) > count else hashes


def _smallest_singles(hashes: np.ndarray) -> np.ndarray:
    """Return the smallest hashes that occur only once, in their given order."""
    if not len(hashes):
        return hashes
    ordered = np.sort(hashes)
    is_new = np.concatenate([[True], ordered[1:] != ordered[:-1], [True]])
    singles = ordered[is_new[:-1] & is_new[1:]][:PASSAGES]
    small = hashes[hashes <= singles.max(initial=0)]
    return small[singles[singles.searchsorted(small)] == small] if len(singles) else singles
