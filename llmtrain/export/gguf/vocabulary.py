"""A tokenizer as one of llama.cpp's three kinds: longest match, byte-level BPE, or sentencepiece's BPE."""

import json
from collections.abc import Sequence
from typing import Any, NoReturn

from gguf import TokenType

from llmtrain.export.gguf.model import refuse
from llmtrain.export.tokenizer import ExportedTokenizer
from llmtrain.system.console import logger
from llmtrain.tokenizers.byte_level import ByteStrings
from llmtrain.tokenizers.conversion.from_bytes import SPLIT_PATTERNS, from_printable, is_byte_level, merges_by_rank
from llmtrain.tokenizers.extension import BYTE_PIECE, SPACE_MARK
from llmtrain.tokenizers.subword import added_tokens_of

_DIGITS = r"\p{N}"
_CL100K = SPLIT_PATTERNS["cl100k_base"].replace("$", r"\z")
_TEKKEN = SPLIT_PATTERNS["o200k_base"].replace(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
# llama.cpp has its split patterns built in, under these names.
_PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    (SPLIT_PATTERNS["gpt2"],): "gpt-2",
    (_DIGITS, SPLIT_PATTERNS["gpt2"]): "smollm",
    (SPLIT_PATTERNS["llama3"],): "dbrx",
    (_CL100K,): "dbrx",
    (SPLIT_PATTERNS["qwen2"],): "qwen2",
    (SPLIT_PATTERNS["o200k_base"],): "gpt-4o",
    (_TEKKEN,): "tekken",
}
_ASCII_PROBE, _UNICODE_PROBE = "Two  spaces,\ta Tab\nand 12.", "cafe\u0301 \uff21"
# llama.cpp moves the system message into the first question unless it sees the template read that message directly.
_READS_CONTENTS = "{%- for message in messages if message.content %}{%- endfor %}\n"
_STOP_KEYS = ("eos", "eot", "eom")


def add_vocabulary(writer: Any, exported: ExportedTokenizer, size: int, stop_ids: Sequence[int]) -> None:
    """`size` is the model's vocabulary size, which may exceed the tokenizer's."""
    tokenizer = exported.as_loaded
    saved, added = json.loads(tokenizer.backend.to_str()), added_tokens_of(tokenizer.backend)
    tokens = [*tokenizer.token_strings(), *(f"[PAD{number}]" for number in range(tokenizer.vocab_size, size))]
    types = [TokenType.NORMAL if tokenizer.backend.id_to_token(n) else TokenType.UNUSED for n in range(size)]
    depend_on_neighbours = []
    for number, token in added.items():
        is_control = token["content"] in tokenizer.special_ids or number in stop_ids
        types[number] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        if token["lstrip"] or token["rstrip"] or (token["single_word"] and not is_control):
            depend_on_neighbours.append(token["content"])
    if depend_on_neighbours:
        _warn(f"the text around {', '.join(depend_on_neighbours[:5])}, since it ignores lstrip, rstrip and single_word")

    _check_normalizer(tokenizer.backend)
    model, has_bytes = saved["model"], is_byte_level(tokenizer.backend)
    if isinstance(exported.original, ByteStrings) or (has_bytes and model.get("merges") == []):
        writer.add_tokenizer_model("rwkv")
        tokens = [token if n in added else repr(from_printable(token))[2:-1] for n, token in enumerate(tokens)]
    elif model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        _refuse(f"is a {model['type']} model, and not a plain BPE")
    elif has_bytes:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(saved))
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    else:
        _add_sentencepiece(writer, exported, model, tokens, types)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_special_tokens(writer, exported, stop_ids)
    if templates := tokenizer.chat_templates:
        opening = _READS_CONTENTS if exported.has_builtin_template else ""
        writer.add_chat_template([{"name": name, "template": opening + source} for name, source in templates.items()])


