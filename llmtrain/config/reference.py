"""The list of keys with their defaults and descriptions, read from the schema's own source."""

import ast
import inspect
import json
from dataclasses import dataclass, fields
from functools import cache
from itertools import pairwise

from llmtrain.config.schema import Config
from llmtrain.config.validation import to_plain


@dataclass(frozen=True)
class Key:
    name: str
    default: str
    description: str


def describe(section_name: str, section: object) -> list[Key]:
    # A family that only changes a key's default keeps its description.
    docs = {name: text for kind in reversed(type(section).__mro__[:-1]) for name, text in _field_docs(kind).items()}
    values = to_plain(section)
    return [Key(f"{section_name}.{name}", _format_default(values[name]), docs.get(name, "")) for name in values]


def describe_all(config: Config) -> list[Key]:
    return [key for section in fields(config) for key in describe(section.name, getattr(config, section.name))]


def _format_default(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


@cache
def _field_docs(kind: type) -> dict[str, str]:
    """Return the docstring under each field of a dataclass."""
    docs = {}
    definition = ast.parse(inspect.getsource(kind)).body[0]
    assert isinstance(definition, ast.ClassDef)
    for first, second in pairwise(definition.body):
        match first, second:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docs[name] = text
    return docs
