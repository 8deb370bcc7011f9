"""The fields of a fine-tuning record. Each is used once, or ignored as known metadata, or else refused."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from llmtrain.config.values import FIELD_NAMES
from llmtrain.errors import InputError, did_you_mean

_MEDIA = {"image", "images", "img", "picture", "photo", "pixel", "video", "videos", "audio", "audios"}
_PREFERENCE = {"chosen", "rejected", "preferred", "dispreferred", "preference", "winner", "kto"}
_JUDGEMENT = {
    *("label", "labels", "score", "scores", "rating", "ratings", "reward", "rewards", "rank", "ranking", "grade"),
    *("correct", "correctness", "incorrect", "wrong", "quality", "good", "bad", "desirable", "weight", "verdict"),
    *("vote", "votes", "upvotes", "downvotes", "likes", "stars", "thumbs", "feedback", "judgement", "judgment"),
    *("helpful", "helpfulness", "harmful", "harmless", "safe", "safety", "unsafe", "toxic", "toxicity", "flagged"),
    *("accepted", "approved", "verified", "valid", "pass", "passed", "success", "error", "hallucination"),
}
_BAD_VERDICTS = {"incorrect", "wrong", "rejected", "bad", "undesirable", "hallucinated", "failed"}
_WORDS_FOR_AN_ANSWER = {"answer", "answers", "response", "responses", "example", "examples", "sample", "samples"}
_PROMPT_FIELDS = {*FIELD_NAMES["context"], *FIELD_NAMES["system"], *FIELD_NAMES["tools"], *FIELD_NAMES["history"]}
# A name is metadata if it ends with one of these words, as `prompt_id` and `createdAt` do.
_METADATA = {
    *("id", "ids", "idx", "index", "uid", "uuid", "guid", "qid", "hash", "md5", "sha", "sha256", "number", "unnamed"),
    *("source", "sources", "src", "origin", "dataset", "corpus", "subset", "split", "url", "link", "repo", "site"),
    *("file", "filename", "path", "page", "row", "license", "licence", "version", "author", "annotator", "creator"),
    *("category", "categories", "subcategory", "topic", "topics", "subject", "domain", "tag", "tags", "keywords"),
    *("type", "kind", "genre", "difficulty", "level", "lang", "language", "locale", "country", "title", "name"),
    *("model", "generator", "temperature", "seed", "date", "time", "timestamp", "year", "at", "created", "updated"),
    *("length", "len", "count", "size", "views", "meta", "metadata", "resource"),
}
_REMARKS = {"note", "notes", "remark", "remarks", "comment", "comments", "memo"}
_MAX_METADATA_WORDS = 24  # A longer `source` is not metadata but the passage that the question is about.
# Thai, Japanese and Chinese have no spaces, so two of their characters count as a word.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0e7f\u3040-\u9fff]+")
FIX_IT = "Fix or remove that record."


def is_empty(value: Any) -> bool:
    """Return whether a value counts as absent. Empty ones do, since a table gives each record every column."""
    return value is None or (isinstance(value, str | list | dict) and not value)


def is_metadata(name: str, value: Any) -> bool:
    words = _words(name)
    holds_a_prompt_field = any(key.lower() in _PROMPT_FIELDS for key, _ in _members(name, value) if key != name)
    if _known_problem(name, value) or holds_a_prompt_field:
        return False
    if words in (("meta",), ("metadata",), ("info",)) and _members(name, value):
        return True
    if _has_a_passage(name, value) or name.strip().isdigit():
        return False
    if words == ("task",):  # The name of a task is one word, and an instruction is several.
        return len(str(value).split()) == 1
    if words in ((), ("info",), ("lang", "code"), ("language", "code")) or (words == ("weight",) and value == 1):
        return True
    # A `target_language` says what to answer.
    return words[0] in ("n", "num") or (words[-1] in _METADATA | _REMARKS and words[0] not in ("target", "tgt"))


def is_bad_verdict(text: str) -> bool:
    words = set(_words(text)) - _WORDS_FOR_AN_ANSWER if len(text) < 40 else set()
    return bool(words) and words <= _BAD_VERDICTS


def field_error(name: str, value: Any) -> InputError:
    problem = _known_problem(name, value) or (
        f"is not known, and may change what the example means. Say what it is, as in data.fields.context={name}"
    )
    return InputError(f"the field {name} {problem}. To train without that field, set data.ignore_fields=[{name}].")


def _known_problem(name: str, value: Any) -> str | None:
    words = set(_words(name))
    if words & _MEDIA:
        return "holds media, and images, video and audio are not supported. Remove such records"
    if words & _PREFERENCE:
        return "makes this preference data, which is not a fine-tuning example. Keep only the chosen answers"
    if _judges(name, value):
        return "judges the answer, so the file may hold bad answers. Keep only the records that should be learnt"
    return next(filter(None, (_known_problem(key, one) for key, one in _members(name, value))), None)


def _judges(name: str, value: Any) -> bool:
    words = set(_words(name))
    if words & _REMARKS and (_JUDGEMENT | {"false"}).intersection(_words(str(value)[:500])):
        return True
    is_flag = value is False and bool(words & {"tag", "type"})
    is_named_so = bool(words & _JUDGEMENT) and not (words == {"weight"} and value == 1)
    return is_named_so or is_flag or (isinstance(value, str) and is_bad_verdict(value))


def _has_a_passage(name: str, value: Any) -> bool:
    if members := _members(name, value):
        return any(_has_a_passage(key, one) for key, one in members)
    return isinstance(value, str) and len(_WORD.findall(value[:2000])) > _MAX_METADATA_WORDS


def _members(name: str, value: Any) -> list[tuple[str, Any]]:
    """Return an object's fields, or a list's items under the list's name. A CSV cell holds either as JSON text."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, dict):
        return [(key, one) for key, one in value.items() if not is_empty(one)]
    return [(name, one) for one in value if not is_empty(one)] if isinstance(value, list) else []


@lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return tuple(word for word in re.findall(r"[^\W_]+", spaced) if not word.isdigit())


def normalize_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_")


class Fields:
    """The fields of a record or of one of its turns. Each is taken once, so that none is overlooked."""

    def __init__(self, record: dict[str, Any], chosen: Mapping[str, str], ignore: Sequence[str], ignored: set[str]):
        """`chosen` is `data.fields` and `ignore` is `data.ignore_fields`. What is left out is added to `ignored`."""
        self._chosen, self._ignore, self.ignored = chosen, ignore, ignored
        unwanted = set(map(normalize_name, ignore))
        # Error messages use the templates' names for these parts, so ignoring that name ignores its aliases too.
        for part in ("reasoning", "tools", "tool_calls"):
            if FIELD_NAMES[part][0] in unwanted:
                aliases = {*FIELD_NAMES[part], normalize_name(chosen.get(part, part))}
                mapped_elsewhere = {normalize_name(name) for other, name in chosen.items() if other != part}
                unwanted |= aliases - mapped_elsewhere
        ignored.update(name for name in record if normalize_name(name) in unwanted)
        self.rest = {name: value for name, value in record.items() if normalize_name(name) not in unwanted}
        """The fields that have not been taken yet."""

    def inner(self, record: dict[str, Any]) -> "Fields":
        return Fields(record, self._chosen, self._ignore, self.ignored)

    def names_for(self, part: str) -> list[str]:
        """Return the fields that can hold that part of an example: the user's choice, or else the usual names."""
        present = {name: normalize_name(name) for name, value in self.rest.items() if value is not None}
        chosen = {normalize_name(name): key for key, name in self._chosen.items()}
        order = {name: place for place, name in enumerate(FIELD_NAMES[part])}
        found = [name for name, normal in present.items() if chosen.get(normal) == part]
        found = found or [name for name, normal in present.items() if normal in order and normal not in chosen]
        return sorted(found, key=lambda name: (is_empty(self.rest[name]), order.get(present[name], 0)))

    def take(self, part: str) -> tuple[str, Any]:
        """Remove the first field for that part, and return its name and value. The value is None if there is none."""
        names = self.names_for(part)
        return (names[0], self.rest.pop(names[0])) if names else (part, None)

    def take_text(self, part: str) -> str | None:
        name, value = self.take(part)
        return None if value is None else as_text(name, value)

    def take_json(self, part: str, kind: type) -> Any:
        name, value = self.take(part)
        return None if is_empty(value) else as_json(name, value, kind)

    def refuse_misspelt_names(self, record: dict[str, Any]) -> None:
        """Refuse a misspelt name in `data.fields`, which would let the real field be ignored as metadata."""
        chosen = set(map(normalize_name, self._chosen.values()))
        others = [key for key, value in record.items() if normalize_name(key) not in chosen and is_metadata(key, value)]
        for part, name in self._chosen.items():
            if normalize_name(name) not in map(normalize_name, record) and (hint := did_you_mean(name, others)):
                raise InputError(f"data.fields.{part}={name}, but the record has no such field.{hint}")

    def refuse_unsupported(self) -> None:
        """Refuse media, preference pairs and judgements of the answer."""
        for name, value in self.rest.items():
            if not is_empty(value) and _known_problem(name, value):
                raise field_error(name, value)

    def ignore_metadata(self) -> None:
        """Add the remaining fields to `ignored`. Refuse any that is neither empty nor metadata."""
        for name, value in self.rest.items():
            if not is_empty(value):
                if not is_metadata(name, value):
                    raise field_error(name, value)
                self.ignored.add(name)


def as_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"the field {name} is not a string. {FIX_IT}")
    return value


def as_json(name: str, value: Any, kind: Any) -> Any:
    """Return a list or an object, parsing it first where a table or a dataset holds it as JSON text."""
    with suppress(ValueError, RecursionError):
        parsed = json.loads(value, strict=False) if isinstance(value, str) else value
        if isinstance(parsed, kind):
            return parsed
    raise InputError(f"the field {name} should be {'a list of objects' if kind is list else 'an object'}. {FIX_IT}")


def as_function(tool: Any) -> Any:
    """Wrap a bare function description or call as OpenAI's format does."""
    return tool if isinstance(tool, dict) and "function" in tool else {"type": "function", "function": tool}
