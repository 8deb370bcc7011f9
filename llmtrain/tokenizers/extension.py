"""Recognises a tokenizer that extends another, and spells its new tokens with the old ones."""

import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from llmtrain.errors import InputError
from llmtrain.tokenizers.base import Tokenizer
from llmtrain.tokenizers.byte_level import ByteStrings
from llmtrain.tokenizers.conversion.from_bytes import from_printable, is_byte_level, printable
from llmtrain.tokenizers.subword import JsonTokenizer, SentencePieceTokenizer, added_tokens_of

BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
SPACE_MARK = "\u2581"


def new_token_pieces(base: Tokenizer, tokenizer: Tokenizer) -> list[list[int]] | None:
    """Return, for each token that `tokenizer` adds to `base`, the ids of `base` that spell it.

    Return None unless every id of `base` means the same token in `tokenizer`.
    """
    if tokenizer.vocab_size < base.vocab_size:
        return None
    old, new = _token_bytes(base), _token_bytes(tokenizer)
    # A token that only one of the two lists as added has the same name in both, but is read differently.
    pairs = zip(old, new, base.token_strings(), tokenizer.token_strings(), strict=False)
    if not all(old_bytes == new_bytes or old_name == new_name for old_bytes, new_bytes, old_name, new_name in pairs):
        return None
    return list(map(_Speller(base, old), new[base.vocab_size :]))


def _token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    """Return the text that each id stands for, in a form that is the same for every kind of tokenizer."""
    names = tokenizer.token_strings()
    if isinstance(tokenizer, ByteStrings):
        return [token or name.encode() for token, name in zip(tokenizer.tokens, names, strict=True)]
    if isinstance(tokenizer, JsonTokenizer) and is_byte_level(tokenizer.backend):
        added = added_tokens_of(tokenizer.backend)
        return [name.encode() if number in added else from_printable(name) for number, name in enumerate(names)]
    return [
        bytes.fromhex(byte[1]) if (byte := BYTE_PIECE.fullmatch(name)) else name.replace(SPACE_MARK, " ").encode()
        for name in names
    ]


class _Speller:
    def __init__(self, base: Tokenizer, tokens: list[bytes]) -> None:
        self._base, self._tokens = base, tokens

    def __call__(self, token: bytes) -> list[int]:
        for spell in (self._as_a_text, self._inside_a_text, self._by_longest_match):
            ids = spell(token)
            if ids and b"".join(self._tokens[number] for number in ids) == token:
                return ids
        # The base lacks a character. It gives its unknown token for that, or nothing if it has none.
        return self._inside_a_text(token) or self._by_longest_match(token) or [self._base.eod_id]

    def _as_a_text(self, token: bytes) -> list[int]:
        return self._base.encode(token.decode(errors="replace"))

    def _inside_a_text(self, token: bytes) -> list[int]:
        """Run the base's model alone, which adds no space in front and accepts a part of a character."""
        if self._backend is None:
            return []
        text = printable(token) if self._is_byte_level else token.decode(errors="replace").replace(" ", SPACE_MARK)
        return [piece.id for piece in self._backend.model.tokenize(text)]

    def _by_longest_match(self, token: bytes) -> list[int]:
        ids = []
        while token:
            length = next((end for end in range(len(token), 0, -1) if token[:end] in self._ids), 0)
            ids += [self._ids[token[:length]]] if length else []
            token = token[length or 1 :]
        return ids

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {token: number for number, token in enumerate(self._tokens)}

    @cached_property
    def _backend(self) -> Any:
        if isinstance(self._base, SentencePieceTokenizer):
            with suppress(InputError):  # A few kinds of model cannot be converted.
                return self._base.converted.backend
        return self._base.backend if isinstance(self._base, JsonTokenizer) else None

    @cached_property
    def _is_byte_level(self) -> bool:
        return is_byte_level(self._backend)
