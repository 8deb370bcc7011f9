"""Finding, loading and storing a tokenizer of any kind."""

import json
from pathlib import Path

from llmtrain import hub
from llmtrain.data.tokenizers.base import Tokenizer
from llmtrain.data.tokenizers.byte_level import WORLD_FILE, BytesTokenizer, WorldTokenizer, published_world_vocabulary
from llmtrain.data.tokenizers.subword import SIDE_FILES, JsonTokenizer, SentencePieceTokenizer, convert_older_folder
from llmtrain.errors import InputError
from llmtrain.files import json_bytes, read_json_object

__all__ = [
    "HUB_FILES",
    "Tokenizer",
    "lasting_name",
    "load_tokenizer",
    "stored_files",
    "tokenizer_in",
    "vocabulary_listing",
]

_OUR_FILE, _FORMAT_VERSION = "llmtrain_tokenizer.json", 1
_FILES = {
    JsonTokenizer.kind: "tokenizer.json",
    SentencePieceTokenizer.kind: "tokenizer.model",
    WorldTokenizer.kind: WORLD_FILE,
}
HUB_FILES = [*_FILES.values(), "vocab.json", "merges.txt", "config.json", _OUR_FILE, *SIDE_FILES]


def load_tokenizer(name: str, eod_token: str | None = None) -> Tokenizer:
    """`bytes`, `rwkv_world`, a hub name, a folder, a `tokenizer.json`, a sentencepiece `.model` or a World `.txt`."""
    if name == "bytes":
        return _ending_with(BytesTokenizer(), eod_token)
    path = published_world_vocabulary() if name == "rwkv_world" else hub.locate(name, HUB_FILES, "tokenizer")
    tokenizer = tokenizer_in(path, eod_token) if path.is_dir() else _load_file(path, eod_token)
    if tokenizer is None and len(others := [*path.glob("*tokenizer.json"), *path.glob("*.model")]) == 1:
        return _load_file(others[0], eod_token)
    if tokenizer is None:
        raise InputError(f"{name} holds no tokenizer.json, tokenizer.model or {WORLD_FILE}. Name the file itself.")
    return tokenizer


def lasting_name(name: str) -> str:
    """A spelling of a tokenizer's name that holds in any working directory."""
    return name if name in ("bytes", "rwkv_world") else hub.absolute(name)


def tokenizer_in(folder: Path, eod_token: str | None = None) -> Tokenizer | None:
    """The tokenizer of a model's or a checkpoint's folder, if it has one."""
    if (folder / "tokenizer").is_dir():
        folder = folder / "tokenizer"
    stored = {}
    if (folder / _OUR_FILE).is_file():
        stored = read_json_object(folder / _OUR_FILE)
        if stored.get("format_version") != _FORMAT_VERSION:
            raise InputError(f"{folder / _OUR_FILE} is not of format {_FORMAT_VERSION}. Upgrade llmtrain.")
    kind, eod_token = stored.get("kind"), eod_token or stored.get("eod_token")
    if kind == BytesTokenizer.kind:
        return _ending_with(BytesTokenizer(), eod_token)
    # An export has the original beside its conversion for transformers, whose settings may add no start token.
    for _, name in sorted(_FILES.items(), key=lambda item: item[0] != kind):
        if (folder / name).is_file():
            tokenizer = _load_file(folder / name, eod_token)
            if isinstance(tokenizer, SentencePieceTokenizer):
                tokenizer.adds_start = bool(stored.get("adds_start", tokenizer.adds_start))
            return tokenizer
    return convert_older_folder(folder, eod_token) if (folder / "vocab.json").is_file() else None


def stored_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """The files of a folder from which `tokenizer_in` gives this tokenizer back."""
    ours = {
        "format_version": _FORMAT_VERSION,
        "kind": tokenizer.kind,
        "eod_token": tokenizer.token_strings()[tokenizer.eod_id],
        "adds_start": bool(tokenizer.start_ids()),
    }
    return tokenizer.files | {_OUR_FILE: json_bytes(ours)}


def vocabulary_listing(tokenizer: Tokenizer | None, vocab_size: int) -> bytes:
    """One JSON string a line for each row of the embedding: its token, or its id where it has none."""
    tokens = tokenizer.token_strings()[:vocab_size] if tokenizer else []
    tokens += map(str, range(len(tokens), vocab_size))
    listing = "".join(json.dumps(token, ensure_ascii=False) + "\n" for token in tokens)
    # JSON allows these raw, but `str.splitlines` and many editors break the line there.
    return listing.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}).encode()


def _load_file(path: Path, eod_token: str | None) -> Tokenizer:
    match path.suffix.lower():
        case ".json":
            return JsonTokenizer(path, eod_token)
        case ".model":
            return SentencePieceTokenizer(path, eod_token)
        case ".txt":
            return _ending_with(WorldTokenizer(path), eod_token)
    raise InputError(f"{path} is no known kind of tokenizer. Name a .json, a sentencepiece .model or a World .txt.")


def _ending_with(tokenizer: Tokenizer, eod_token: str | None) -> Tokenizer:
    if eod_token and eod_token != tokenizer.token_strings()[tokenizer.eod_id]:
        tokenizer.eod_id = tokenizer.id_of(eod_token)
    return tokenizer
