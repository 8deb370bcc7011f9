"""JSON files that wrap their records in an object, as in `{"version": 1, "data": [...]}`."""

from collections.abc import Iterator
from typing import Any

from llmtrain.config.data import DataConfig
from llmtrain.config.values import FIELD_NAMES
from llmtrain.data.readers.documents import AmbiguousError, is_record
from llmtrain.data.readers.json_records import Entry, Scanner
from llmtrain.data.sft.conversations import is_conversation
from llmtrain.data.sft.fields import is_bad_verdict, normalize_name

_MAX_DEPTH = 3
_SHARED_PARTS = ("system", "prompt", "context", "tools", "documents", "chat_template_kwargs")
_PROMPT_FIELDS = {"instructions", *(name for part in _SHARED_PARTS for name in FIELD_NAMES[part])} - {"user"}

Keys = tuple[str, ...]


def wrapped_records(scanner: Scanner, path: Keys) -> Iterator[Entry]:
    return (entry for keys, _, entry in _walk(scanner) if keys == path)


def find_wrapper(name: str, scanner: Scanner, config: DataConfig) -> tuple[Keys, Keys] | None:
    """Return the path to the records and the ignored keys, or None if the file is not one wrapper object."""
    own: dict[str, Any] = {}
    lists: dict[Keys, Any] = {}
    for keys, is_item, (_, value, _) in _walk(scanner):
        if keys in lists or (len(keys) == 1 and keys[0] in own):
            continue
        if is_item and isinstance(value, dict) and not _is_turn(keys[-1], value):
            lists[keys] = value
        elif keys[0] not in own:
            own[keys[0]] = [value] if is_item else value
            # A prompt may be meant for a list of records that follows it.
            if normalize_name(keys[0]) not in _PROMPT_FIELDS and is_record(own, config):
                return None
    found = [keys for keys, first in lists.items() if is_record(first, config)]
    if not found and not is_record(own, config):
        found = list(lists)
    if scanner.peek() or not found:
        return None
    if len(found) > 1:
        names = " or ".join(".".join(keys) for keys in found[:10])
        raise AmbiguousError(f"{name}: the records could be those of {names}. Save each list as a file of its own.")
    ignored = tuple(key for key in dict.fromkeys([*own, *(keys[0] for keys in lists)]) if key != found[0][0])
    for key in ignored if config.format == "sft" else ():
        has_value = own.get(key) or (key,) in lists
        if has_value and normalize_name(key) in _PROMPT_FIELDS and key not in config.ignore_fields:
            raise AmbiguousError(
                f"{name}: the field {key} stands outside the records, and may change their meaning. "
                f"Move it into each record, or set data.ignore_fields={key}."
            )
    if config.format == "sft" and is_bad_verdict(found[0][-1]):
        raise AmbiguousError(f"{name}: the records are under {found[0][-1]}. To train on them, save the list alone.")
    return found[0], ignored


def _is_turn(key: str, item: dict[str, Any]) -> bool:
    has_turns = is_conversation({name: value for name, value in item.items() if isinstance(value, list)})
    return not has_turns and (is_conversation({key: [item]}) or ("role" in item and not is_conversation(item)))


def _walk(scanner: Scanner, above: Keys = ()) -> Iterator[tuple[Keys, bool, Entry]]:
    """Yield each value of an object as (keys, is_item, value). The items of an array are yielded one by one."""
    for _ in scanner.members("{}"):
        keys = (*above, str(scanner.value()[1]))
        scanner.expect(":")
        if scanner.peek() == "[":
            yield from ((keys, True, scanner.value()) for _ in scanner.members("[]"))
        elif scanner.peek() == "{" and len(keys) < _MAX_DEPTH:
            yield from _walk(scanner, keys)
        else:
            yield keys, False, scanner.value()
