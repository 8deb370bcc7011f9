"""The text format that a model was trained on, so that `generate` and `eval` can use the same one."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from llmtrain.config.data import DataConfig, Template
from llmtrain.data.chat.builtin import is_builtin
from llmtrain.errors import InputError
from llmtrain.storage.files import json_bytes, read_json_object
from llmtrain.tokenizers import Tokenizer

DEFAULTS_FILE = "llmtrain_data.json"
_FORMAT_VERSION = 2
_USUAL_SEQ_LEN = 1024


@dataclass(frozen=True)
class InferenceDefaults:
    """Each field is the run's `data.*` key of that name, except for `eval_seq_len`."""

    seq_len: int
    eval_seq_len: int
    template: Template
    special_tokens: bool
    start_token: bool
    seed: int | None = None

    @staticmethod
    def from_run_config(config: dict[str, Any]) -> "InferenceDefaults":
        keys = config["data"] | {"eval_seq_len": config["eval"]["seq_len"]}
        return TypeAdapter(InferenceDefaults).validate_python(keys)

    @staticmethod
    def from_export(folder: Path) -> "InferenceDefaults | None":
        if not (path := folder / DEFAULTS_FILE).is_file():
            return None
        content = read_json_object(path)
        with suppress(ValidationError, KeyError):
            if content.get("format_version") in range(1, _FORMAT_VERSION + 1):
                format_1_defaults = {"start_token": content["template"] == "llama2", "eval_seq_len": content["seq_len"]}
                defaults = TypeAdapter(InferenceDefaults).validate_python(format_1_defaults | content)
                trained, file = defaults.template, folder / "chat_template.jinja"
                was_exported = content["format_version"] > 1 and trained != "auto" and file.is_file()
                # If the user has replaced the exported template, use theirs, as transformers would.
                is_edited = was_exported and not is_builtin(file.read_text("utf-8", "replace"), trained)
                return replace(defaults, template="tokenizer") if is_edited else defaults
        raise InputError(f"{path} is damaged, or newer than format {_FORMAT_VERSION}. Upgrade llmtrain, or remove it.")

    @staticmethod
    def for_external_model(tokenizer: Tokenizer | None) -> "InferenceDefaults":
        start_token = bool(tokenizer and tokenizer.start_ids())
        return InferenceDefaults(_USUAL_SEQ_LEN, _USUAL_SEQ_LEN, "auto", special_tokens=False, start_token=start_token)

    def applied_to(self, config: DataConfig) -> DataConfig:
        return replace(config, template=self.template, special_tokens=self.special_tokens, start_token=self.start_token)

    def to_bytes(self) -> bytes:
        return json_bytes({"format_version": _FORMAT_VERSION} | asdict(self))