def _add_special_tokens(writer: Any, exported: ExportedTokenizer, stop_ids: Sequence[int]) -> None:
    tokenizer = exported.as_loaded
    named = {role: tokenizer.backend.token_to_id(token) for role, token in tokenizer.named_tokens.items()}
    if len(start_ids := tokenizer.start_ids()) > 1:
        _refuse("begins a text with several tokens")
    # A chat template prints `eos_token`, so that one comes first.
    stops = list(dict.fromkeys([named.get("eos_token", tokenizer.eod_id), *stop_ids]))
    if len(stops) > len(_STOP_KEYS):
        logger.warning(f"GGUF holds three stop tokens, so it lacks {tokenizer.decode(stops[len(_STOP_KEYS) :])}.")
    ids = dict(zip(_STOP_KEYS, stops, strict=False)) | {"bos": next(iter(start_ids), named.get("bos_token", stops[0]))}
    for role, number in (
        ids | {role: named[f"{role}_token"] for role in ("unk", "pad") if f"{role}_token" in named}
    ).items():
        getattr(writer, f"add_{role}_token_id")(number)
    writer.add_add_bos_token(bool(start_ids))
    writer.add_add_eos_token(False)


def _check_normalizer(backend: Any) -> None:
    def is_changed(text: str) -> bool:
        return backend.normalizer.normalize_str(text).replace(SPACE_MARK, " ").removeprefix(" ") != text

    if backend.normalizer and is_changed(_ASCII_PROBE):
        _refuse("normalises case or white space")
    if backend.normalizer and is_changed(_UNICODE_PROBE):
        _warn("text that is not in the tokenizer's Unicode normal form, such as accents as separate characters")


def _pre_tokenizer(saved: dict[str, Any]) -> str:
    patterns, whole = [], saved["pre_tokenizer"] or {}
    for step in whole.get("pretokenizers", [whole]):
        kind = step.get("type")
        if kind == "ByteLevel" and not step["add_prefix_space"]:
            patterns += [SPLIT_PATTERNS["gpt2"]] * step["use_regex"]
        elif kind == "Digits" and step["individual_digits"]:
            patterns.append(_DIGITS)
        elif kind == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
            patterns.append(step["pattern"].get("Regex", ""))
        else:
            patterns.append("")
    if (name := _PRE_TOKENIZERS.get(tuple(patterns))) is None:
        _refuse(f"splits text in a way that it does not know: {json.dumps(whole, ensure_ascii=False)}")
    if patterns == [_CL100K]:
        _warn("spaces after a line break at the very end of a text")
    return "llama-bpe" if name == "dbrx" and saved["model"]["ignore_merges"] else name


def _add_sentencepiece(
    writer: Any, exported: ExportedTokenizer, model: dict[str, Any], tokens: list[str], types: list[Any]
) -> None:
    """llama.cpp joins any two neighbours that form a token, the one with the highest score first."""
    tokenizer = exported.as_loaded
    if not model["byte_fallback"]:
        _refuse("has no byte fallback for unknown characters")
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    pieces = {token for token, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL}
    ranks |= {token: len(model["merges"]) for token in pieces if len(token) == 1}
    if set(merges_by_rank(ranks)) - set(map(tuple, model["merges"])):
        _warn("some words, since it may join two tokens for which this tokenizer has no merge")
    scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
    for number, token in enumerate(tokens):
        if BYTE_PIECE.fullmatch(token):
            types[number] = TokenType.BYTE
        elif token == model["unk_token"] and types[number] != TokenType.CONTROL:
            types[number] = TokenType.UNKNOWN
        elif token in pieces and token not in ranks and number in tokenizer.encode(token.replace(SPACE_MARK, " ")):
            # A user-defined symbol. llama.cpp would put a space after one, so let it merge first if it can.
            scores[number] = float(len(token))
            if not any(token[:cut] in pieces and token[cut:] in pieces for cut in range(len(token))):
                types[number] = TokenType.USER_DEFINED

    def gets_space(before: str) -> bool:
        return any(tokens[n].startswith(SPACE_MARK) for n in tokenizer.encode_with_special([f"{before}a"])[0])

    at_start, after_marker = gets_space(""), gets_space(tokens[tokenizer.eod_id])
    is_chat = bool(tokenizer.chat_templates)
    if at_start != after_marker:
        _warn("the first word of a text that has no chat template" if is_chat else "the word after a special token")
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(after_marker if is_chat else at_start)
    writer.add_token_scores(scores)


def _refuse(feature: str) -> NoReturn:
    refuse(f"this model's tokenizer, which {feature}")


def _warn(cases: str) -> None:
    logger.warning(f"llama.cpp gives other tokens than this tokenizer for {cases}.")
