"""The list of keys with their defaults and descriptions, which are the docstrings of the schema's fields."""

import json
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from llmtrain.config.schema import Config
from llmtrain.config.validation import to_plain


@dataclass(frozen=True)
class Key:
    name: str
    default: str
    description: str


def describe(section_name: str, section: object) -> list[Key]:
    # A family that only changes a key's default keeps its description.
    kinds = filter(is_dataclass, reversed(type(section).__mro__))
    docs = {name: text for kind in kinds for name, text in _field_docs(kind).items()}
    keys = []
    for name, value in to_plain(section).items():
        default = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        keys.append(Key(f"{section_name}.{name}", default, docs.get(name, "")))
    return keys


def describe_all(config: Config) -> list[Key]:
    return [key for section in fields(config) for key in describe(section.name, getattr(config, section.name))]


def _field_docs(kind: Any) -> dict[str, str]:
    # `TypeAdapter` rejects `config=` for a dataclass, so wrap the dataclass in a list.
    schema = TypeAdapter(list[kind], config=ConfigDict(use_attribute_docstrings=True)).json_schema()
    properties = schema["$defs"][kind.__name__]["properties"]
    return {name: field["description"] for name, field in properties.items() if "description" in field}
