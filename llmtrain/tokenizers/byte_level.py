"""Tokenizers whose tokens are strings of bytes: plain bytes, and RWKV's World vocabulary."""

import ast
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from llmtrain.errors import InputError
from llmtrain.storage.files import checksum, read_bytes
from llmtrain.tokenizers.base import Ids, Tokenizer, as_array

WORLD_FILE = "rwkv_vocab_v20230424.txt"
_END = "<|endoftext|>"
_MAX_LINE_BYTES = 4096
_PLAIN_LITERAL = re.compile(rb"'[^'\\]*'")  # Most literals have no escapes, and so need no parser.


class ByteStrings(Tokenizer):
    tokens: list[bytes]
    """Each token's bytes, in id order. The end token has no bytes."""

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.tokens[i] for i in ids if i < len(self.tokens)).decode(errors="replace")

    def token_strings(self) -> list[str]:
        return [_token_string(token) for token in self.tokens]


def _token_string(token: bytes) -> str:
    try:
        return token.decode() or _END
    except UnicodeDecodeError:
        return "".join(f"<0x{byte:02X}>" for byte in token)


class BytesTokenizer(ByteStrings):
    """UTF-8 bytes as ids 0 to 255; 256 ends a document."""

    kind = "bytes"

    def __init__(self) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [b""]
        self.vocab_size, self.eod_id, self.content_checksum, self.files = 257, 256, "", {}

    def encode_batch(self, texts: Sequence[str]) -> Sequence[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


def published_world_vocabulary() -> Path:
    return Path(str(files("pyrwkv_tokenizer") / WORLD_FILE))


class WorldTokenizer(ByteStrings):
    """Encodes by greedy longest match. Id 0 ends a document."""

    kind = "rwkv_world"

    def __init__(self, path: Path) -> None:
        self.files = {WORLD_FILE: read_bytes(path)}
        self._lines = _clean_lines(self.files[WORLD_FILE])
        self.tokens = [b""]
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes in a literal.
            for number, line in enumerate(self._lines, start=1):
                if line:
                    self.tokens.append(_parse_line(line, len(self.tokens), f"{path}, line {number}"))
        if missing := set(range(256)) - {token[0] for token in self.tokens if len(token) == 1}:
            raise InputError(f"{path} has no token for byte {min(missing)}. A World vocabulary has all 256.")
        self.vocab_size, self.eod_id = len(self.tokens), 0
        self.content_checksum = checksum(repr(self.tokens).encode())

    def encode_batch(self, texts: Sequence[str]) -> Sequence[Ids]:
        if self._native is not None:
            # Its own `encode_batch` is a third slower per core, and converting at once frees each list of ints.
            return [as_array(self._native.encode(text)) for text in texts]
        return [self._encode_in_python(text.encode()) for text in texts]

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_native", "_prefixes")}

    @cached_property
    def _native(self) -> Any:
        """The Rust encoder is ten times as fast, but its parser is safe only on the vocabulary that it ships."""
        published = _clean_lines(published_world_vocabulary().read_bytes())
        if list(filter(None, self._lines)) != list(filter(None, published)):
            return None
        from pyrwkv_tokenizer import RWKVTokenizer

        return RWKVTokenizer()

    @cached_property
    def _prefixes(self) -> dict[bytes, int]:
        """Maps every prefix of a token to its id, or to 0 if the prefix is not a token itself."""
        prefixes = {token[:end]: 0 for token in self.tokens for end in range(1, len(token))}
        return prefixes | {token: number for number, token in enumerate(self.tokens) if token}

    def _encode_in_python(self, data: bytes) -> list[int]:
        ids, start = [], 0
        while start < len(data):
            longest, end = 0, start + 1
            while end <= len(data) and (found := self._prefixes.get(data[start:end])) is not None:
                longest, end = found or longest, end + 1
            ids.append(longest)
            start += len(self.tokens[longest])
        return ids


def _clean_lines(content: bytes) -> list[bytes]:
    return [line.strip() for line in content.removeprefix(b"\xef\xbb\xbf").splitlines()]


def _parse_line(line: bytes, expected_id: int, where: str) -> bytes:
    """Parse `<id> <Python literal> <length in bytes>`. The literal is parsed, never evaluated."""
    number, _, rest = line.partition(b" ")
    literal, _, length = rest.rpartition(b" ")
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if len(line) <= _MAX_LINE_BYTES and literal.startswith((b"'", b'"', b"b'", b'b"')):
            value = literal[1:-1].decode() if _PLAIN_LITERAL.fullmatch(literal) else ast.literal_eval(literal.decode())
            token = value.encode() if isinstance(value, str) else value
            if isinstance(token, bytes) and int(number) == expected_id and int(length) == len(token) > 0:
                return token
    raise InputError(
        f"{where}: expected `{expected_id} 'token' length-in-bytes`, as in an RWKV World vocabulary. "
        "Fix the line, or name another tokenizer."
    )
