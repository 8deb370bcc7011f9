"""Tokenizers that a library runs: a `tokenizer.json`, or a sentencepiece model."""

import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from llmtrain.data.tokenizers.base import Ids, Tokenizer
from llmtrain.errors import InputError, first_line
from llmtrain.files import checksum, read_bytes, read_json_object

SIDE_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


def _side_files(path: Path) -> dict[str, bytes]:
    """The settings that belong to a folder's standard tokenizer file. A file of another name stands alone."""
    if path.name not in ("tokenizer.json", "tokenizer.model"):
        return {}
    return {name: read_bytes(path.parent / name) for name in SIDE_FILES if (path.parent / name).is_file()}


def _settings(path: Path, files: dict[str, bytes]) -> dict[str, Any]:
    names = [name for name in ("special_tokens_map.json", "tokenizer_config.json") if name in files]
    return {
        key: value for name in names for key, value in read_json_object(path.parent / name).items() if value is not None
    }


def _is_marker(token: str) -> bool:
    """TeleChat's `<_user>` and ChatML's `<|im_start|>` are markers even where a vocabulary does not say so."""
    return re.fullmatch(r"<_[a-z]+>|<\|\w+\|>", token) is not None


def _end_token(settings: dict[str, Any]) -> str | None:
    token = settings.get("eos_token")
    return token.get("content") if isinstance(token, dict) else token


class JsonTokenizer(Tokenizer):
    kind = "tokenizers"

    def __init__(self, path: Path, eod_token: str | None, content: bytes | None = None) -> None:
        """`content` stands in for the file at `path`, where it was converted from an older form."""
        import tokenizers

        content = (content or read_bytes(path)).removeprefix(b"\xef\xbb\xbf")
        try:
            self._backend = tokenizers.Tokenizer.from_buffer(content)
        except Exception as error:  # The library raises no narrower type.
            raise InputError(f"{path} is not a tokenizer.json: {first_line(error)}.") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        self.files = {"tokenizer.json": content} | _side_files(path)
        self.vocab_size = max(self._backend.get_vocab().values(), default=-1) + 1
        self.content_checksum = checksum(json.dumps(json.loads(content), sort_keys=True).encode())

        usual = (token for token in _USUAL_END_TOKENS if self._backend.token_to_id(token) is not None)
        # TeleChat-7B's settings name an end token that its models never use.
        telechats = "<_end>" if self._backend.token_to_id("<_end>") is not None else None
        end = eod_token or telechats or _end_token(_settings(path, self.files)) or next(usual, None)
        if end is None:
            raise InputError(f"{path} does not say which token ends a document. Name it with data.eod_token.")
        self.eod_id = self.id_of(end)

    def encode_batch(self, texts: Sequence[str]) -> Sequence[Ids]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_markers(self, texts: Sequence[str]) -> Sequence[Ids]:
        self._backend.encode_special_tokens = False
        try:
            return self.encode_batch(texts)
        finally:
            self._backend.encode_special_tokens = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._backend.encode_special_tokens = True  # The library's own pickle leaves it out.

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def token_strings(self) -> list[str]:
        return [self._backend.id_to_token(number) or f"<unused {number}>" for number in range(self.vocab_size)]

    @cached_property
    def special_ids(self) -> dict[str, int]:
        added = self._backend.get_added_tokens_decoder().items()
        return {token.content: number for number, token in added if token.special or _is_marker(token.content)}

    def start_ids(self) -> list[int]:
        marked = self._backend.encode("a")
        return marked.ids[: marked.special_tokens_mask.index(0)] if 0 in marked.special_tokens_mask else []


class SentencePieceTokenizer(Tokenizer):
    kind = "sentencepiece"

    def __init__(self, path: Path, eod_token: str | None) -> None:
        import sentencepiece

        content = read_bytes(path)
        self._backend = sentencepiece.SentencePieceProcessor()
        try:
            self._backend.load_from_serialized_proto(content)
        except (RuntimeError, ValueError):
            raise InputError(f"{path} is not a sentencepiece model. It may be truncated: copy it again.") from None
        self.files = {"tokenizer.model": content} | _side_files(path)
        self.vocab_size = self._backend.vocab_size()
        self.content_checksum = checksum(content)

        settings = _settings(path, self.files)
        self.adds_start = bool(settings.get("add_bos_token", True)) and self._backend.bos_id() >= 0
        end = eod_token or _end_token(settings)
        self.eod_id = self.id_of(end) if end else self._backend.eos_id()
        if self.eod_id < 0:
            raise InputError(f"{path} has no end token. Name the one that ends a document with data.eod_token.")

    def encode_batch(self, texts: Sequence[str]) -> Sequence[Ids]:
        threads = (
            int(os.environ.get("RAYON_NUM_THREADS") or 0) or os.cpu_count() or 1
        )  # As the Rust tokenizers take it.
        return self._backend.encode(list(texts), num_threads=min(len(texts), threads)) if texts else []

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([number for number in ids if number < self.vocab_size])

    def token_strings(self) -> list[str]:
        return self._backend.id_to_piece(list(range(self.vocab_size)))

    @cached_property
    def special_ids(self) -> dict[str, int]:
        pieces = enumerate(self.token_strings())
        return {piece: number for number, piece in pieces if self._backend.is_control(number) or _is_marker(piece)}

    def scores(self) -> list[float]:
        return self._backend.get_score(list(range(self.vocab_size)))

    def _spell_out(self, token: str) -> list[int]:
        """Piece by piece: `encode` would put a word-start marker before each character."""
        piece, unknown = self._backend.piece_to_id, self._backend.unk_id()
        return [piece(f"<0x{ord(char):02X}>") if piece(char) == unknown else piece(char) for char in token]

    def start_ids(self) -> list[int]:
        return [self._backend.bos_id()] if self.adds_start else []


def convert_older_folder(folder: Path, eod_token: str | None) -> JsonTokenizer:
    """A folder with only `vocab.json` and `merges.txt`, or the like, which transformers can convert."""
    from transformers import AutoTokenizer

    try:
        converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        content = converted.backend_tokenizer.to_str().encode()
    except Exception as error:  # transformers raises many types here.
        raise InputError(f"Cannot load the tokenizer in {folder}: {first_line(error)}.") from None
    return JsonTokenizer(folder / "tokenizer.json", eod_token or converted.eos_token, content)
