"""The interface that the rest of llmtrain uses for every tokenizer."""

import re
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from llmtrain.errors import InputError, did_you_mean
from llmtrain.tokenizers.side_files import chat_templates_in, named_tokens_in

Ids = Sequence[int] | np.ndarray

_PIECE, _OVERLAP = 1 << 18, 1 << 11
_WORD_END = re.compile(r"(?<=\w)\W")


def as_array(ids: Ids) -> np.ndarray:
    """Convert ids to an array. numpy is several times slower at this than `array`, enough to slow down tokenising."""
    return ids if isinstance(ids, np.ndarray) else np.frombuffer(array("I", ids), np.uintc)


def pattern_for(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of `tokens`, or never matches if there are none."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Tokenizer(ABC):
    """`encode` adds no special tokens, and treats a special token that occurs in the text as ordinary text."""

    kind: str
    vocab_size: int
    eod_id: int
    """The id of the token that ends each document."""
    content_checksum: str
    """A checksum of all that determines the ids, wherever the files are and however they were saved."""
    files: dict[str, bytes]
    """The tokenizer's own files by name, held in memory so that a save never depends on the originals."""
    files_checksum = ""
    """A checksum of `files` as they are now. It differs from `content_checksum` after a rewrite that kept the ids."""
    bare_checksum = ""
    """A checksum of the vocabulary file alone, without the tokens that its side files add."""
    ignores_added_tokens = False
    """True for a tokenizer stored by a release that ignored the side files' added tokens, so that its ids stay."""
    model_config: Mapping[str, str] = MappingProxyType({})
    """The keys of the folder's config.json by which transformers chooses a tokenizer class."""

    @property
    def fingerprint(self) -> str:
        return f"{self.kind}-{self.content_checksum}-{self.eod_id}"

    @property
    def fingerprint_without_added_tokens(self) -> str:
        """This tokenizer's fingerprint in the earlier releases, which ignored the side files' added tokens."""
        return f"{self.kind}-{self.bare_checksum or self.content_checksum}-{self.eod_id}"

    @property
    def chat_templates(self) -> dict[str, str]:
        """Its own Jinja templates by name, such as `default` and `tool_use`."""
        return chat_templates_in(self.files)

    @property
    def named_tokens(self) -> dict[str, Any]:
        """The tokens that a chat template knows as `bos_token`, `eos_token` and so on."""
        return named_tokens_in(self.files)

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> Sequence[Ids]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def token_strings(self) -> list[str]:
        """Return every token as a string, in id order."""

    def encode(self, text: str) -> list[int]:
        return [int(token) for token in self.encode_batch([text])[0]]

    def encode_documents(self, texts: Sequence[str], *, special_tokens: bool) -> list[Ids]:
        """Encode long texts in pieces, since the libraries need about a hundred bytes of memory per character."""
        encode = self.encode_with_special if special_tokens else self.encode_batch
        short = iter(encode([text for text in texts if len(text) <= 2 * _PIECE]))
        return [next(short) if len(text) <= 2 * _PIECE else _encode_in_pieces(text, encode) for text in texts]

    @cached_property
    def special_ids(self) -> dict[str, int]:
        """The id of each special token that a chat template may use."""
        return {}

    def encode_with_special(self, texts: Sequence[str]) -> Sequence[Ids]:
        """Like `encode_batch`, but a special token that occurs in a text is encoded as that token."""
        pattern, markers = self._markers

        def encode_part(part: str) -> list[int]:
            return [markers[part]] if part in markers else self.encode(part)

        return [[number for part in pattern.split(text) for number in encode_part(part)] for text in texts]

    @cached_property
    def _markers(self) -> tuple[re.Pattern[str], dict[str, int]]:
        """A pattern for the special tokens that `encode` does not produce by itself, and their ids."""
        special = self.special_ids | {self.token_strings()[self.eod_id]: self.eod_id}
        markers = {token: number for token, number in special.items() if number not in self.encode(token)}
        return re.compile(f"({pattern_for(markers).pattern})"), markers

    def start_ids(self) -> list[int]:
        """Return the ids that the tokenizer's publisher puts before a text."""
        return []

    def id_of(self, token: str) -> int:
        strings = self.token_strings()
        if token not in strings:
            hint = did_you_mean(token, (string for string in strings if string.startswith("<")))
            raise InputError(f"The tokenizer has no token {token}.{hint} Name one that it has with data.eod_token.")
        return strings.index(token)


def _encode_in_pieces(text: str, encode: Callable[[Sequence[str]], Sequence[Ids]]) -> np.ndarray:
    """Return the ids that `text` has as a whole. Pieces overlap, and are joined only where both give the same ids."""

    def ids_of(start: int, end: int) -> np.ndarray:
        return np.asarray(encode([text[start:end]])[0], np.int32)

    start = lead = 0  # The present piece is encoded from `start`, and its first `lead` ids belong to the one before.
    earliest_cut, pieces = _PIECE, []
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
            pieces.append(piece[lead : -len(after)])
            start, lead = cut - _OVERLAP, len(before)
        earliest_cut = cut + max(cut - start, _PIECE)
    return np.concatenate([*pieces, ids_of(start, len(text))[lead:]])
