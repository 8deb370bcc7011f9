"""Vocabularies of byte strings as `tokenizers`-library tokenizers: longest match, and tiktoken's merging by rank."""

import base64
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from llmtrain.errors import InputError, did_you_mean, first_line

# The library writes each byte as a printable character: itself if it is one, else the next from U+0100 on.
_UNPRINTABLE = [byte for byte in range(256) if not (33 <= byte <= 126 or (byte >= 161 and byte != 173))]
_SPELLING = {byte: 256 + number for number, byte in enumerate(_UNPRINTABLE)}
_BYTE_OF = {code: byte for byte, code in _SPELLING.items()}
_RANK_LINE = re.compile(rb"((?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{4}|[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==))\s+(\d+)")

_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _CONTRACTION + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
SPLIT_PATTERNS = {
    "gpt2": _GPT2,
    "r50k_base": _GPT2,
    "p50k_base": _GPT2,
    "cl100k_base": _LLAMA3.replace(_SPACES, r"\s+$|" + _SPACES),
    "o200k_base": f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|"
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + _SPACES,
    "llama3": _LLAMA3,
    "qwen2": _LLAMA3.replace("{1,3}", ""),
}


def printable(token: bytes) -> str:
    return token.decode("latin-1").translate(_SPELLING)


def from_printable(token: str) -> bytes:
    """Invert `printable`. Like the library's decoder, take a token with other characters as plain text."""
    try:
        return token.translate(_BYTE_OF).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode()


def is_byte_level(backend: Any) -> bool:
    parts = (backend.normalizer, backend.pre_tokenizer)
    return any(b'"type":"ByteLevel"' in part.__getstate__() for part in parts if part is not None)


def literal(text: str) -> str:
    """Escape a text for Oniguruma, which runs the library's regular expressions."""
    return "".join(char if char.isascii() and char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)


def longest_of(strings: Iterable[str]) -> str:
    """Return a pattern for the longest of `strings`. It follows their trie, so it is quick however many there are."""
    endings = defaultdict(list)
    for string in strings:
        endings[string[:1]].append(string[1:])
    may_end = bool(endings.pop("", None))
    firsts: dict[str, str] = defaultdict(str)
    for first, rest in sorted(endings.items()):
        firsts[longest_of(rest) if rest != [""] else ""] += first
    choices = "|".join(
        (f"[{literal(chars)}]" if len(chars) > 1 else literal(chars)) + rest for rest, chars in firsts.items()
    )
    return f"(?:{choices}){'?' * may_end}" if choices else ""


def longest_match_backend(tokens: list[bytes], end: str) -> Any:
    """Build a longest-match tokenizer from a greedy pattern, as the library has no such model. `end` names b''."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    texts = list(map(printable, tokens))
    backend = Tokenizer(models.WordLevel({token or end: number for number, token in enumerate(texts)}, unk_token=end))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    longest = pre_tokenizers.Split(Regex(longest_of(filter(None, texts))), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([as_bytes, longest])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([end])
    return backend


def merges_by_rank(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Return BPE merges that act like tiktoken and sentencepiece.

    Those join any two neighbours that form a token, the leftmost pair of the lowest rank first.
    Among equal ranks, putting long tokens first lets the leftmost one keep growing, as it does there.
    """
    tokens = sorted(ranks, key=lambda token: (ranks[token], -len(token)))
    halves = ((token[:cut], token[cut:]) for token in tokens for cut in range(len(token) - 1, 0, -1))
    return [(left, right) for left, right in halves if left in ranks and right in ranks]


def holds_ranks(content: bytes) -> bool:
    return _RANK_LINE.match(content.removeprefix(b"\xef\xbb\xbf")) is not None


def ranks_backend(content: bytes, path: Path, split_pattern: str | None, end: str | None) -> Any:
    from tokenizers import models

    ranks = _read_ranks(content, path)
    if not (split_pattern and end):
        lacking = []
        if not split_pattern:
            lacking.append(f"data.split_pattern to a regular expression or one of {', '.join(SPLIT_PATTERNS)}")
        if not end:
            lacking.append("data.eod_token to a token such as <|endoftext|>")
        raise InputError(
            f"{path} holds tiktoken ranks, but such a file names neither its split pattern nor its end token. "
            f"Set {', and '.join(lacking)}."
        )
    merges = merges_by_rank(ranks)
    if free := sorted(set(range(len(ranks))) - set(ranks.values())):
        if max(ranks.values()) > len(ranks) or end in ranks:
            raise InputError(f"{path} has no token of rank {free[0]}. Lines may be missing: copy it again.")
        ranks[end] = free[0]  # p50k_base leaves one rank free for it.
    return byte_level_backend(models.BPE(ranks, merges, ignore_merges=True), split_pattern)


def byte_level_backend(model: Any, split_pattern: str) -> Any:
    from tokenizers import Tokenizer, decoders, pre_tokenizers

    backend = Tokenizer(model)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(_regex(split_pattern), "isolated"), as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _read_ranks(content: bytes, path: Path) -> dict[str, int]:
    ranks: dict[str, int] = {}
    taken = set()
    for number, line in enumerate(content.removeprefix(b"\xef\xbb\xbf").splitlines(), start=1):
        if not line.strip():
            continue
        if not (match := _RANK_LINE.fullmatch(line.strip())):
            raise InputError(f"{path}, line {number}: expected a token in base64 and its rank. Fix the line.")
        token, rank = printable(base64.b64decode(match[1])), int(match[2])
        if token in ranks or rank in taken:
            raise InputError(f"{path}, line {number} repeats an earlier token or rank. Fix the line.")
        ranks[token] = rank
        taken.add(rank)
    if missing := [byte for byte in range(256) if printable(bytes([byte])) not in ranks]:
        raise InputError(f"{path} has no token for byte {missing[0]}. A tiktoken vocabulary has all 256.")
    return ranks


def _regex(split_pattern: str) -> Any:
    from tokenizers import Regex

    if split_pattern not in SPLIT_PATTERNS and re.fullmatch(r"[\w-]+", split_pattern):
        raise InputError(
            f"data.split_pattern={split_pattern} is not a known name.{did_you_mean(split_pattern, SPLIT_PATTERNS)} "
            f"Give a regular expression or one of {', '.join(SPLIT_PATTERNS)}."
        )

    def translate(match: re.Match[str]) -> str:
        """In Oniguruma, anchors hold at every line, and `{1,3}+` repeats rather than being possessive."""
        return f"(?>{match[1]}{match[2]})" if match[2] else {"^": r"\A", "$": r"\z"}.get(match[1], match[1])

    part = r"(\\[pPx]\{[^}]*\}|\\.|\[(?:\\.|[^\]\\])*\]|\((?:\\.|[^()\\])*\)(?=\{)|.)(?:(\{[\d,]+\})\+)?"
    try:
        return Regex(re.sub(part, translate, SPLIT_PATTERNS.get(split_pattern, split_pattern)))
    except Exception as error:  # The library raises no narrower type.
        raise InputError(f"data.split_pattern is not a valid regular expression: {first_line(error)}.") from None
