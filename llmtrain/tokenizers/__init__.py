"""Finds, loads and stores tokenizers of every kind. Start with `load_tokenizer` below and the interface in `base.py`.

`byte_level.py` and `subword.py` implement that interface, and `conversion/` converts tokenizers for transformers.
`training.py` trains and extends tokenizers, and `extension.py` recognises an extension.
"""

import json
from pathlib import Path
from typing import Any

from llmtrain.errors import InputError, first_line
from llmtrain.storage import hub
from llmtrain.storage.files import json_bytes, read_bytes, read_json_object
from llmtrain.tokenizers.base import Tokenizer
from llmtrain.tokenizers.byte_level import WORLD_FILE, BytesTokenizer, WorldTokenizer, published_world_vocabulary
from llmtrain.tokenizers.conversion.fast import load_quietly, plain_files
from llmtrain.tokenizers.conversion.from_bytes import holds_ranks, ranks_backend
from llmtrain.tokenizers.side_files import SIDE_FILES, Files, added_tokens_in, end_token_in, read_side_files
from llmtrain.tokenizers.subword import JSON_FILE, PIECES_FILE, JsonTokenizer, SentencePieceTokenizer

STORED_FILE, _FORMAT_VERSION = "llmtrain_tokenizer.json", 2
"""`STORED_FILE` holds the settings that a tokenizer's own files lack."""
_FILES = {JsonTokenizer.kind: JSON_FILE, SentencePieceTokenizer.kind: PIECES_FILE, WorldTokenizer.kind: WORLD_FILE}
_OTHER_NAMES = ("*.tiktoken", "tiktoken.model", "spiece.model", "sentencepiece*.model")
"""Vocabulary files that, like `_FILES`, use the folder's side files. A file of any other name is loaded alone."""
HUB_FILES = [*_FILES.values(), *_OTHER_NAMES, "vocab.json", "merges.txt", "config.json", STORED_FILE, *SIDE_FILES]


def load_tokenizer(name: str, eod_token: str | None = None, split_pattern: str | None = None) -> Tokenizer:
    """Load `bytes`, `rwkv_world`, a hub name, a folder, or a tokenizer.json, sentencepiece, tiktoken or World file."""
    if name == "bytes":
        _refuse_pattern(split_pattern, name)
        return _with_eod_token(BytesTokenizer(), eod_token)
    path = published_world_vocabulary() if name == "rwkv_world" else hub.locate(name, HUB_FILES, "tokenizer")
    if not path.is_dir():
        return _load_file(path, eod_token, split_pattern)
    if tokenizer := load_folder_tokenizer(path, eod_token, split_pattern):
        return tokenizer
    if len(others := [*path.glob("*tokenizer.json"), *path.glob("*.model")]) == 1:
        return _load_file(others[0], eod_token, split_pattern)
    raise InputError(f"{name} holds no tokenizer.json, tokenizer.model or {WORLD_FILE}. Name the file itself.")


def absolute_name(name: str) -> str:
    """Return a form of a tokenizer's name that is valid in any working directory."""
    return name if name in ("bytes", "rwkv_world") else hub.absolute(name)


def load_folder_tokenizer(
    folder: Path, eod_token: str | None = None, split_pattern: str | None = None
) -> Tokenizer | None:
    """Load the tokenizer of a model's or a checkpoint's folder. Return None if it has none."""
    if (folder / "tokenizer").is_dir():
        folder = folder / "tokenizer"
    stored = _read_stored(folder)
    kind, eod_token = stored.get("kind"), eod_token or stored.get("eod_token")
    if kind == BytesTokenizer.kind:
        _refuse_pattern(split_pattern, folder)
        tokenizer = _with_eod_token(BytesTokenizer(), eod_token)
        tokenizer.files = read_side_files(folder)
        return tokenizer
    # An export has the original beside its conversion for transformers.
    for _, name in sorted(_FILES.items(), key=lambda item: item[0] != kind):
        if (folder / name).is_file():
            return _load_file(folder / name, eod_token, split_pattern, stored)
    if (folder / "vocab.json").is_file():
        _refuse_pattern(split_pattern, folder)
        return _convert_older_folder(folder, eod_token)
    others = [path for pattern in _OTHER_NAMES for path in folder.glob(pattern)]
    return _load_file(others[0], eod_token, split_pattern) if len(others) == 1 else None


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


