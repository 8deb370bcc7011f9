"""Records that are tokenised already, as transformers and TRL store them."""

import json
from contextlib import suppress
from typing import Any

import numpy as np

from llmtrain.errors import InputError

_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
TOKEN_FIELDS = ("input_ids", "attention_mask", "labels", *_MASKS)
_NOT_SCORED = -100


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
        raise InputError(f"{where}: each of labels must be its id in input_ids, unshifted, or -100. Fix that record.")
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
