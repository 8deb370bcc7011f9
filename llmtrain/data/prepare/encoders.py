"""Encoders that turn a chunk of records into documents of ids: from text, given ids or fine-tuning examples."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llmtrain.config.data import DataConfig
from llmtrain.data.binidx.sidecar import TOKEN_IDS, TokenizerRecord
from llmtrain.data.binidx.writer import storage_type
from llmtrain.data.chat.encoding import map_strings
from llmtrain.data.chat.template import ChatTemplate, Scoring
from llmtrain.data.readers.chunks import Chunk
from llmtrain.data.readers.delimited import DELIMITED_ENDINGS
from llmtrain.data.readers.documents import TOKEN_FIELDS, AmbiguousError, Notes, has_token_ids, read_token_ids, text_of
from llmtrain.data.readers.inputs import ending
from llmtrain.data.sft.conversations import Conversation, is_conversation, read_conversation
from llmtrain.data.sft.fields import Fields
from llmtrain.errors import InputError
from llmtrain.tokenizers import Tokenizer
from llmtrain.tokenizers.base import Ids, as_array


class Encoded(NamedTuple):
    ids: np.ndarray
    """The ids of all the documents, concatenated."""
    lengths: list[int]
    notes: Notes


class ChunkEncoder(ABC):
    options: dict[str, Any]
    """Everything that determines the output, apart from the files and the tokenizer."""
    id_limit: int

    def __init__(self, config: DataConfig, tokenizer: Tokenizer | None, keys: tuple[str, ...]) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.fingerprint = tokenizer.fingerprint if tokenizer else None
        self.options = {key: getattr(config, key) for key in ("encoding", "skip_bad", *keys)}

    @cached_property
    def tokenizer_record(self) -> TokenizerRecord | None:
        name, pattern = self.config.tokenizer or "", self.config.split_pattern
        return TokenizerRecord.of(self.tokenizer, name, pattern) if self.tokenizer else None

    @abstractmethod
    def __call__(self, chunk: Chunk) -> Encoded: ...

    def _joined(self, parts: Sequence[Ids], lengths: list[int], notes: Notes) -> Encoded:
        dtype = storage_type(self.id_limit)
        ids = np.concatenate([np.empty(0, dtype), *map(as_array, parts)], dtype=dtype, casting="unsafe")
        return Encoded(ids, lengths, notes)


def read_texts(chunk: Chunk, config: DataConfig, notes: Notes) -> list[str]:
    seen: set[tuple[str, ...]] = set()

    def read(record: Any, where: str) -> str | None:
        text, key = text_of(record, config.text_field, where)
        if not text and ending(Path(chunk.name)) in DELIMITED_ENDINGS:  # Such as a row of totals.
            notes.ignore(["rows with no text"], where)
            return None
        if key and len(record) > 1 and (fields := tuple(record)) not in seen:
            seen.add(fields)
            notes.ignore((name for name in fields if name != key), where)
        return notes.fix_surrogates(text, where)

    return list(notes.read_each(chunk.records(), read, skip_bad=config.skip_bad))


class TextEncoder(ChunkEncoder):
    tokenizer: Tokenizer

    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer, ("text_field", "text_split", "special_tokens"))
        self.id_limit = tokenizer.vocab_size

    def __call__(self, chunk: Chunk) -> Encoded:
        config, notes = self.config, Notes()
        texts = read_texts(chunk, config, notes)
        documents = self.tokenizer.encode_documents(texts, special_tokens=config.special_tokens)
        end = as_array([self.tokenizer.eod_id])
        parts = [part for ids in documents for part in (ids, end)]
        return self._joined(parts, [len(ids) + 1 for ids in documents], notes)


class TokenIdEncoder(ChunkEncoder):
    """Takes each record's `input_ids` as they are. Without a tokenizer, the model's vocabulary is checked later."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(config, tokenizer, ())
        self.options[TOKEN_IDS] = True
        self.id_limit = tokenizer.vocab_size if tokenizer else 1 << 31

    def __call__(self, chunk: Chunk) -> Encoded:
        notes = Notes()

        def read(record: Any, where: str) -> np.ndarray:
            if not has_token_ids(record):
                raise InputError(f"{where}: there is no field input_ids, though the first record has one. Add it.")
            ids, is_scored = read_token_ids(record, where, self.id_limit)
            if is_scored is not None and not is_scored[1:].all():  # Nothing predicts the first token anyway.
                masks = " and ".join(name for name in TOKEN_FIELDS[2:] if record.get(name) is not None)
                raise AmbiguousError(
                    f"{where}: some tokens are left out of the loss by {masks}, but pretraining trains on every "
                    "token. Use data=sft."
                )
            notes.ignore((name for name in record if name not in TOKEN_FIELDS), where)
            return ids

        documents = list(notes.read_each(chunk.records(), read, skip_bad=self.config.skip_bad))
        return self._joined(documents, list(map(len, documents)), notes)