def _read_stored(folder: Path) -> dict[str, Any]:
    """Read the stored settings. They are empty for a folder that llmtrain did not write."""
    if not (folder / STORED_FILE).is_file():
        return {}
    stored = read_json_object(folder / STORED_FILE)
    if stored.get("format_version") == 1:
        return stored | {"ignores_added_tokens": True}
    if stored.get("format_version") != _FORMAT_VERSION:
        raise InputError(f"{folder / STORED_FILE} is not of format {_FORMAT_VERSION} or older. Upgrade llmtrain.")
    return stored


def vocabulary_listing(tokenizer: Tokenizer | None, vocab_size: int) -> bytes:
    """Return one line of JSON for each row of the embedding: its token, or its id if it has no token."""
    tokens = tokenizer.token_strings()[:vocab_size] if tokenizer else []
    tokens += map(str, range(len(tokens), vocab_size))
    listing = "".join(json.dumps(token, ensure_ascii=False) + "\n" for token in tokens)
    # JSON allows these raw, but `str.splitlines` and many editors break the line there.
    return listing.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}).encode()


def _load_file(
    path: Path, eod_token: str | None, split_pattern: str | None, stored: dict[str, Any] | None = None
) -> Tokenizer:
    suffix, stored = path.suffix.lower(), stored or {}
    if suffix not in (".json", ".model", ".tiktoken", ".txt"):
        raise InputError(
            f"{path} is not a known tokenizer type. Name a .json, a sentencepiece .model, a .tiktoken or a World .txt."
        )
    has_side_files = any(map(path.match, (*_FILES.values(), *_OTHER_NAMES)))
    content, side = read_bytes(path), read_side_files(path.parent) if has_side_files else {}
    if suffix == ".tiktoken" or (suffix == ".model" and holds_ranks(content)):
        return _from_ranks(content, side, path, eod_token or end_token_in(side), split_pattern)
    _refuse_pattern(split_pattern, path)

    ignores_added_tokens = bool(stored.get("ignores_added_tokens"))
    tokenizer: Tokenizer
    if suffix == ".txt":
        tokenizer = _with_eod_token(WorldTokenizer(path), eod_token)
        tokenizer.files |= side if stored else {}  # An export's chat template.
    elif suffix == ".model":
        tokenizer = SentencePieceTokenizer({PIECES_FILE: content} | side, eod_token, path, ignores_added_tokens)
        tokenizer.adds_start = bool(stored.get("adds_start", tokenizer.adds_start))
    else:
        tokenizer = JsonTokenizer({JSON_FILE: content} | side, eod_token, path, ignores_added_tokens)
    tokenizer.content_checksum = stored.get("checksums", {}).get(tokenizer.files_checksum, tokenizer.content_checksum)
    if has_side_files:
        tokenizer.model_config = _model_config(path.parent) or stored.get("model_config", {})
    return tokenizer


def _model_config(folder: Path) -> dict[str, str]:
    config = read_json_object(folder / "config.json") if (folder / "config.json").is_file() else {}
    return {key: config[key] for key in ("model_type", "model_name", "tokenizer_class") if config.get(key)}


def _from_ranks(content: bytes, side: Files, path: Path, end: str | None, split_pattern: str | None) -> Tokenizer:
    from tokenizers import AddedToken

    backend = ranks_backend(content, path, split_pattern, end)
    backend.add_tokens([AddedToken(**token) for token in added_tokens_in(side, backend.get_vocab(), {}, path).values()])
    backend.add_special_tokens([end])
    bare = JsonTokenizer({JSON_FILE: backend.to_str().encode()} | side, end, path)
    return JsonTokenizer(plain_files(bare.backend, bare, bare.named_tokens), end, path)


def _convert_older_folder(folder: Path, eod_token: str | None) -> Tokenizer:
    """Load a folder with only `vocab.json` and `merges.txt`, or the like, by having transformers convert it."""
    try:
        converted = load_quietly(folder)
        content = converted.backend_tokenizer.to_str().encode()
    except Exception as error:  # transformers raises many types here.
        raise InputError(f"Cannot load the tokenizer in {folder}: {first_line(error)}.") from None
    files = {JSON_FILE: content} | read_side_files(folder)
    tokenizer = JsonTokenizer(files, eod_token or converted.eos_token, folder / "vocab.json")
    tokenizer.model_config = _model_config(folder)
    return tokenizer


def _refuse_pattern(split_pattern: str | None, tokenizer: Path | str) -> None:
    if split_pattern:
        raise InputError(f"data.split_pattern is only for tiktoken ranks, which {tokenizer} does not hold. Unset it.")


def _with_eod_token(tokenizer: Tokenizer, eod_token: str | None) -> Tokenizer:
    if eod_token and eod_token != tokenizer.token_strings()[tokenizer.eod_id]:
        tokenizer.eod_id = tokenizer.id_of(eod_token)
    return tokenizer
