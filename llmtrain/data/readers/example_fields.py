"""Which fields of a fine-tuning record may be left out. A field that is not known to be metadata is refused."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from llmtrain.errors import InputError

_MEDIA = {"image", "images", "img", "picture", "photo", "video", "videos", "audio", "audios"}
_PREFERENCE = {"chosen", "rejected", "preferred", "dispreferred", "preference", "winner"}
_JUDGEMENT = {
    *("label", "labels", "score", "scores", "rating", "ratings", "reward", "rewards", "rank", "ranking", "grade"),
    *("correct", "correctness", "incorrect", "wrong", "quality", "good", "bad", "desirable", "weight", "verdict"),
    *("vote", "votes", "upvotes", "downvotes", "likes", "stars", "thumbs", "feedback", "judgement", "judgment"),
    *("helpful", "helpfulness", "harmful", "harmless", "safe", "safety", "unsafe", "toxic", "toxicity", "flagged"),
    *("accepted", "approved", "verified", "valid", "pass", "passed", "success", "error", "hallucination"),
}
# A name is metadata if it ends with one of these words, as `prompt_id` and `createdAt` do.
_METADATA = {
    *("id", "ids", "idx", "index", "uid", "uuid", "guid", "qid", "hash", "md5", "sha", "sha256", "number", "unnamed"),
    *("source", "sources", "src", "origin", "dataset", "corpus", "subset", "split", "url", "link", "repo", "site"),
    *("file", "filename", "path", "page", "row", "license", "licence", "version", "author", "annotator", "creator"),
    *("category", "categories", "subcategory", "topic", "topics", "subject", "domain", "tag", "tags", "keywords"),
    *("type", "kind", "genre", "difficulty", "level", "lang", "language", "locale", "country", "title", "name"),
    *("model", "generator", "temperature", "seed", "date", "time", "timestamp", "year", "at", "created", "updated"),
    *("length", "len", "count", "size", "views", "meta", "metadata", "info"),
}
_REMARKS = {"note", "notes", "remark", "remarks", "comment", "comments", "memo"}
_MOST_WORDS_OF_METADATA = 24  # A `source` that is longer holds the passage that the question is about.


def is_empty(value: Any) -> bool:
    """Tables give every record every column."""
    return value is None or (isinstance(value, str | list | dict) and not value)


def is_metadata(name: str, value: Any) -> bool:
    words = _words(name)
    if _known_problem(name, value) or (isinstance(value, str) and len(value.split()) > _MOST_WORDS_OF_METADATA):
        return False
    if words == ("task",):  # The name of a task is one word, and an instruction is several.
        return len(str(value).split()) == 1
    return not words or words[-1] in _METADATA or words[-1] in _REMARKS or words[0] in ("n", "num")


def refuse_if_unsupported(name: str, value: Any) -> None:
    """Refuse media, preference pairs and judgements of the answer."""
    if not is_empty(value) and _known_problem(name, value):
        raise refusal(name, value)


def refusal(name: str, value: Any) -> InputError:
    problem = _known_problem(name, value) or (
        f"is not known, and may change what the example means. Say what it is, as in data.fields.context={name}"
    )
    return InputError(f"the field {name} {problem}. To train without that field, set data.ignore_fields=[{name}].")


def _known_problem(name: str, value: Any) -> str | None:
    words = set(_words(name))
    if words & _MEDIA:
        return "holds media, and images, video and audio are not supported. Remove such records"
    if words & _PREFERENCE:
        return "makes this preference data, which is no fine-tuning example. Keep the chosen answers alone"
    if words & _JUDGEMENT or (words & _REMARKS and _JUDGEMENT.intersection(_words(str(value)[:500]))):
        return "judges the answer, so the file may hold bad answers. Keep only the records that should be learnt"
    inner = _as_object(value).items()
    return next(filter(None, (_known_problem(key, one) for key, one in inner if not is_empty(one))), None)


def _as_object(value: Any) -> dict[str, Any]:
    """A CSV cell holds an object as JSON text."""
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value if isinstance(value, dict) else {}


@lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return tuple(word for word in re.findall(r"[^\W_]+", spaced) if not word.isdigit())