class ExampleEncoder(ChunkEncoder):
    """Encodes fine-tuning examples. Each token is stored as twice its id, plus 1 if the loss includes it."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer, ("loss_mask", "seq_len", "special_tokens", "fields", "ignore_fields"))
        self._template = ChatTemplate(config, tokenizer)
        self.options["template"] = self._template.key
        self.id_limit = 2 * max(tokenizer.vocab_size, self._template.tokenizer.vocab_size)

    def __call__(self, chunk: Chunk) -> Encoded:
        notes = Notes()
        examples = list(notes.read_each(chunk.records(), partial(self._example, notes), skip_bad=self.config.skip_bad))
        return self._joined(examples, list(map(len, examples)), notes)

    def _example(self, notes: Notes, record: Any, where: str) -> np.ndarray | None:
        """Encode one record. Return None if no answer is left within `data.seq_len`."""
        max_length, ignored = self.config.seq_len + 1, set[str]()
        given = read_token_ids(record, where, self.id_limit // 2) if has_token_ids(record) else None
        try:
            if given:
                ids, scoring = given[0].tolist(), self._given_scoring(record, *given, ignored)[:max_length]
            else:
                read, fix = read_conversation(record, self.config, ignored), partial(notes.fix_surrogates, where=where)
                conversation = Conversation(map_strings(read.messages, fix), map_strings(read.variables, fix))
                ids, scoring = self._template.encode(conversation, ignored, max_length)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        notes.ignore(ignored, where, limit=None)
        notes.counts["examples"] += 1
        if len(ids) < 2 or (self.config.loss_mask and not (scoring[1:] == Scoring.ANSWER).any()):
            notes.counts["no answer"] += 1
            return None
        notes.counts["cut"] += len(ids) > max_length
        is_scored = scoring > (Scoring.PROMPT if self.config.loss_mask else Scoring.CONTEXT_ONLY)
        return 2 * np.array(ids[:max_length]) + is_scored

    def _given_scoring(
        self, record: dict[str, Any], ids: np.ndarray, is_scored: np.ndarray | None, ignored: set[str]
    ) -> np.ndarray:
        """Return a tokenised record's `Scoring`. Its other fields hold the original text, and are ignored."""
        others = {name: value for name, value in record.items() if name not in TOKEN_FIELDS}
        fields = Fields(others, {}, self.config.ignore_fields, ignored)
        fields.refuse_unsupported()
        ignored.update(others)
        if is_scored is None and self.config.loss_mask and is_conversation(fields.rest):
            raise InputError(
                "input_ids comes without labels, so the answer's tokens are not known. Add labels, or remove "
                "input_ids, or train on every token with data.loss_mask=false."
            )
        return np.where(np.ones(len(ids), bool) if is_scored is None else is_scored, Scoring.ANSWER, Scoring.PROMPT)
