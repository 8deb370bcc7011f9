"""How a model of ours was given its text in training, so that `generate` and `eval` give it text in the same way."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from llmtrain.config.values import Template
from llmtrain.errors import InputError
from llmtrain.files import json_bytes, read_json_object

HABITS_FILE = "llmtrain_data.json"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Habits:
    """The fields are `data.*` keys."""

    seq_len: int
    template: Template
    special_tokens: bool

    @staticmethod
    def among(data_keys: dict[str, Any]) -> "Habits":
        return TypeAdapter(Habits).validate_python(data_keys)

    @staticmethod
    def of_export(folder: Path) -> "Habits | None":
        if not (path := folder / HABITS_FILE).is_file():
            return None
        content = read_json_object(path)
        try:
            if content.get("format_version") == _FORMAT_VERSION:
                return Habits.among(content)
        except ValidationError:
            pass
        raise InputError(f"{path} is damaged, or not of format {_FORMAT_VERSION}. Upgrade llmtrain, or remove it.")

    def to_bytes(self) -> bytes:
        return json_bytes({"format_version": _FORMAT_VERSION} | asdict(self))
