"""Writes the files from which transformers loads a tokenizer, and checks that they give the ids of training."""

import copy
import json
import random
from pathlib import Path
from typing import Any

from llmtrain.errors import Failure, first_line
from llmtrain.storage.files import json_bytes, read_json_object
from llmtrain.tokenizers import Tokenizer, stored_files
from llmtrain.tokenizers.conversion import fast
from llmtrain.tokenizers.conversion.fast import PLAIN_CLASS
from llmtrain.tokenizers.side_files import SETTINGS, Files, settings_in, template_files
from llmtrain.tokenizers.subword import PIECES_FILE, JsonTokenizer, SentencePieceTokenizer, added_tokens_of

_PROBES = (
    "",
    " ",
    "\n",
    "The ferry leaves at nine. Isn't it late? WE'LL see .",
    " Two  spaces,\ta tab, 3.14159 and 1234567;\n\n    indented\r\nand trailing  ",
    "def f(x):\n" + " " * 21 + "return x_1 ** 2  # __init__ -> {}\n\n\n",
    "caf\u00e9 cafe\u0301 \uff21\ufb01 \u2460\u00b2 \u00a0\u200b\u3000 \u2581 Vie\u0323\u0302t \u1112\u1161\u11ab",
    "\u6e05\u6668\u7684\u83dc\u5e02\u573a\uff0c\u041f\u0440\u0438\u0432\u0435\u0442 \u0928\u092e\u0938\u094d",
    "\U0001f642\U0001f469\u200d\U0001f4bb \x01\x7f <0x41> <b>",
)
_VOCABULARY_PROBES, _TOKENS_IN_A_PROBE = 400, 12
_UNKNOWN = "\u2047"  # How sentencepiece decodes an unknown character.
_OWN_CLASS_FILE = "tokenization_as_saved.py"
_OWN_CLASS = f'''from transformers import {PLAIN_CLASS}


class TokenizerAsSaved({PLAIN_CLASS}):
    """Runs tokenizer.json as it is. The folder loads just as well without trust_remote_code."""
'''


def transformers_files(
    tokenizer: Tokenizer,
    *,
    adds_start: bool,
    chat_templates: dict[str, str] | None,
    may_need_remote_code: bool,
    model_type: str | None = None,
) -> Files:
    """Return all of an export's tokenizer files, including those of `stored_files`.

    `chat_templates` replace the tokenizer's own. `model_type` is that of the export's config.json.
    """
    converted = fast.fast_tokenizer_of(tokenizer)
    backend, end = copy.deepcopy(converted.backend), added_tokens_of(converted.backend)[converted.eod_id]["content"]
    templates = tokenizer.chat_templates if chat_templates is None else chat_templates
    original = settings_in(tokenizer.files)
    # A tokenizer class of transformers, if the files select one, brings its own named tokens.
    selection = original.get("tokenizer_class") or tokenizer.model_config
    theirs = fast.load_like_transformers(tokenizer) if selection and selection != PLAIN_CLASS else converted
    named = theirs.named_tokens | converted.named_tokens
    # A template that ends turns with `eos_token` must render as it did in training.
    if not ("eos_token" in named and any("eos_token" in template for template in templates.values())):
        named["eos_token"] = end
    start_ids = _start_ids(tokenizer) if adds_start else []
    if start_ids:
        named.setdefault("bos_token", backend.id_to_token(start_ids[0]))
    unregistered = (token for token in named.values() if backend.token_to_id(token) not in added_tokens_of(backend))
    backend.add_special_tokens([token for token in unregistered if backend.token_to_id(token) is not None])
    fast.set_start_ids(backend, start_ids)

    side = {key: value for key, value in settings_in(theirs.files).items() if key == "padding_side"}
    files = fast.plain_files(backend, tokenizer, named, side)
    files = {name: content for name, content in files.items() if not name.endswith(".jinja")}
    settings = json.loads(files[SETTINGS])
    if may_need_remote_code and "auto_map" in original and original.get("tokenizer_class") != PLAIN_CLASS:
        settings |= {key: original[key] for key in ("auto_map", "tokenizer_class") if key in original}
    elif model_type and _ignores_named_class(model_type, JsonTokenizer(files, end)):
        settings["auto_map"] = {"AutoTokenizer": [None, f"{Path(_OWN_CLASS_FILE).stem}.TokenizerAsSaved"]}
        files[_OWN_CLASS_FILE] = _OWN_CLASS.encode()
    files |= {SETTINGS: json_bytes(settings)} | template_files(templates)
    return stored_files(_with_files(tokenizer, files))


