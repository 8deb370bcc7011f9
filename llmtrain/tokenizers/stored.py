"""`llmtrain_tokenizer.json`, which stores the settings that a tokenizer's own files lack."""

from pathlib import Path
from typing import Any

from llmtrain.errors import InputError
from llmtrain.storage.files import json_bytes, read_json_object
from llmtrain.tokenizers.base import Tokenizer

STORED_FILE, _FORMAT_VERSION = "llmtrain_tokenizer.json", 2


def stored_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Return the files from which `load_folder_tokenizer` loads this tokenizer. A name may include a subfolder."""
    ours = {
        "format_version": _FORMAT_VERSION,
        "kind": tokenizer.kind,
        "eod_token": tokenizer.token_strings()[tokenizer.eod_id],
        "adds_start": bool(tokenizer.start_ids()),
        "ignores_added_tokens": tokenizer.ignores_added_tokens,
        "model_config": dict(tokenizer.model_config),
        # Files that were rewritten without changing any id keep the fingerprint, until somebody edits them.
        "checksums": {tokenizer.files_checksum: tokenizer.content_checksum} if tokenizer.files_checksum else {},
    }
    return tokenizer.files | {STORED_FILE: json_bytes(ours)}


def read_stored(folder: Path) -> dict[str, Any]:
    """Read the stored settings. They are empty for a folder that llmtrain did not write."""
    if not (folder / STORED_FILE).is_file():
        return {}
    stored = read_json_object(folder / STORED_FILE)
    if stored.get("format_version") == 1:
        return stored | {"ignores_added_tokens": True}
    if stored.get("format_version") != _FORMAT_VERSION:
        raise InputError(f"{folder / STORED_FILE} is not of format {_FORMAT_VERSION} or older. Upgrade llmtrain.")
    return stored
