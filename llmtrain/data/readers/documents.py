"""Finds the text or the token ids in a record, and keeps notes on what was skipped, ignored or fixed."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from llmtrain.config.schema import DataConfig
from llmtrain.data.readers.json_records import Broken
from llmtrain.data.readers.token_ids import has_token_ids
from llmtrain.data.sft.conversations import is_conversation
from llmtrain.errors import InputError

Item = TypeVar("Item")

IGNORED = "ignored:"
"""The prefix of the keys under which `Notes` counts the fields that were not read."""
MOST_IGNORED = 64
_TEXT_FIELDS = ("text", "content")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Document:
    """A record that is only text, with no fields."""

    text: str


class AmbiguousError(InputError):
    """The record is valid, but the user must say how to read it. `data.skip_bad` never skips such a record."""


@dataclass
class Notes:
    """What happened to the records of one chunk, to be reported to the user."""

    counts: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, str] = field(default_factory=dict)
    """The location at which each key of `counts` first occurred."""
    skipped: list[str] = field(default_factory=list)
    left_out: list[int] = field(default_factory=list)
    """The indices of the records that produced no document."""

    def count(self, what: str, where: str) -> None:
        self.counts[what] += 1
        self.firsts.setdefault(what, where)

    def ignore(self, fields: Iterable[str], where: str) -> None:
        for name in fields:
            if len(self.counts) < MOST_IGNORED:
                self.count(IGNORED + name, where)

    def mended(self, text: str, where: str) -> str:
        """Replace lone surrogates with U+FFFD. JSON can encode them, but no tokenizer accepts them."""
        try:
            text.isascii() or text.encode()
        except UnicodeError:
            self.count("surrogates", where)
            return _SURROGATE.sub("\ufffd", text)
        return text

    def read_each(
        self, records: Iterable[tuple[str, Any]], read: Callable[[Any, str], Item | None], *, skip_bad: bool
    ) -> Iterator[Item]:
        for number, (where, record) in enumerate(records):
            item = None
            try:
                if isinstance(record, Broken):
                    raise InputError(f"{where}: {record.reason}")
                item = read(record, where)
            except AmbiguousError:
                raise
            except InputError as error:
                if not skip_bad:
                    raise InputError(f"{error} To leave out such records, set data.skip_bad=true.") from None
                self.count("skipped", str(error))
                self.skipped.append(str(error))
            if item is None:
                self.left_out.append(number)
            else:
                yield item


def is_example(record: Any) -> bool:
    """Return whether the record can be read only as a fine-tuning example."""
    return is_conversation(record) and not any(key.strip().lower() in _TEXT_FIELDS for key in record)


def is_record(fields: dict[str, Any], config: DataConfig) -> bool:
    """Return whether these fields make a document, a fine-tuning example or a record of token ids."""
    wanted = [config.text_field, *config.fields.values(), *(() if config.format == "sft" else _TEXT_FIELDS)]
    names = {key.strip().lower() for key in fields}
    is_named = any(name.strip().lower() in names for name in wanted if name)
    return is_named or has_token_ids(fields) or is_conversation(fields)


def text_field_among(keys: Iterable[str], chosen: str | None, where: str) -> str:
    keys = list(keys)
    if keys == [chosen or "text"]:
        return keys[0]
    if chosen is not None and chosen in keys:
        return chosen
    wanted = [chosen.strip().lower()] if chosen else _TEXT_FIELDS
    found = [key for key in keys if key.strip().lower() in wanted]
    if len(found) > 1:
        raise AmbiguousError(f"{where}: the text could be {' or '.join(found)}. Choose with data.text_field=NAME.")
    if not found and not chosen and "input_ids" in keys:
        raise InputError(f"{where}: this has token ids, and the source began with text. Make them two sources.")
    if not found and is_conversation(dict.fromkeys(keys)):
        raise InputError(f"{where}: this is a fine-tuning example. Use data=sft, or choose with data.text_field=NAME.")
    if not found:
        raise InputError(
            f"{where}: there is no field {chosen or 'text'}, only: {', '.join(keys[:10])[:200] or 'none'}. "
            "Name the right one with data.text_field=NAME."
        )
    return found[0]


def text_of(record: Any, chosen_field: str | None, where: str) -> tuple[str, str]:
    """Return a record's text, and the name of the field that held it."""
    if isinstance(record, Document):
        return record.text, ""
    if not isinstance(record, dict):
        raise InputError(f'{where}: a record is a JSON object such as {{"text": "..."}}. Fix or remove that line.')
    text = record[key := text_field_among(record, chosen_field, where)]
    if not isinstance(text, str):
        kinds = {type(None): "null", list: "a list", dict: "an object", bool: "a boolean", bytes: "binary"}
        raise InputError(f"{where}: the field {key} is {kinds.get(type(text), 'a number')}, not a string. Fix it.")
    return text, key