def _start_ids(tokenizer: Tokenizer) -> list[int]:
    if start_ids := tokenizer.start_ids():
        return start_ids
    if (start := tokenizer.named_tokens.get("bos_token")) in tokenizer.token_strings():
        return [tokenizer.id_of(start)]
    raise Failure("The model was trained with a start token, but this tokenizer has none. Export with its own.")


def _ignores_named_class(model_type: str, plain: JsonTokenizer) -> bool:
    """For a few model types, such as qwen2, transformers 5 ignores the named class unless there is an `auto_map`."""
    plain.model_config = {"model_type": model_type}
    return fast.load_like_transformers(plain).content_checksum != plain.content_checksum


def _with_files(tokenizer: Tokenizer, files: Files) -> Tokenizer:
    """Return the tokenizer that llmtrain will read from the export."""
    if isinstance(tokenizer, JsonTokenizer):
        rewritten = JsonTokenizer(files, tokenizer.token_strings()[tokenizer.eod_id])
        rewritten.content_checksum = tokenizer.content_checksum
        return rewritten
    if isinstance(tokenizer, SentencePieceTokenizer):
        return SentencePieceTokenizer(files, tokenizer.token_strings()[tokenizer.eod_id], Path(PIECES_FILE))
    same = copy.copy(tokenizer)
    same.files = files
    return same


def load_exported(folder: Path) -> Any:
    """Load an export's tokenizer with transformers. If it names the authors' own class, load its tokenizer.json."""
    is_plain = read_json_object(folder / SETTINGS).get("tokenizer_class") == PLAIN_CLASS
    try:
        return fast.load_quietly(folder, "AutoTokenizer" if is_plain else PLAIN_CLASS)
    except Exception as error:  # transformers raises many types here.
        raise Failure(f"transformers cannot load the exported tokenizer: {first_line(error)}.") from None


def verify_ids(loaded: Any, tokenizer: Tokenizer, *, adds_start: bool) -> None:
    """Fail unless `loaded` encodes and decodes as `tokenizer` does, with default arguments."""
    start = _start_ids(tokenizer) if adds_start else []
    special = {token.content: n for n, token in loaded.added_tokens_decoder.items() if token.special}
    special |= tokenizer.special_ids
    ordinary = sorted(set(range(tokenizer.vocab_size)) - set(special.values()))
    rng = random.Random(0)
    built = [tokenizer.decode(rng.choices(ordinary, k=_TOKENS_IN_A_PROBE)) for _ in range(_VOCABULARY_PROBES)]
    last = [f"a {tokenizer.decode([number])} b" for number in ordinary[-_VOCABULARY_PROBES:]]  # The added ones.
    texts = [text for text in (*_PROBES, *built, *last) if not any(token in text for token in special)]

    for text, theirs in zip(texts, loaded(texts, verbose=False)["input_ids"] if texts else [], strict=True):
        ours = tokenizer.encode(text)
        if theirs != start + ours and not _is_tie(tokenizer, start + ours, theirs):
            raise Failure(f"The exported tokenizer encodes {text!r} as {theirs}, but training saw {start + ours}.")
        is_lossless = tokenizer.decode(ours) == text and _UNKNOWN not in text
        if is_lossless and (decoded := loaded.decode(ours)) != text:
            raise Failure(f"The exported tokenizer decodes the ids of {text!r} as {decoded!r}.")
    for token, number in tokenizer.special_ids.items():
        if number not in (theirs := loaded(token)["input_ids"])[len(start) :]:
            raise Failure(f"The exported tokenizer encodes {token!r} as {theirs}, but its id is {number}.")


def _is_tie(tokenizer: Tokenizer, ours: list[int], theirs: list[int]) -> bool:
    """A unigram model scores `0 00` and `00 0` alike, and sentencepiece's rounding errors choose between them."""
    return (
        isinstance(tokenizer, SentencePieceTokenizer)
        and type(tokenizer.converted.backend.model).__name__ == "Unigram"
        and sorted(ours) == sorted(theirs)
        and tokenizer.decode(ours) == tokenizer.decode(theirs)
    )
