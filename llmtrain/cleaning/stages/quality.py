"""datatrove's Gopher and FineWeb heuristics, set up for any language.

Their published thresholds suit English web pages, and would remove Chinese text and source code. `basic` uses only the
measures that mean the same in every script, with thresholds that only junk reaches.
"""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import regex
from datatrove.data import Document
from datatrove.pipeline.filters import FineWebQualityFilter, GopherQualityFilter, GopherRepetitionFilter
from datatrove.pipeline.filters.gopher_quality_filter import STOP_WORDS
from datatrove.utils.text import TERMINAL_PUNCTUATION

from llmtrain.cleaning.records import Record, Removal
from llmtrain.cleaning.stages.text import Splitter, is_code_or_table, spaced_words, words, words_and_symbols

_SHORT_WINDOW, _LONG_WINDOW = 2_000, 50_000
_MIN_MENU_ITEMS, _MIN_NOISE_LENGTH, _MIN_REPEATS_LENGTH = 5, 24, 80
_MENU_SEPARATOR = re.compile(r"\s*[\n\t|｜»›·•]\s*|\s[>/-]\s")
_SPACE_IN_CHINESE = regex.compile(r"(?<=\p{Han})\s+(?=\p{Han})")
_VERSE = regex.compile(r"\p{Han}{5}")
_CLAUSE_ENDS = (*TERMINAL_PUNCTUATION, *",;:，、；：،؛”」』")


def _only(kind: type, split: Callable[[str], list[str]], off: tuple[str, ...], **limits: Any) -> Callable[[str], bool]:
    """Return a test for junk that uses only some of a datatrove filter's rules."""
    rules = kind(language=Splitter(split), **dict.fromkeys(off, ()) | limits)  # An empty value turns a rule off.
    return lambda text: rules.filter(Document(text, "")) is not True


def _numbers_as_words(text: str) -> list[str]:
    return ["n" if word.isdigit() else word for word in words_and_symbols(text)]


_REPETITION = ("dup_line_frac", "dup_para_frac", "dup_para_char_frac", "top_n_grams")
_repeats = _only(GopherRepetitionFilter, spaced_words, _REPETITION, dup_line_char_frac=0.5, dup_n_grams=((10, 0.55),))
_only_repeats = _only(GopherRepetitionFilter, spaced_words, _REPETITION, dup_line_char_frac=0.8, dup_n_grams=())

_LENGTHS = ("max_doc_words", "min_avg_word_length", "max_avg_word_length")
_QUALITY = (*_LENGTHS, "max_symbol_word_ratio", "max_bullet_lines_ratio", "max_ellipsis_lines_ratio", "min_stop_words")
_has_few_words = _only(GopherQualityFilter, _numbers_as_words, _QUALITY, min_doc_words=1, max_non_alpha_words_ratio=0.3)
_lacks_words = _only(GopherQualityFilter, _numbers_as_words, _QUALITY, min_doc_words=1, max_non_alpha_words_ratio=0.1)

_LINES = {"short_line_thr": 1, "char_duplicates_ratio": 1, "stop_chars": _CLAUSE_ENDS}
_is_list = _only(FineWebQualityFilter, words, (), **_LINES, line_punct_thr=0, new_line_ratio=0.4)
_lacks_punctuation = _only(FineWebQualityFilter, str.split, (), **_LINES, line_punct_thr=0.3, new_line_ratio=math.inf)

_FINEWEB = [
    kind(language=Splitter(words_and_symbols))
    for kind in (GopherRepetitionFilter, GopherQualityFilter, FineWebQualityFilter)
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
    if sum(map(str.isalnum, text)) > 0.7 * len("".join(text.split())):  # Most text need not be cut into words.
        return False
    return _has_few_words(text) and (_lacks_words(text) or not is_code_or_table(text))


def _is_repetitive(text: str) -> bool:
    return len(text) >= _MIN_REPEATS_LENGTH and _repeats(text) and (_only_repeats(text) or not is_code_or_table(text))


def _is_menu(text: str) -> bool:
    """A menu has many items of a word or two, and hardly any of them ends as a clause does."""
    items = [item for item in _menu_items(text) if any(map(str.isalpha, item))]
    is_chinese_verse = 5 * sum(map(bool, map(_VERSE.search, items))) > len(items)  # It may lack punctuation too.
    if len(items) < _MIN_MENU_ITEMS or is_chinese_verse:
        return False
    lines = "\n".join(items) + "\n"
    return _lacks_punctuation(lines) and _is_list(lines) and not is_code_or_table(text)


def _menu_items(text: str) -> list[str]:
    """Spaces separate items too, in Chinese without punctuation and in a long row of capitalised words."""
    if not text.isascii() and "，" not in text and "。" not in text:
        text = _SPACE_IN_CHINESE.sub("\n", text)
    spaced = text.split()
    if len(spaced) >= 10 and all(word[0].isupper() and word.isalpha() for word in spaced) and not text.isupper():
        return spaced
    return _MENU_SEPARATOR.split(text)


def _is_english_prose(text: str) -> bool:
    letters = [letter for letter in text[:_SHORT_WINDOW] if letter.isalpha()]
    is_latin = sum(map(str.isascii, letters)) >= 0.98 * len(letters)
    stop_words = set(text.lower().split()).intersection(STOP_WORDS)
    return is_latin and len(stop_words) >= 3 and not is_code_or_table(text, 0.03)  # It may be mostly comments.
