"""The fields of a fine-tuning record or of one of its turns. Each is taken once, so that none is overlooked."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llmtrain.config.values import FIELD_NAMES
from llmtrain.data.sft.example_fields import is_empty, is_metadata, refusal
from llmtrain.errors import InputError

FIX_IT = "Fix or remove that record."


def plain_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_")


class Fields:
    def __init__(self, record: dict[str, Any], chosen: Mapping[str, str], ignore: Sequence[str], ignored: set[str]):
        """`chosen` is `data.fields` and `ignore` is `data.ignore_fields`. What is left out is added to `ignored`."""
        self._chosen, self._ignore, self.ignored = chosen, ignore, ignored
        unwanted = set(map(plain_name, ignore))
        # Error messages use the templates' names for these parts, so ignoring that name ignores its aliases too.
        for part in ("reasoning", "tools", "tool_calls"):
            if FIELD_NAMES[part][0] in unwanted:
                aliases = {*FIELD_NAMES[part], plain_name(chosen.get(part, part))}
                mapped_elsewhere = {plain_name(name) for other, name in chosen.items() if other != part}
                unwanted |= aliases - mapped_elsewhere
        ignored.update(name for name in record if plain_name(name) in unwanted)
        self.rest = {name: value for name, value in record.items() if plain_name(name) not in unwanted}
        """The fields that have not been taken yet."""

    def inner(self, record: dict[str, Any]) -> "Fields":
        return Fields(record, self._chosen, self._ignore, self.ignored)

    def names_for(self, part: str) -> list[str]:
        """Return the fields that can hold that part of an example: the user's choice, or else the usual names."""
        present = [name for name, value in self.rest.items() if value is not None]
        chosen = {plain_name(name): key for key, name in self._chosen.items()}
        usual = FIELD_NAMES[part]
        found = [name for name in present if chosen.get(plain_name(name)) == part]
        found = found or [name for name in present if plain_name(name) in usual and plain_name(name) not in chosen]
        order = {name: place for place, name in enumerate(usual)}
        return sorted(found, key=lambda name: (is_empty(self.rest[name]), order.get(plain_name(name), 0)))

    def take(self, part: str) -> tuple[str, Any]:
        """Remove the first field for that part, and return its name and value. The value is None if there is none."""
        names = self.names_for(part)
        return (names[0], self.rest.pop(names[0])) if names else (part, None)

    def take_text(self, part: str) -> str | None:
        name, value = self.take(part)
        return None if value is None else text_in(name, value)

    def take_json(self, part: str, kind: type) -> Any:
        name, value = self.take(part)
        return None if is_empty(value) else json_in(name, value, kind)

    def ignore_metadata(self) -> None:
        """Add the remaining fields to `ignored`. Refuse any that is neither empty nor metadata."""
        for name, value in self.rest.items():
            if not is_empty(value):
                if not is_metadata(name, value):
                    raise refusal(name, value)
                self.ignored.add(name)


def text_in(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"the field {name} is not a string. {FIX_IT}")
    return value


def json_in(name: str, value: Any, kind: Any) -> Any:
    """Return a list or an object, parsing it first where a table or a dataset holds it as JSON text."""
    try:
        parsed = json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, kind):
        raise InputError(f"the field {name} should be {'a list of objects' if kind is list else 'an object'}. {FIX_IT}")
    return parsed


def as_function(tool: Any) -> Any:
    """Wrap a bare function description or call as OpenAI's format does."""
    return tool if isinstance(tool, dict) and "function" in tool else {"type": "function", "function": tool}
