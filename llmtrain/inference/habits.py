"""How a model of ours was given its text in training, so that `generate` and `eval` give it text in the same way."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from llmtrain.config.schema import DataConfig
from llmtrain.config.validation import upgraded
from llmtrain.config.values import Template
from llmtrain.data.tokenizers import Tokenizer
from llmtrain.errors import InputError
from llmtrain.files import json_bytes, read_json_object

HABITS_FILE = "llmtrain_data.json"
_FORMAT_VERSION = 2
_USUAL_SEQ_LEN = 1024


@dataclass(frozen=True)
class Habits:
    """The fields are `data.*` keys."""

    seq_len: int
    template: Template
    special_tokens: bool
    start_token: bool

    @staticmethod
    def among(data_keys: dict[str, Any]) -> "Habits":
        return TypeAdapter(Habits).validate_python(data_keys)

    @staticmethod
    def of_export(folder: Path) -> "Habits | None":
        if not (path := folder / HABITS_FILE).is_file():
            return None
        content = read_json_object(path)
        try:
            if content.get("format_version") in range(1, _FORMAT_VERSION + 1):
                return Habits.among(upgraded({"data": content})["data"])
        except (ValidationError, KeyError):
            pass
        raise InputError(f"{path} is damaged, or of a format after {_FORMAT_VERSION}. Upgrade llmtrain, or remove it.")

    @staticmethod
    def of_published(tokenizer: Tokenizer | None) -> "Habits":
        """What is usual for a model from elsewhere."""
        return Habits(
            _USUAL_SEQ_LEN, "auto", special_tokens=False, start_token=bool(tokenizer and tokenizer.start_ids())
        )

    def applied_to(self, config: DataConfig) -> DataConfig:
        return replace(config, **asdict(self))

    def to_bytes(self) -> bytes:
        return json_bytes({"format_version": _FORMAT_VERSION} | asdict(self))
