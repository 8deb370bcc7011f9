"""The kinds of value that keys take."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


_NUMBER = BeforeValidator(_not_bool)
OneOrMany = BeforeValidator(_as_list)

Positive = Annotated[int, Field(ge=1), _NUMBER]
Count = Annotated[int, Field(ge=0), _NUMBER]
PositiveReal = Annotated[float, Field(gt=0), _NUMBER]
Real = Annotated[float, Field(ge=0), _NUMBER]
Ratio = Annotated[float, Field(ge=0, le=1), _NUMBER]
BelowOne = Annotated[float, Field(ge=0, lt=1), _NUMBER]
Template = Literal["auto", "tokenizer", "llama2", "telechat", "telechat2", "plain"]
Text = Annotated[str, Field(min_length=1)]
