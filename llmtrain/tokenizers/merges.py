"""Continues the training of a BPE model from the point where its own merges end.

The library's trainer can only start from characters. So we encode the text with the model, write each token as one
private character, and train on that. The merges that result rank after all the old ones, and so apply on top of them.
"""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import islice
from typing import Any

import numpy as np
import tokenizers

from llmtrain.tokenizers.conversion.from_bytes import is_byte_level
from llmtrain.tokenizers.extension import BYTE_PIECE, SPACE_MARK

_FIRST_SYMBOL = 0x10000  # From here on, Unicode has a million code points with no surrogates among them.
_LONGEST_WORD = 64  # In tokens. The trainer goes through a whole word for each merge in it.
_BATCH = 32

NewToken = tuple[str, ...]
"""The two tokens that merge into it, or a single character that the vocabulary lacked."""


def add_merges(saved: dict[str, Any], texts: Sequence[str], count: int) -> None:
    """Append up to `count` tokens to the content of a tokenizer.json."""
    model = saved["model"]
    # The library numbers added tokens from the end of the vocabulary, unless the vocabulary lists them.
    model["vocab"] |= {token["content"]: token["id"] for token in saved["added_tokens"]}
    learner, spare = _Learner(saved, texts, count), count // 8 + 64
    while True:
        merges = learner.train(count + spare)
        new_tokens = list(islice(learner.new_tokens(merges), count))
        if len(new_tokens) == count or len(merges) < count + spare:
            break
        spare *= 4
    for number, parts in enumerate(new_tokens, start=max(model["vocab"].values()) + 1):
        model["vocab"]["".join(parts)] = number
    model["merges"] += [list(parts) for parts in new_tokens if len(parts) == 2]


class _Edge(IntEnum):
    """What a token begins or ends with. sentencepiece has no split pattern, so this keeps merges within a word."""

    NEVER_MERGES = 0
    LETTER = 1
    PUNCTUATION = 2
    LONE_SPACE = 3


def _edges(token: str) -> tuple[_Edge, _Edge]:
    def edge(char: str) -> _Edge:
        group = "Z" if char == SPACE_MARK else unicodedata.category(char)[0]
        return _Edge.LETTER if group in "LM" else _Edge.PUNCTUATION if group in "PS" else _Edge.NEVER_MERGES

    if not token or BYTE_PIECE.fullmatch(token):  # The decoder would not turn a merged one back into bytes.
        return _Edge.NEVER_MERGES, _Edge.NEVER_MERGES
    return edge(token[0]), _Edge.LONE_SPACE if token in (SPACE_MARK, " ") else edge(token[-1])


def _symbol(number: int) -> str:
    return chr(_FIRST_SYMBOL + number)


def _backend_of(saved: dict[str, Any]) -> Any:
    backend = tokenizers.Tokenizer.from_str(json.dumps(saved))
    backend.encode_special_tokens = True
    return backend


class _Learner:
    """A character that the vocabulary lacks is written as two symbols, so that it competes with the other merges."""

    def __init__(self, saved: dict[str, Any], texts: Sequence[str], count: int) -> None:
        self._texts, self._backend, self._old = texts, _backend_of(saved), saved["model"]["vocab"]
        works_on_bytes = is_byte_level(self._backend)
        missing = [] if works_on_bytes else self._missing_characters().most_common(count)
        size = max(self._old.values()) + 1
        self._missing_ids = {char: number for number, (char, _) in enumerate(missing, start=size)}
        self._halves = {char: _symbol(n) + _symbol(n + len(missing)) for char, n in self._missing_ids.items()}
        self._alphabet = list(map(_symbol, range(size + 2 * len(missing))))
        # Such a character replaces about three bytes, so it saves twice as many tokens as a merge does.
        self._extra_words = [(self._halves[char], frequency) for char, frequency in missing]

        vocabulary = self._old | self._missing_ids
        if missing:
            self._backend = _backend_of(saved | {"model": saved["model"] | {"vocab": vocabulary}})
        self._edges = np.full((size + len(missing), 2), _Edge.LETTER, np.int8)
        if not works_on_bytes:
            for token, number in vocabulary.items():
                self._edges[number] = _edges("" if token == saved["model"]["unk_token"] else token)

    def train(self, count: int) -> list[list[str]]:
        """Return up to `count` merges of symbols, of pairs that occur at least twice."""
        size = len(self._alphabet) + count
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=size, min_frequency=2, initial_alphabet=self._alphabet, show_progress=False
        )
        trained = tokenizers.Tokenizer(tokenizers.models.BPE())
        trained.pre_tokenizer = tokenizers.pre_tokenizers.CharDelimiterSplit(" ")
        trained.train_from_iterator(self._words(), trainer)
        return json.loads(trained.to_str())["model"]["merges"]

    def new_tokens(self, merges: list[list[str]]) -> Iterator[NewToken]:
        """Translate the merges. Drop one that gives an existing token, and all that build on it."""
        tokens, taken = {_symbol(number): token for token, number in self._old.items()}, set(self._old)
        characters = {halves: char for char, halves in self._halves.items()}
        for left, right in merges:
            if left + right in characters:
                parts: NewToken = (characters[left + right],)
            elif left in tokens and right in tokens:
                parts = (tokens[left], tokens[right])
            else:
                continue
            if (token := "".join(parts)) not in taken:
                tokens[left + right] = token
                taken.add(token)
                yield parts

    def _missing_characters(self) -> Counter[str]:
        normalizer, pre_tokenizer, counts = self._backend.normalizer, self._backend.pre_tokenizer, Counter[str]()
        for text in self._texts:
            text = normalizer.normalize_str(text) if normalizer else text
            counts.update("".join(word for word, _ in pre_tokenizer.pre_tokenize_str(text)) if pre_tokenizer else text)
        # A newline, say, is one token already if the model falls back to bytes.
        known = {chr(byte) for byte in range(128) if f"<0x{byte:02X}>" in self._old}
        return Counter({char: count for char, count in counts.items() if not (char in self._old or char in known)})

    def _words(self) -> Iterator[str]:
        """Yield the texts as symbols, with a space wherever no merge may join two tokens."""
        halves = {_FIRST_SYMBOL + number: self._halves[char] for char, number in self._missing_ids.items()}
        for start in range(0, len(self._texts), _BATCH):
            ids: list[int] = []
            word_ids: list[int] = []
            for encoding in self._backend.encode_batch(self._texts[start : start + _BATCH], add_special_tokens=False):
                ids += [*encoding.ids, 0]  # A word of one token keeps the texts apart, and has no pair to count.
                word_ids += [*encoding.word_ids, -1 - len(word_ids)]
            symbols = self._as_symbols(np.array(ids, np.int32), np.array(word_ids, np.int32))
            yield symbols.translate(halves) if halves else symbols
        for word, frequency in self._extra_words:
            yield from (f"{word} " * min(frequency - done, 1024) for done in range(0, frequency, 1024))

    def _as_symbols(self, ids: np.ndarray, word_ids: np.ndarray) -> str:
        before, after = self._edges[ids[:-1], 1], self._edges[ids[1:], 0]
        may_join = (after != _Edge.NEVER_MERGES) & ((before == after) | (before == _Edge.LONE_SPACE))
        places = np.arange(1, len(ids))
        word_starts = np.maximum.accumulate(np.where(may_join & (word_ids[:-1] == word_ids[1:]), 0, places))
        cuts = places[(places - word_starts) % _LONGEST_WORD == 0]
        return np.insert(ids + _FIRST_SYMBOL, cuts, ord(" ")).astype("<u4").tobytes().decode("utf-32-le")
