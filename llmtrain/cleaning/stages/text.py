"""What the quality filters need to know about a text in any language: its words, and whether it is prose at all."""

import re
from collections import Counter
from collections.abc import Callable

import regex
from datatrove.utils.word_tokenizers import WordTokenizer

# Scripts without spaces are cut at about the length of a word.
_IDEOGRAPHIC, _SOUTHEAST_ASIAN = r"\p{Han}\p{Hiragana}", r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_UNSPACED_WORD = rf"[{_IDEOGRAPHIC}]{{1,2}}|[{_SOUTHEAST_ASIAN}]{{1,5}}"
_WORD = regex.compile(rf"(?V1)[\w--[_{_IDEOGRAPHIC}{_SOUTHEAST_ASIAN}]]+(?:['’]\p{{Latin}}+)?|{_UNSPACED_WORD}")
_WORD_OR_SYMBOL = regex.compile(rf"{_WORD.pattern}|(\S)\1*")
_SPACED_WORD = regex.compile(rf"[^\s{_IDEOGRAPHIC}{_SOUTHEAST_ASIAN}]{{1,12}}|{_UNSPACED_WORD}")
_SPACED_ASCII_WORD = re.compile(r"\S{1,12}")  # The same, but quicker.
_CODE_LINE = re.compile(
    r"""(?ax)
    \s* (?: (?:import|from|def|class|return|package|use|using|let|const|var|export|end|fi|done|SELECT|FROM|WHERE) \b
      | [A-Za-z_$][\w.\[\]-]* \s* [-+*/|:]?= \s* [\w"'\[{($-]   # An assignment.
      | [A-Za-z_][\w.]+ \( (?:[^\d]|$)                          # A call, but not "Comments(3)".
      | "?[a-z_][\w.-]*"? : (?:\s|$)                            # A key of JSON or YAML.
      | (['"])[\w.]+\1,                                         # A list of names.
      | \#\s?[a-z] | \#!/ | //\s\w                              # A comment.
      | </?\w+[ >] | \\[a-z]{3} | \([a-z][\w-]+\s               # XML, LaTeX or Lisp.
      | [\[{]+\s*(?:"\w|\d) | [\[\]{}()]{1,3}[;,]?$             # Data, or a lone bracket.
    ) | .* \w[\s"')\]]* [;{] $
    """
)
_RULER = re.compile(r"--:? ?[|+]")
_LONGEST_CODE_LINE = 500


class Splitter(WordTokenizer):
    """Hands a function to datatrove, whose own tokenizers need spaCy and the name of the language."""

    def __init__(self, split: Callable[[str], list[str]]) -> None:
        super().__init__()
        self._split = split

    def word_tokenize(self, text: str) -> list[str]:
        return self._split(text)

    def sent_tokenize(self, text: str) -> list[str]:
        raise NotImplementedError("None of the filters in use splits sentences.")

    span_tokenize = sent_tokenize


def words(text: str) -> list[str]:
    return _WORD.findall(text)


def words_and_symbols(text: str) -> list[str]:
    """A run of one symbol, such as a ruler, counts once."""
    return [found[0] for found in _WORD_OR_SYMBOL.finditer(text)]


def spaced_words(text: str) -> list[str]:
    """Return the words with their punctuation attached. A long one is cut, so that repeats within it show."""
    return (_SPACED_ASCII_WORD if text.isascii() else _SPACED_WORD).findall(text)


def is_code_or_table(text: str, share: float = 0.25) -> bool:
    """`share` is the part of the lines that must look like code."""
    lines = [line.rstrip() for line in text.split("\n") if line.strip()]
    code_lines = sum(bool(_CODE_LINE.match(line[:_LONGEST_CODE_LINE])) for line in lines)
    return code_lines >= share * len(lines) or _is_table(text, lines)


def _is_table(text: str, lines: list[str]) -> bool:
    """Most rows of a table have the same number of cells. Unlike a menu, it has numbers or a ruler, or is CSV."""
    digits = sum(map(str.isdigit, text)) / len(text)
    has_data = digits > 0.05 or bool(_RULER.search(text))
    is_possible = {"\t": True, ",": has_data or ", " not in text, "|": has_data, ";": has_data, None: digits > 0.25}
    for separator in filter(is_possible.get, is_possible):
        cells, rows = Counter(len(line.split(separator)) for line in lines).most_common(1)[0]
        if cells > 1 and rows >= max(3, 0.7 * len(lines)):
            return True
    return False
