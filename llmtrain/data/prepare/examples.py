"""From a chunk of fine-tuning records to token ids and their loss mask."""

from functools import partial
from typing import Any

import numpy as np

from llmtrain.config.schema import DataConfig
from llmtrain.data.chat.encoding import map_strings
from llmtrain.data.chat.template import ChatTemplate, Scoring
from llmtrain.data.prepare.encoders import ChunkEncoder, Encoded
from llmtrain.data.readers.chunks import Chunk
from llmtrain.data.readers.documents import IGNORED, Notes
from llmtrain.data.readers.token_ids import TOKEN_FIELDS, has_token_ids, read_token_ids
from llmtrain.data.sft.conversations import Conversation, is_conversation, read_conversation
from llmtrain.data.sft.example_fields import refuse_if_unsupported
from llmtrain.data.sft.records import Fields
from llmtrain.data.sources import embedded
from llmtrain.errors import InputError
from llmtrain.tokenizers import Tokenizer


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

    def embedded_records(self) -> list[Any]:
        return embedded.examples()

    def _example(self, notes: Notes, record: Any, where: str) -> np.ndarray | None:
        """Encode one record. Return None if no answer is left within `data.seq_len`."""
        max_length, ignored = self.config.seq_len + 1, set[str]()
        given = read_token_ids(record, where, self.id_limit // 2) if has_token_ids(record) else None
        try:
            if given:
                ids, scoring = given[0].tolist(), self._given_scoring(record, *given, ignored)[:max_length]
            else:
                conversation = self._conversation(record, notes, where, ignored)
                ids, scoring = self._template.encode(conversation, ignored, max_length)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        for name in ignored:
            notes.count(IGNORED + name, where)
        notes.counts["examples"] += 1
        if len(ids) < 2 or (self.config.loss_mask and not (scoring[1:] == Scoring.ANSWER).any()):
            notes.counts["no answer"] += 1
            return None
        notes.counts["cut"] += len(ids) > max_length
        is_scored = scoring > (Scoring.PROMPT if self.config.loss_mask else Scoring.CONTEXT_ONLY)
        return 2 * np.array(ids[:max_length]) + is_scored

    def _conversation(self, record: Any, notes: Notes, where: str, ignored: set[str]) -> Conversation:
        read = read_conversation(record, self.config, ignored)
        return Conversation(*map_strings([read.messages, read.variables], lambda text: notes.mended(text, where)))

    def _given_scoring(
        self, record: dict[str, Any], ids: np.ndarray, is_scored: np.ndarray | None, ignored: set[str]
    ) -> np.ndarray:
        """Return a tokenised record's `Scoring`. Its other fields hold the original text, and are ignored."""
        fields = Fields(record, {}, self.config.ignore_fields, ignored)
        for name in fields.rest.keys() - set(TOKEN_FIELDS):
            refuse_if_unsupported(name, record[name])
            ignored.add(name)
        if is_scored is None and self.config.loss_mask and is_conversation(fields.rest):
            raise InputError(
                "input_ids comes without labels, so the answer's tokens are not known. Add labels, or remove "
                "input_ids, or train on every token with data.loss_mask=false."
            )
        return np.where(np.ones(len(ids), bool) if is_scored is None else is_scored, Scoring.ANSWER, Scoring.PROMPT)
