"""Finds the text or the token ids in a record, and keeps notes on what was skipped, ignored or fixed."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from llmtrain.config.data import DataConfig
from llmtrain.data.readers.json_records import BadRecord
from llmtrain.data.sft.conversations import is_conversation
from llmtrain.errors import InputError

Item = TypeVar("Item")

IGNORED = "ignored:"
"""The prefix of the keys under which `Notes` counts the fields that were not read."""
MAX_IGNORED_FIELDS = 64
ORIGIN_FIELD = "llmtrain_origin"
"""`clean` adds this field to each record, and `trace` reads it."""
_TEXT_FIELDS = ("text", "content")
_SURROGATE = re.compile("[\ud800-\udfff]")
_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
TOKEN_FIELDS = ("input_ids", "attention_mask", "labels", *_MASKS)
_NOT_SCORED = -100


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

    def ignore(self, fields: Iterable[str], where: str, limit: int | None = MAX_IGNORED_FIELDS) -> None:
        for name in fields:
            if name != ORIGIN_FIELD and (limit is None or len(self.counts) < limit):
                self.count(IGNORED + name, where)

    def fix_surrogates(self, text: str, where: str) -> str:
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
                if isinstance(record, BadRecord):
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


def choose_text_field(keys: Iterable[str], chosen: str | None, where: str) -> str:
    keys = list(keys)
    if keys == [chosen or "text"]:
        return keys[0]
    if chosen is not None and chosen in keys:
        return chosen
    wanted = [chosen.strip().lower()] if chosen else _TEXT_FIELDS
    found = [key for key in keys if key.strip().lower() in wanted]
    if len(found) > 1:
        raise AmbiguousError(f"{where}: the text could be {' or '.join(found)}. Choose with data.text_field=NAME.")
    if found:
        return found[0]
    if not chosen and "input_ids" in keys:
        raise InputError(f"{where}: this has token ids, but the source began with text. Make them two sources.")
    if is_conversation(dict.fromkeys(keys)):
        raise InputError(f"{where}: this is a fine-tuning example. Use data=sft, or choose with data.text_field=NAME.")
    raise InputError(
        f"{where}: there is no field {chosen or 'text'}, only: {', '.join(keys[:10])[:200] or 'none'}. "
        "Name the right one with data.text_field=NAME."
    )


def text_of(record: Any, chosen_field: str | None, where: str) -> tuple[str, str]:
    """Return a record's text, and the name of the field that held it."""
    if isinstance(record, Document):
        return record.text, ""
    if not isinstance(record, dict):
        raise InputError(f'{where}: a record is a JSON object such as {{"text": "..."}}. Fix or remove that line.')
    text = record[key := choose_text_field(record, chosen_field, where)]
    if not isinstance(text, str):
        kinds = {type(None): "null", list: "a list", dict: "an object", bool: "a boolean", bytes: "binary"}
        raise InputError(f"{where}: the field {key} is {kinds.get(type(text), 'a number')}, not a string. Fix it.")
    return text, key


def has_token_ids(record: Any) -> bool:
    return isinstance(record, dict) and record.get("input_ids") is not None


def read_token_ids(record: dict[str, Any], where: str, vocab_size: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the ids without padding, and the loss mask if the record has one, as transformers and TRL store it."""
    ids = _integers(record, "input_ids", where)
    given = {key: _integers(record, key, where) for key in TOKEN_FIELDS[1:] if record.get(key) is not None}
    for key, values in given.items():
        if len(values) != len(ids):
            raise InputError(f"{where}: {key} has {len(values):,} values, and input_ids {len(ids):,}. Fix that record.")
        if key != "labels" and ((values != 0) & (values != 1)).any():
            raise InputError(f"{where}: {key} may hold only 0 and 1. Fix that record.")
    is_token = given.pop("attention_mask", np.ones(len(ids), bool)) == 1
    masks = [values != _NOT_SCORED if key == "labels" else values == 1 for key, values in given.items()]
    if "labels" in given and (is_token & (given["labels"] != _NOT_SCORED) & (given["labels"] != ids)).any():
        raise InputError(f"{where}: labels must equal input_ids, unshifted, or be -100. Fix that record.")
    ids = ids[is_token]
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise InputError(
            f"{where}: token id {outside[0]} is outside the vocabulary of {vocab_size:,}. "
            "Use the tokenizer that made the data."
        )
    return ids, np.logical_and.reduce(masks)[is_token] if masks else None


def _integers(record: dict[str, Any], key: str, where: str) -> np.ndarray:
    values = record[key]
    with suppress(ValueError, RecursionError):
        values = json.loads(values) if isinstance(values, str) else values  # A cell of a CSV file.
        if isinstance(values, list) and len(values) == 1 and isinstance(values[0], list):
            values = values[0]  # A tokenizer that is asked for tensors gives a batch of one.
        if isinstance(values, list) and set(map(type, values)) <= {int, float, bool if key != "input_ids" else int}:
            array = np.array(values)
            is_whole = array.dtype.kind == "f" and (array.clip(-1e15, 1e15).round() == array).all()
            if is_whole or array.dtype.kind in "ib":
                return array.astype(np.int64)
    raise InputError(f"{where}: the field {key} is not a list of integers. Fix that record.")
