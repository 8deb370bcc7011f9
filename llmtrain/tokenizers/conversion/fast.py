"""Converts any tokenizer to the form that transformers runs: a `tokenizer.json` and its settings."""

import json
import logging
import re
import tempfile
import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

from llmtrain.storage.files import json_bytes
from llmtrain.tokenizers import side_files
from llmtrain.tokenizers.base import Tokenizer
from llmtrain.tokenizers.byte_level import ByteStrings
from llmtrain.tokenizers.conversion.from_bytes import longest_match_backend
from llmtrain.tokenizers.side_files import SIDE_FILES, Files
from llmtrain.tokenizers.subword import JSON_FILE, JsonTokenizer, SentencePieceTokenizer, added_tokens_of, bos_eos_ids

PLAIN_CLASS = "PreTrainedTokenizerFast"
"""The class that runs a `tokenizer.json` unchanged, in transformers 4 and 5. Other classes rebuild parts of it."""
_REPLACED_SETTINGS = (
    "add_prefix_space additional_special_tokens auto_map backend chat_template extra_special_tokens "
    "fast_tokenizer_files from_slow is_local model_specific_special_tokens split_special_tokens tokenizer_file"
)


def fast_tokenizer_of(tokenizer: Tokenizer) -> JsonTokenizer:
    """Return a `JsonTokenizer` that gives the same ids, with the special, start and end tokens as added tokens.

    Each stretch of text between special tokens is encoded as the original encodes it alone.
    """
    if isinstance(tokenizer, ByteStrings):
        backend = longest_match_backend(tokenizer.tokens, tokenizer.token_strings()[tokenizer.tokens.index(b"")])
    elif isinstance(tokenizer, SentencePieceTokenizer):
        backend = deepcopy(tokenizer.converted.backend)
    else:
        assert isinstance(tokenizer, JsonTokenizer)
        if {tokenizer.eod_id, *tokenizer.start_ids()} <= added_tokens_of(tokenizer.backend).keys():
            return tokenizer
        backend = deepcopy(tokenizer.backend)
    marks = {tokenizer.eod_id, *tokenizer.start_ids()} - added_tokens_of(backend).keys()
    backend.add_special_tokens([backend.id_to_token(number) for number in sorted(marks)])
    set_start_ids(backend, tokenizer.start_ids())
    end = added_tokens_of(backend)[tokenizer.eod_id]["content"]
    fast = JsonTokenizer(plain_files(backend, tokenizer, tokenizer.named_tokens), end)
    if isinstance(tokenizer, JsonTokenizer):
        fast.content_checksum = tokenizer.content_checksum
    return fast


def load_like_transformers(tokenizer: Tokenizer) -> JsonTokenizer:
    """Return what `AutoTokenizer` builds from the tokenizer's files, or `fast_tokenizer_of` if it cannot load them."""
    if isinstance(tokenizer, ByteStrings) or (loaded := _loaded_from_files(tokenizer)) is None:
        return fast_tokenizer_of(tokenizer)
    backend, end = loaded.backend_tokenizer, tokenizer.token_strings()[tokenizer.eod_id]
    backend.no_truncation()
    backend.no_padding()
    if backend.token_to_id(end) not in added_tokens_of(backend):
        backend.add_special_tokens([end])
    set_start_ids(backend, bos_eos_ids(backend)[0] or tokenizer.start_ids())
    defaults = {"padding_side": loaded.padding_side} if loaded.padding_side != "right" else {}
    result = JsonTokenizer(plain_files(backend, tokenizer, loaded.special_tokens_map, defaults), end)
    if isinstance(tokenizer, JsonTokenizer) and _pipeline(result.backend) == _pipeline(tokenizer.backend):
        result.content_checksum = tokenizer.content_checksum
    return result


def _pipeline(backend: Any) -> list[Any]:
    """Return all that determines a document's ids. Drop disabled options, which classes store differently."""

    def in_effect(part: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in part.items() if value and key != "trim_offsets"}

    saved = json.loads(backend.to_str(), object_hook=in_effect)
    words = [token for token in saved.get("added_tokens", []) if "special" not in token]
    return [words, backend.get_vocab_size(), *map(saved.get, ("normalizer", "pre_tokenizer", "model"))]


