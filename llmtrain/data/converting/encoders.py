"""From a chunk of records to documents of ids: as plain text, or as fine-tuning examples."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from llmtrain.config.schema import DataConfig
from llmtrain.data import embedded
from llmtrain.data.binidx_writer import storage_type
from llmtrain.data.readers.chunks import Chunk, gathered
from llmtrain.data.readers.documents import Document, Notes, text_of
from llmtrain.data.tokenizers import Tokenizer
from llmtrain.data.tokenizers.base import Ids, as_array
from llmtrain.data.tokenizers.long_texts import encode_documents


class Encoded(NamedTuple):
    ids: np.ndarray
    """Of all the documents, end to end."""
    lengths: list[int]
    notes: Notes


class Encoder(ABC):
    options: dict[str, Any]
    """Whatever decides the output, beside the files and the tokenizer."""
    id_limit: int

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, keys: tuple[str, ...]) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.options = {key: getattr(config, key) for key in ("encoding", "skip_bad", *keys)}

    @abstractmethod
    def __call__(self, chunk: Chunk) -> Encoded: ...

    @abstractmethod
    def embedded_records(self) -> list[Any]: ...

    def embedded_chunks(self) -> Iterator[Chunk]:
        return gathered(embedded.NAME, "record", ((n, record, 0) for n, record in enumerate(self.embedded_records())))

    def _joined(self, parts: Sequence[Ids], lengths: list[int], notes: Notes) -> Encoded:
        dtype = storage_type(self.id_limit)
        ids = np.concatenate([np.empty(0, dtype), *map(as_array, parts)], dtype=dtype, casting="unsafe")
        return Encoded(ids, lengths, notes)


class TextEncoder(Encoder):
    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer, ("text_field", "text_split", "special_tokens"))
        self.id_limit = tokenizer.vocab_size

    def __call__(self, chunk: Chunk) -> Encoded:
        config, notes = self.config, Notes()

        def read(record: Any, where: str) -> str:
            return notes.mended(text_of(record, config.text_field, where), where)

        texts = list(notes.read_each(chunk.records(), read, skip_bad=config.skip_bad))
        documents = encode_documents(self.tokenizer, texts, special_tokens=config.special_tokens)
        end = as_array([self.tokenizer.eod_id])
        parts = [part for ids in documents for part in (ids, end)]
        return self._joined(parts, [len(ids) + 1 for ids in documents], notes)

    def embedded_records(self) -> list[Any]:
        return list(map(Document, embedded.documents()))
