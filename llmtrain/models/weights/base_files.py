"""A published model's files other than its weights and tokenizer. Checkpoints carry them into exports."""

from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from llmtrain.errors import InputError
from llmtrain.storage.files import json_bytes, json_object, read_bytes, safe_glob
from llmtrain.tokenizers import load_folder_tokenizer

CONFIG, GENERATION = "config.json", "generation_config.json"
TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
CODE = "*.py"
# Glob patterns, also used for hub downloads. The model card is left behind, since it describes the base.
INHERITED_FILES = [
    CONFIG,
    GENERATION,
    "*processor_config.json",
    CODE,
    "*协议*",  # "Agreement", as some Chinese models call their licence.
    "*[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*",
    "N[Oo][Tt][Ii][Cc][Ee]*",
    "COPYING*",
    "*USE_POLICY*",
    "TERMS*",
]
_RECORD = "llmtrain_base.json"


@dataclass(frozen=True)
class BaseFiles:
    files: dict[str, bytes] = field(default_factory=dict)
    tokens: dict[str, str] = field(default_factory=dict)
    """The base tokenizer's text for each token id that its configs name. A run may use another tokenizer."""
    seq_len: int = 0
    """The longest sequence length at which any run has trained these weights."""

    @staticmethod
    def from_folder(folder: Path) -> "BaseFiles":
        paths = {path for pattern in INHERITED_FILES for path in safe_glob(folder, pattern) if path.is_file()}
        files = {path.name: read_bytes(path) for path in sorted(paths)}
        configs = [json_object(files[name], folder / name) for name in (CONFIG, GENERATION) if name in files]
        if not any("auto_map" in config for config in configs):  # Then they are scripts, not the model's code.
            files = without_code(files)
        named = {n for config in configs for key in config if key.endswith("_token_id") for n in ids_in(config[key])}
        token_texts: list[str] = []
        with suppress(InputError):  # The base's own tokenizer need not load.
            token_texts = tokenizer.token_strings() if named and (tokenizer := load_folder_tokenizer(folder)) else []
        return BaseFiles(files, {str(n): token_texts[n] for n in sorted(named) if n < len(token_texts)})

    @staticmethod
    def from_stored(stored: dict[str, bytes]) -> "BaseFiles":
        files = dict(stored)
        return BaseFiles(files, **json_object(files.pop(_RECORD), Path(_RECORD)))

    def to_stored(self) -> dict[str, bytes]:
        return self.files | {_RECORD: json_bytes({"tokens": self.tokens, "seq_len": self.seq_len})}

    def settings(self, name: str = CONFIG) -> dict[str, Any]:
        return json_object(self.files[name], Path(name)) if name in self.files else {}


def without_code(files: dict[str, bytes]) -> dict[str, bytes]:
    return {name: content for name, content in files.items() if not fnmatchcase(name, CODE)}


def ids_in(value: Any) -> list[int]:
    """The token ids in a config value, which may be null, one id or a list."""
    return [number for number in (value if isinstance(value, list) else [value]) if type(number) is int and number >= 0]
