"""Trains a tokenizer. A new one is an extension too: of the 256 bytes and the chat markers."""

import json
from collections.abc import Sequence
from typing import Any

import tokenizers

from llmtrain.errors import InputError
from llmtrain.tokenizers import STORED_FILE
from llmtrain.tokenizers.base import Tokenizer
from llmtrain.tokenizers.byte_level import BytesTokenizer, WorldTokenizer
from llmtrain.tokenizers.conversion.export import transformers_files
from llmtrain.tokenizers.conversion.fast import plain_files
from llmtrain.tokenizers.conversion.from_bytes import byte_level_backend, printable
from llmtrain.tokenizers.merges import add_merges
from llmtrain.tokenizers.side_files import SETTINGS, template_files
from llmtrain.tokenizers.subword import JSON_FILE, JsonTokenizer

_SPLIT_PATTERN = "qwen2"  # llama.cpp knows it, and it keeps digits apart.
_END, _CHAT_MARKERS = "<|endoftext|>", ["<|im_start|>", "<|im_end|>"]
_CHAT_TEMPLATE = r"""{%- for turn in messages %}
    {{- '<|im_start|>' ~ turn.role ~ '\n' }}
    {{- turn.content + '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' }}"""


def untrained_tokenizer(split_pattern: str | None) -> JsonTokenizer:
    """Return a byte-level BPE that has chat markers and a chat template, but no merges yet."""
    backend = _bytes_backend(split_pattern or _SPLIT_PATTERN)
    backend.add_special_tokens(_CHAT_MARKERS)
    files = plain_files(backend, BytesTokenizer(), {"eos_token": _END, "pad_token": _END})
    return JsonTokenizer(files | template_files({"default": _CHAT_TEMPLATE}), _END)


def as_bpe(base: Tokenizer, name: str) -> JsonTokenizer:
    """Return `base` as a BPE in a tokenizer.json, with the same ids, start token, end token and chat templates."""
    if isinstance(base, WorldTokenizer):
        raise _cannot_extend(name, "takes the longest match, and has no merges to continue")
    exported = transformers_files(
        base, adds_start=bool(base.start_ids()), chat_templates=None, may_need_remote_code=False
    )
    # The base's own vocabulary file is left out, since some tools would prefer it to the extended one.
    files = {file: exported[file] for file in (JSON_FILE, SETTINGS)} | template_files(base.chat_templates)
    if isinstance(base, BytesTokenizer):
        files[JSON_FILE] = _bytes_backend(_SPLIT_PATTERN).to_str().encode()
    bpe = JsonTokenizer(files, json.loads(exported[STORED_FILE])["eod_token"])
    model = bpe.backend.model
    if not isinstance(model, tokenizers.models.BPE):
        raise _cannot_extend(name, f"is a {type(model).__name__} model, and has no merges to continue")
    for option in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"):
        if getattr(model, option):
            raise _cannot_extend(name, f"is a BPE with the option {option}")
    return bpe


def train_tokenizer(start: JsonTokenizer, texts: Sequence[str], vocab_size: int) -> JsonTokenizer:
    """Extend `start` to `vocab_size` tokens, or to as many as the texts yield."""
    saved = json.loads(start.backend.to_str())
    add_merges(saved, texts, vocab_size - start.vocab_size)
    content = json.dumps(saved, ensure_ascii=False, separators=(",", ":")).encode()
    return JsonTokenizer(start.files | {JSON_FILE: content}, start.token_strings()[start.eod_id])


def _bytes_backend(split_pattern: str) -> Any:
    """Return a BPE with the ids of the tokenizer `bytes`."""
    model = tokenizers.models.BPE({printable(bytes([byte])): byte for byte in range(256)}, [])
    backend = byte_level_backend(model, split_pattern)
    backend.add_special_tokens([_END])
    return backend


def _cannot_extend(name: str, reason: str) -> InputError:
    return InputError(
        f"{name} cannot be extended: it {reason}. Continue training its model with the tokenizer as it is, or leave "
        "out --extend to train a new tokenizer for a new model."
    )
