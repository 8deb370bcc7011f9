"""datatrove's Gopher and FineWeb heuristics, set up for any language.

Their published thresholds suit English web pages, and would remove nearly all Chinese poetry and source code. `basic`
uses only the measures that mean the same in every script, with thresholds that only junk reaches.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import regex
from datatrove.data import Document
from datatrove.pipeline.filters import FineWebQualityFilter, GopherQualityFilter, GopherRepetitionFilter
from datatrove.pipeline.filters.gopher_quality_filter import STOP_WORDS
from datatrove.utils.text import TERMINAL_PUNCTUATION
from datatrove.utils.word_tokenizers import WordTokenizer

from llmtrain.cleaning.records import Record, Removal

_SHORT_WINDOW, _LONG_WINDOW = 2_000, 50_000
_MIN_MENU_ITEMS, _MIN_NOISE_LENGTH, _MIN_REPEATS_LENGTH = 5, 24, 80
_SOUTHEAST_ASIAN = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_TOKEN = (
    # Scripts without spaces are cut at about the length of a word. A run of one symbol is one token.
    rf"(?V1)[\w--[_\p{{Han}}\p{{Hiragana}}{_SOUTHEAST_ASIAN}]]+(?:['’]\p{{Latin}}+)?"
    rf"|[\p{{Han}}\p{{Hiragana}}]{{1,2}}|[{_SOUTHEAST_ASIAN}]{{1,5}}"
)
_MENU_SEPARATOR = re.compile(r"\s*[\n\t|｜»›·•]\s*|\s[>/-]\s")
_SPACE_IN_CHINESE = regex.compile(r"(?<=\p{Han})\s+(?=\p{Han})")
_CLAUSE_ENDS = (*TERMINAL_PUNCTUATION, *",;:，、；：،؛”」』")
_CODE_LINE = re.compile(
    r"""(?ax)
    \s* (?: (?:import|from|def|class|return|package|use|using|let|const|var|export|end|fi|done|SELECT|FROM|WHERE) \b
      | [A-Za-z_$][\w.\[\]-]* \s* [-+*/|:]?= \s* [\w"'\[{($-]   # An assignment.
      | [A-Za-z_][\w.]+ \( (?:\D|$)                             # A call.
      | "?[a-z_][\w.-]*"? : (?:\s|$)                            # A key of JSON or YAML.
      | \#\s?[a-z] | \#!/ | //\s\w | </?\w+[ >] | \\[a-z]{3} | \([a-z][\w-]+\s
      | [\[{]+\s*["\d]\w | [\[\]{}()]{1,3}[;,]?$ )
    | .* \w[\s"')\]]* [;{] $
    """
)


class _Words(WordTokenizer):
    """A tokenizer for any script, which needs no download."""

    def __init__(self, pattern: str, *, digits_as_letters: bool = False) -> None:
        super().__init__()
        self._pattern, self._digits_as_letters = regex.compile(pattern), digits_as_letters

    def word_tokenize(self, text: str) -> list[str]:
        words = [found[0] for found in self._pattern.finditer(text)]
        return ["n" if word.isdigit() else word for word in words] if self._digits_as_letters else words

    def sent_tokenize(self, text: str) -> list[str]:
        raise NotImplementedError("None of the filters in use splits sentences.")

    span_tokenize = sent_tokenize


WORDS = _Words(_TOKEN)
_WORDS_AND_SYMBOLS = _Words(rf"{_TOKEN}|(\S)\1*")
_SPACED = _Words(rf"(?V1)[^\s\p{{Han}}\p{{Hiragana}}{_SOUTHEAST_ASIAN}]+|\S{{1,2}}")
_NUMBERS_AS_WORDS = _Words(rf"{_TOKEN}|(\S)\1*", digits_as_letters=True)


def _only(kind: type, language: _Words, off: tuple[str, ...], **thresholds: Any) -> Callable[[str], bool]:
    """Return a test for junk that uses only some of a datatrove filter's rules."""
    rules = kind(language=language, **dict.fromkeys(off, ()) | thresholds)
    return lambda text: rules.filter(Document(text, "")) is not True


_REPETITION = ("dup_line_frac", "dup_para_frac", "dup_para_char_frac", "top_n_grams")
_QUALITY = (
    "min_avg_word_length",
    "max_avg_word_length",
    "max_symbol_word_ratio",
    "max_bullet_lines_ratio",
    "max_doc_words",
    "max_ellipsis_lines_ratio",
    "min_stop_words",
)
_NO_LIMITS = {"line_punct_thr": 0, "short_line_thr": 1, "char_duplicates_ratio": 1, "new_line_ratio": math.inf}

_repeats = _only(GopherRepetitionFilter, _SPACED, _REPETITION, dup_line_char_frac=0.5, dup_n_grams=((10, 0.55),))
_only_repeats = _only(GopherRepetitionFilter, _SPACED, _REPETITION, dup_line_char_frac=0.8, dup_n_grams=())
_has_few_words = _only(GopherQualityFilter, _NUMBERS_AS_WORDS, _QUALITY, min_doc_words=1, max_non_alpha_words_ratio=0.3)
_lacks_words = _only(GopherQualityFilter, _NUMBERS_AS_WORDS, _QUALITY, min_doc_words=1, max_non_alpha_words_ratio=0.1)
_is_list = _only(FineWebQualityFilter, WORDS, (), **_NO_LIMITS | {"new_line_ratio": 0.4})
_lacks_punctuation = _only(
    FineWebQualityFilter, WORDS, (), **_NO_LIMITS | {"line_punct_thr": 0.3, "stop_chars": _CLAUSE_ENDS}
)
_FINEWEB = [
    kind(language=_WORDS_AND_SYMBOLS) for kind in (GopherRepetitionFilter, GopherQualityFilter, FineWebQualityFilter)
]


class QualityFilter:
    def __init__(self, preset: str) -> None:
        self._is_strict = preset == "fineweb"

    def __call__(self, record: Record) -> Record | Removal:
        reason = self.reason_to_remove(record.text)
        return Removal(reason) if reason else record

    def reason_to_remove(self, text: str) -> str | None:
        """A document goes only if all of it is junk, so a clean one is usually judged by its first window alone."""
        if not (text := text.strip()):
            return "empty"
        for reason, is_junk, size in (
            ("symbol noise", _is_noise, _SHORT_WINDOW),
            ("repeated lines or phrases", _is_repetitive, _LONG_WINDOW),
            ("menu or list of links", _is_menu, _SHORT_WINDOW),
        ):
            if all(map(is_junk, _windows(text, size))):
                return reason
        if self._is_strict and _is_english_prose(start := next(_windows(text, _LONG_WINDOW))):
            verdicts = (rules.filter(Document(start, "")) for rules in _FINEWEB)
            return next((f"FineWeb's rule {verdict[1]}" for verdict in verdicts if verdict is not True), None)
        return None


def _windows(text: str, size: int) -> Iterator[str]:
    length = math.ceil(len(text) / math.ceil(len(text) / size))
    return filter(None, (text[start : start + length].strip() for start in range(0, len(text), length)))


def _is_noise(text: str) -> bool:
    if len(text) < _MIN_NOISE_LENGTH:
        return not any(map(str.isalnum, text))
    return _has_few_words(text) and (_lacks_words(text) or not _is_code_or_table(text))


def _is_repetitive(text: str) -> bool:
    return len(text) >= _MIN_REPEATS_LENGTH and _repeats(text) and (_only_repeats(text) or not _is_code_or_table(text))


def _is_menu(text: str) -> bool:
    """A menu has many items of a word or two, and hardly any of them ends as a clause does."""
    is_spaced_chinese = not text.isascii() and "，" not in text and "。" not in text
    items = _MENU_SEPARATOR.split(_SPACE_IN_CHINESE.sub("\n", text) if is_spaced_chinese else text)
    items = [item for item in items if any(map(str.isalpha, item))]
    if len(items) < _MIN_MENU_ITEMS:
        return False
    lines = "\n".join(items) + "\n"
    return _lacks_punctuation(lines) and _is_list(lines) and not _is_code_or_table(text)


def _is_code_or_table(text: str) -> bool:
    lines = [line[:500].rstrip() for line in text.split("\n") if line.strip()]
    if 4 * sum(bool(_CODE_LINE.match(line)) for line in lines) >= len(lines):
        return True
    # Most rows of a table have the same number of cells. Unlike a menu, it has numbers, a ruler or no spaces.
    has_data = 20 * sum(map(str.isdigit, text)) > len(text) or "-|" in text.replace(" ", "").replace(":", "")
    for separator in (",", "\t", "|", ";", None):
        cells, rows = Counter(len(line.split(separator)) for line in lines).most_common(1)[0]
        is_regular = cells > 1 and rows >= max(3, 0.7 * len(lines))
        if is_regular and (has_data or (separator in (",", "\t") and f"{separator} " not in text)):
            return sum(map(str.isalnum, text)) * 5 > len(text.replace(" ", "").replace("-", ""))
    return False


def _is_english_prose(text: str) -> bool:
    letters = [letter for letter in text[:_SHORT_WINDOW] if letter.isalpha()]
    is_latin = sum(map(str.isascii, letters)) >= 0.98 * len(letters)
    stop_words = set(text.lower().split()).intersection(STOP_WORDS)
    return is_latin and len(stop_words) >= 3 and not _is_code_or_table(text)
