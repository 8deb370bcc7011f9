"""Tokenizers that a library runs: a `tokenizer.json`, or a sentencepiece model."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from llmtrain.errors import InputError, first_line
from llmtrain.storage.files import checksum
from llmtrain.tokenizers import side_files
from llmtrain.tokenizers.base import Ids, Tokenizer
from llmtrain.tokenizers.side_files import AddedToken, Files

JSON_FILE, PIECES_FILE = "tokenizer.json", "tokenizer.model"
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


def _is_marker(token: str) -> bool:
    """Return whether a token looks like `<_user>` or `<|im_start|>`, which are special even if not flagged so."""
    return re.fullmatch(r"<_[a-z]+>|<\|\w+\|>", token) is not None


def _checksum_with(plain: str, added: list[Any]) -> str:
    return checksum(json.dumps([plain, added]).encode()) if added else plain


def added_tokens_of(backend: Any) -> dict[int, AddedToken]:
    tokens = sorted(backend.get_added_tokens_decoder().items())
    return {number: {key: getattr(token, key) for key in ("content", *side_files.FLAGS)} for number, token in tokens}


class JsonTokenizer(Tokenizer):
    kind = "tokenizers"
    backend: Any
    """A `tokenizers.Tokenizer` that neither truncates nor pads, with `encode_special_tokens` on."""

    def __init__(
        self, files: Files, eod_token: str | None, path: Path = Path(JSON_FILE), ignores_added_tokens: bool = False
    ) -> None:
        import tokenizers

        content = files[JSON_FILE].removeprefix(b"\xef\xbb\xbf")
        try:
            self.backend = tokenizers.Tokenizer.from_buffer(content)
        except Exception as error:  # The library raises no narrower type.
            raise InputError(f"{path} is not a tokenizer.json: {first_line(error)}.") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        self.files, self.ignores_added_tokens = files | {JSON_FILE: content}, ignores_added_tokens

        vocabulary, known = self.backend.get_vocab(), added_tokens_of(self.backend)
        added = {} if ignores_added_tokens else side_files.added_tokens_in(files, vocabulary, known, path)
        self.backend.add_tokens([tokenizers.AddedToken(**token) for token in added.values()])
        if moved := [token["content"] for n, token in added.items() if self.backend.token_to_id(token["content"]) != n]:
            raise InputError(f"{path} has gaps in its ids, so {moved[0]!r} cannot be added. List it in {path.name}.")
        self.backend.encode_special_tokens = True
        self.vocab_size = max([*vocabulary.values(), *added], default=-1) + 1
        self.bare_checksum = checksum(json.dumps(json.loads(content), sort_keys=True).encode())
        changing_ids = [
            token
            for number, token in added.items()
            if token["content"] not in vocabulary or not (token["special"] and known.get(number, token)["special"])
        ]
        self.content_checksum = self.files_checksum = _checksum_with(self.bare_checksum, changing_ids)

        usual = (token for token in _USUAL_END_TOKENS if self.backend.token_to_id(token) is not None)
        # Some models end their texts with `<_end>`, while their settings name an end token that they never use.
        end_marker = "<_end>" if self.backend.token_to_id("<_end>") is not None else None
        end = eod_token or end_marker or side_files.end_token_in(files) or next(usual, None)
        if end is None:
            raise InputError(f"{path} does not say which token ends a document. Name it with data.eod_token.")
        self.eod_id = self.id_of(end)

    def encode_batch(self, texts: Sequence[str]) -> Sequence[Ids]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_special(self, texts: Sequence[str]) -> Sequence[Ids]:
        with self.parsing_special_tokens():
            return self.encode_batch(texts)

    @contextmanager
    def parsing_special_tokens(self) -> Iterator[Any]:
        self.backend.encode_special_tokens = False  # Despite its name, this turns matching them on.
        try:
            yield self.backend
        finally:
            self.backend.encode_special_tokens = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.backend.encode_special_tokens = True  # The library's own pickle leaves it out.

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def token_strings(self) -> list[str]:
        added = {number: token.content for number, token in self.backend.get_added_tokens_decoder().items()}
        return [added.get(n) or self.backend.id_to_token(n) or f"<unused {n}>" for n in range(self.vocab_size)]

    @cached_property
    def special_ids(self) -> dict[str, int]:
        added = self.backend.get_added_tokens_decoder().items()
        return {token.content: number for number, token in added if token.special or _is_marker(token.content)}

    def start_ids(self) -> list[int]:
        if (start := bos_eos_ids(self.backend)[0]) or self.ignores_added_tokens:
            return start
        wanted = side_files.settings_in(self.files).get("add_bos_token") and self.named_tokens.get("bos_token")
        return [number] if wanted and (number := self.backend.token_to_id(wanted)) is not None else []


def bos_eos_ids(backend: Any) -> tuple[list[int], list[int]]:
    """Return the ids that the post-processor puts before and after a text."""
    import tokenizers

    probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    probe.post_processor = backend.post_processor
    marked = probe.encode("a")
    place = marked.special_tokens_mask.index(0)
    return marked.ids[:place], marked.ids[place + 1 :]


class SentencePieceTokenizer(Tokenizer):
    kind = "sentencepiece"

    def __init__(self, files: Files, eod_token: str | None, path: Path, ignores_added_tokens: bool = False) -> None:
        import sentencepiece

        self._processor = sentencepiece.SentencePieceProcessor()
        try:
            self._processor.load_from_serialized_proto(files[PIECES_FILE])
        except (RuntimeError, ValueError):
            raise InputError(f"{path} is not a sentencepiece model. It may be truncated: copy it again.") from None
        self.files, self.ignores_added_tokens = files, ignores_added_tokens
        pieces = self._processor.id_to_piece(list(range(self._processor.vocab_size())))
        vocabulary = {piece: number for number, piece in enumerate(pieces)}
        declared = {} if ignores_added_tokens else side_files.added_tokens_in(files, vocabulary, {}, path)
        symbols = self._own_symbols() if any(not token["special"] for token in declared.values()) else set()
        self._added = {n: token for n, token in declared.items() if token["special"] or n not in symbols}
        self._tokens = pieces + [token["content"] for number, token in self._added.items() if number >= len(pieces)]
        self.vocab_size = len(self._tokens)

        start = self.named_tokens.get("bos_token")
        self._start_id = self._tokens.index(start) if start in self._tokens else self._processor.bos_id()
        self.adds_start = side_files.settings_in(files).get("add_bos_token") is not False
        end = eod_token or side_files.end_token_in(files)
        self.eod_id = self.id_of(end) if end else self._processor.eos_id()
        if self.eod_id < 0:
            raise InputError(f"{path} has no end token. Name the one that ends a document with data.eod_token.")

        words = [token for token in self._added.values() if token["content"] not in self.special_ids]
        self._has_added_words = bool(words)
        self.bare_checksum = checksum(files[PIECES_FILE])
        changing_ids = [*self._tokens[len(pieces) :], *(token | {"normalized": None} for token in words)]
        self.content_checksum = self.files_checksum = _checksum_with(self.bare_checksum, changing_ids)

    def _own_symbols(self) -> set[int]:
        """Return the ids of the pieces that the model handles itself, though settings often list them as added."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        pieces = ModelProto.FromString(self.files[PIECES_FILE]).pieces
        return {number for number, piece in enumerate(pieces) if piece.type != piece.NORMAL}

    @cached_property
    def converted(self) -> JsonTokenizer:
        """The same tokenizer in the `tokenizers` library, with no post-processor."""
        from llmtrain.tokenizers.conversion.from_sentencepiece import sentencepiece_backend

        special = self.special_ids | {self._tokens[n]: n for n in (self.eod_id, *self.start_ids())}
        added = self._added | {number: side_files.added_token(token, special=True) for token, number in special.items()}
        backend = sentencepiece_backend(self.files[PIECES_FILE], dict(sorted(added.items())), self.special_ids)
        return JsonTokenizer({JSON_FILE: backend.to_str().encode()}, self._tokens[self.eod_id])

    def encode_batch(self, texts: Sequence[str]) -> Sequence[Ids]:
        if self._has_added_words:
            return self.converted.encode_batch(texts)
        # Obey the same variable as the Rust tokenizers.
        threads = int(os.environ.get("RAYON_NUM_THREADS") or 0) or os.cpu_count() or 1
        return self._processor.encode(list(texts), num_threads=min(len(texts), threads)) if texts else []

    def decode(self, ids: Sequence[int]) -> str:
        ids = [number for number in ids if number < self.vocab_size]
        has_added = max(ids, default=0) >= self._processor.vocab_size()
        return self.converted.decode(ids) if has_added else self._processor.decode(ids)

    def token_strings(self) -> list[str]:
        return list(self._tokens)

    @cached_property
    def special_ids(self) -> dict[str, int]:
        size = self._processor.vocab_size()
        return {
            token: number
            for number, token in enumerate(self._tokens)
            if (number < size and self._processor.is_control(number))
            or (number in self._added and (self._added[number]["special"] or number == self.eod_id))
            or _is_marker(token)
        }

    def start_ids(self) -> list[int]:
        return [self._start_id] if self.adds_start and self._start_id >= 0 else []
