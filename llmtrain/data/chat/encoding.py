"""Encodes a rendered conversation. The text is encoded in one piece, as `apply_chat_template` does it."""

import re
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from llmtrain.data.chat.transcript import Span, Transcript
from llmtrain.errors import InputError
from llmtrain.tokenizers.subword import JsonTokenizer


class Tokens(NamedTuple):
    ids: list[int]
    starts: np.ndarray
    ends: np.ndarray

    def touching(self, span: Span) -> np.ndarray:
        return (self.ends > span[0]) & (self.starts < span[1])


def map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {change(key): map_strings(one, change) for key, one in value.items()}
    if isinstance(value, list):
        return [map_strings(one, change) for one in value]
    return change(value) if isinstance(value, str) else value


def masked_text(transcript: Transcript, specials: re.Pattern[str]) -> str:
    """Return the text with the first character changed in each special token that comes from the record itself.

    The special tokens that remain are the template's. A token that the template acts on (it may split an answer at
    `</think>`) changes the length of the text when it is masked, so it remains too.
    """
    parts, masked = [*transcript.messages, transcript.variables], transcript.text
    for number, part in enumerate(parts):
        strings: list[str] = []
        map_strings(part, strings.append)
        found = {token for string in strings for token in specials.findall(string)}
        for token in sorted(found, key=lambda token: (-len(token), token)):
            mask = methodcaller("replace", token, ("^" if token[0] == "~" else "~") + token[1:])
            changed = [*parts[:number], map_strings(parts[number], mask), *parts[number + 1 :]]
            with suppress(InputError):
                if len(attempt := transcript.render(changed[:-1], changed[-1])) == len(masked):
                    parts, masked = changed, attempt
    return masked


class ChatEncoder:
    def __init__(self, tokenizer: JsonTokenizer, special_ids: dict[str, int]) -> None:
        self._tokenizer, self._special_tokens = tokenizer, {number: token for token, number in special_ids.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {"_tokenizer": self._tokenizer, "_special_tokens": self._special_tokens}

    def __call__(self, text: str, masked: str) -> Tokens:
        """Encode `text`. A special token that is in `text` but not in `masked` is encoded as ordinary text."""
        with self._tokenizer.parsing_special_tokens() as backend:
            encoding = backend.encode(text, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        if masked != text:
            ids, offsets = self._encode_with_aliases(text, masked, ids, offsets)
        starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
        # Some tokenizers leave whitespace out of a token's offsets.
        return Tokens(ids, np.minimum(starts, np.append(0, ends[:-1])), ends)

    def _encode_with_aliases(
        self, text: str, masked: str, ids: list[int], offsets: list[Span]
    ) -> tuple[list[int], list[Span]]:
        """Encode again with the template's special tokens replaced by aliases, and match only those aliases."""
        backend, originals = self._aliased
        pieces, places, done = [], [], 0  # `places` has the position in `text` of each character of the new text.
        for number, (start, end) in zip(ids, offsets, strict=True):
            if (token := self._special_tokens.get(number)) and (at := masked.find(token, start, end)) >= 0:
                pieces += [text[done:at], _alias(number)]
                places += [*range(done, at), *[at] * len(_alias(number))]
                done = at + len(token)
        places += range(done, len(text) + 1)
        encoding = backend.encode("".join(pieces) + text[done:], add_special_tokens=False)
        ids, offsets = [], []
        for number, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            span = places[start], places[end]
            token = self._special_tokens.get(number)
            # A vocabulary can also hold a special token as an ordinary piece.
            parts = self._as_text(token) if token and token in text[slice(*span)] else [originals.get(number, number)]
            ids += parts
            offsets += [span] * len(parts)
        return ids, offsets

    def _as_text(self, token: str) -> list[int]:
        """Encode a special token as characters. Look them up first, since `encode` may add a word-start marker."""
        backend, ids = self._tokenizer.backend, list[int]()
        for character in token:
            number = backend.token_to_id(character)
            ids += backend.encode(character, add_special_tokens=False).ids[-1:] if number is None else [number]
        return ids

    @cached_property
    def _aliased(self) -> tuple[Any, dict[Any, int]]:
        """A copy of the tokenizer that matches aliases, and a map from each alias's id to the original id."""
        from tokenizers import AddedToken

        backend = deepcopy(self._tokenizer.backend)
        added = {n: token for n, token in backend.get_added_tokens_decoder().items() if n in self._special_tokens}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        backend.add_special_tokens([token.content for token in added.values()])
        backend.add_tokens(
            [AddedToken(_alias(n), **{flag: getattr(token, flag) for flag in flags}) for n, token in added.items()]
        )
        backend.encode_special_tokens = True
        return backend, {backend.token_to_id(_alias(number)): number for number in added}


def _alias(number: int) -> str:
    """Return an alias made of noncharacters, which Unicode reserves for a program's own use."""
    return f"\ufdd0\ufdef{number}\ufdef\ufdd1"
