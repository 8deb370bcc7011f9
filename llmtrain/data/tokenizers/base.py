"""What the rest of llmtrain needs of a tokenizer."""

import re
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from llmtrain.errors import InputError, did_you_mean

Ids = Sequence[int] | np.ndarray


def as_array(ids: Ids) -> np.ndarray:
    """`array` reads a list of ints several times as fast as numpy, which would cost a fast tokenizer a fifth."""
    return ids if isinstance(ids, np.ndarray) else np.frombuffer(array("I", ids), np.uintc)


class Tokenizer(ABC):
    """Encoding adds no marker, and a special token that is spelt out in a text stays text."""

    kind: str
    vocab_size: int
    eod_id: int
    """Ends each document."""
    content_checksum: str
    """Of whatever decides the ids; the same wherever the files are and however they were saved."""
    files: dict[str, bytes]
    """The tokenizer's own files by name, held in memory so that a save never depends on the originals."""

    @property
    def fingerprint(self) -> str:
        return f"{self.kind}-{self.content_checksum}-{self.eod_id}"

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> Sequence[Ids]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def token_strings(self) -> list[str]:
        """Each token's spelling, in id order."""

    def encode(self, text: str) -> list[int]:
        return [int(token) for token in self.encode_batch([text])[0]]

    @cached_property
    def special_ids(self) -> dict[str, int]:
        """The markers that a chat template may use, by spelling."""
        return {}

    def encode_with_markers(self, texts: Sequence[str]) -> Sequence[Ids]:
        """Like `encode_batch`, but a special token that is spelt out becomes that token."""
        pattern, markers = self._markers
        return [
            [
                number
                for part in pattern.split(text)
                for number in ([markers[part]] if part in markers else self.encode(part))
            ]
            for text in texts
        ]

    @cached_property
    def _markers(self) -> tuple[re.Pattern[str], dict[str, int]]:
        """The special tokens that encoding does not find by itself."""
        special = self.special_ids | {self.token_strings()[self.eod_id]: self.eod_id}
        markers = {token: number for token, number in special.items() if number not in self.encode(token)}
        return re.compile(f"({'|'.join(map(re.escape, sorted(markers, key=len, reverse=True))) or '(?!)'})"), markers

    def encode_as_text(self, text: str) -> list[int]:
        """Some vocabularies match chat markers in any text, whatever they are told; spell those out again."""
        ids = self.encode(text)
        spelt = {number: token for token, number in self.special_ids.items() if token in text}
        return [part for number in ids for part in (self._spell_out(spelt[number]) if number in spelt else [number])]

    def _spell_out(self, token: str) -> list[int]:
        return [number for character in token for number in self.encode(character)]

    def start_ids(self) -> list[int]:
        """What the tokenizer's publisher puts before a text."""
        return []

    def id_of(self, token: str) -> int:
        strings = self.token_strings()
        if token not in strings:
            hint = did_you_mean(token, (string for string in strings if string.startswith("<")))
            raise InputError(f"The tokenizer has no token {token}.{hint} Name one that it has with data.eod_token.")
        return strings.index(token)
