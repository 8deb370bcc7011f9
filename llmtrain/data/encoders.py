"""From a file to documents of ids, for the cache: as plain text, or as fine-tuning examples."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from llmtrain.config.schema import DataConfig
from llmtrain.data import embedded
from llmtrain.data.chat import ChatTemplate, Role
from llmtrain.data.conversations import Message, messages_of
from llmtrain.data.documents import Surrogates, read_documents, read_records
from llmtrain.data.tokenizers import Tokenizer
from llmtrain.errors import InputError

_BATCH_CHARACTERS = 1 << 22


class Encoder(Protocol):
    key: list[Any]
    """Whatever decides the output, beside the file."""
    id_limit: int

    def encode(self, file: Path | None, advance: Callable[[int], object], counts: Counter[str]) -> Iterator[np.ndarray]:
        """The documents of `file`, or of the embedded corpus. What the user should hear of goes into `counts`."""


class TextEncoder:
    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer = config, tokenizer
        self.key: list[Any] = ["text", tokenizer.fingerprint, config.text_field, config.encoding]
        self.id_limit = tokenizer.vocab_size

    def encode(self, file: Path | None, advance: Callable[[int], object], counts: Counter[str]) -> Iterator[np.ndarray]:
        config = self._config
        texts = read_documents(file, config.text_field, config.encoding, advance) if file else embedded.documents()
        for batch in _batched(texts):
            for ids in self._tokenizer.encode_batch(batch):
                yield np.append(np.asarray(ids, dtype=np.int64), self._tokenizer.eod_id)


class ExampleEncoder:
    """Each token is stored as twice its id, plus 1 if the loss falls on it."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self._config, self._template = config, ChatTemplate(config.template, tokenizer)
        self.key = [
            "sft",
            tokenizer.fingerprint,
            *self._template.key,
            config.encoding,
            config.loss_mask,
            config.seq_len,
        ]
        self.id_limit = 2 * tokenizer.vocab_size

    def encode(self, file: Path | None, advance: Callable[[int], object], counts: Counter[str]) -> Iterator[np.ndarray]:
        room, surrogates = self._config.seq_len + 1, Surrogates(file or embedded.NAME)
        records = read_records(file, self._config.encoding, advance) if file else enumerate(embedded.examples(), 1)
        for line, record in records:
            messages = [
                Message(role, surrogates.mended(text, line))
                for role, text in messages_of(record, f"{file}, line {line}")
            ]
            try:
                ids, roles = self._template.encode(messages)
            except InputError as error:
                raise InputError(f"{file}, line {line}: {error} Mend or remove that line.") from None
            counts["examples"] += 1
            if len(ids) < 2 or (self._config.loss_mask and Role.ANSWER not in roles[1:room]):
                counts["no answer"] += 1
                continue
            counts["cut"] += len(ids) > room
            scored = np.array(roles[:room]) != Role.PROMPT if self._config.loss_mask else 1
            yield 2 * np.array(ids[:room]) + scored
        surrogates.report()


def _batched(texts: Iterable[str]) -> Iterator[Sequence[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text) + 1
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