def _loaded_from_files(tokenizer: Tokenizer) -> Any:
    with tempfile.TemporaryDirectory() as name:
        for file, content in (tokenizer.files | {"config.json": json_bytes(dict(tokenizer.model_config))}).items():
            Path(name, file).parent.mkdir(exist_ok=True)
            Path(name, file).write_bytes(content)
        try:
            loaded = load_quietly(Path(name))
        except Exception:  # transformers raises many types for a folder that it cannot load.
            return None
    # Given files that its class does not read, transformers builds an empty tokenizer rather than fail.
    backend = getattr(loaded, "backend_tokenizer", None)
    return loaded if backend and 2 * backend.get_vocab_size() > tokenizer.vocab_size else None


def load_quietly(folder: Path, class_name: str = "AutoTokenizer") -> Any:
    """Load a tokenizer with transformers, without its warnings and without running code from the folder."""
    import transformers

    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            return getattr(transformers, class_name).from_pretrained(folder, trust_remote_code=False)
    finally:
        logger.setLevel(level)


def set_start_ids(backend: Any, start_ids: list[int]) -> None:
    """Make the post-processor put these ids before a text, and none after it."""
    from tokenizers import processors

    is_template = isinstance(backend.post_processor, processors.TemplateProcessing)
    if bos_eos_ids(backend) == (start_ids, []) and not is_template:
        return
    backend.post_processor = None
    if start_ids:
        tokens = list(map(backend.id_to_token, start_ids))
        name = re.sub(r"[$:]", "_", "".join(tokens))  # Converters compare it with bos_token; these two are syntax.
        start = {"id": name, "ids": start_ids, "tokens": tokens}
        backend.post_processor = processors.TemplateProcessing([name, "$A"], [name, "$A", name, "$B:1"], [start])


def plain_files(
    backend: Any, original: Tokenizer, named_tokens: dict[str, str], defaults: dict[str, Any] | None = None
) -> Files:
    """Return the files of `original`, rewritten so that transformers 4 and 5 run `backend` unchanged.

    They name only tokens that `backend` has as added tokens, since transformers would add any other.
    """
    added = added_tokens_of(backend)
    spellings = {token["content"] for token in added.values()}
    named = {role: token for role, token in named_tokens.items() if token in spellings}
    settings = {
        key: value
        for key, value in ((defaults or {}) | side_files.settings_in(original.files)).items()
        if key not in _REPLACED_SETTINGS.split() and (value is None or not key.endswith("_token"))
    }
    settings |= named | {
        "tokenizer_class": PLAIN_CLASS,
        "added_tokens_decoder": {str(number): token for number, token in added.items()},
        "add_bos_token": bool(bos_eos_ids(backend)[0]),
        "add_eos_token": False,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],  # `generate` refuses token_type_ids.
    }
    if unnamed := [token for token in side_files.unnamed_tokens_in(original.files) if token in spellings]:
        settings["additional_special_tokens"] = unnamed
    if custom := {role: token for role, token in named.items() if role not in side_files.ROLES}:
        settings["extra_special_tokens"] = custom
    if getattr(backend.pre_tokenizer, "add_prefix_space", False):
        settings["add_prefix_space"] = True  # Or transformers 4 turns it off.
    files = {name: data for name, data in original.files.items() if not any(map(Path(name).match, SIDE_FILES))}
    files[JSON_FILE] = _serialized(backend, original)
    files[side_files.SETTINGS] = json_bytes(dict(sorted(settings.items())))
    return files | side_files.template_files(original.chat_templates)


def _serialized(backend: Any, original: Tokenizer) -> bytes:
    """Serialise `backend` with the original unigram scores. A load can change their last digit, and so the ids."""
    if type(backend.model).__name__ != "Unigram" or not isinstance(original, JsonTokenizer):
        return backend.to_str().encode()
    saved, scores = json.loads(backend.to_str()), dict(json.loads(original.files[JSON_FILE])["model"]["vocab"])
    saved["model"]["vocab"] = [(piece, scores.get(piece, score)) for piece, score in saved["model"]["vocab"]]
    return json.dumps(saved, ensure_ascii=False, separators=(",", ":")).encode()
