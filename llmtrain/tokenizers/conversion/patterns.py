"""Regular expressions for the `tokenizers` library, which runs Oniguruma."""

from collections import defaultdict
from collections.abc import Iterable


def literal(text: str) -> str:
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
