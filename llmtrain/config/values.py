"""The types of config values, with their ranges and what a change on resume means."""

from enum import Enum, auto
from typing import Annotated, Any, Literal, TypeVar, get_args, get_type_hints

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def one_of(*choices: str) -> AfterValidator:
    """Like `Literal`, for choices that are known only at run time."""
    literal: Any = Literal[choices]
    return AfterValidator(TypeAdapter(literal).validate_python)


_NUMBER = BeforeValidator(_not_bool)
Item = TypeVar("Item")
OneOrMany = Annotated[list[Item], BeforeValidator(_as_list)]

Positive = Annotated[int, Field(ge=1), _NUMBER]
Count = Annotated[int, Field(ge=0), _NUMBER]
PositiveReal = Annotated[float, Field(gt=0), _NUMBER]
Real = Annotated[float, Field(ge=0), _NUMBER]
Ratio = Annotated[float, Field(ge=0, le=1), _NUMBER]
BelowOne = Annotated[float, Field(ge=0, lt=1), _NUMBER]
RampEnd = Annotated[float, Field(gt=0, le=1e18), _NUMBER]
Text = Annotated[str, Field(min_length=1)]

FIELD_NAMES = {
    "messages": ("messages", "conversations", "conversation", "dialog", "dialogue", "chat", "turns"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "user", "human", "inputs", "input"),
    "context": ("input", "context", "passage"),
    "answer": ("output", "completion", "response", "answer", "solution", "target", "targets", "tgt", "assistant"),
    "reasoning": ("reasoning_content", "thinking", "reasoning"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "documents": ("documents",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "role": ("role", "from", "speaker"),
    "content": ("content", "value", "text", "message"),
    "tool_calls": ("tool_calls", "function_call"),
    "weight": ("weight", "train", "training", "trainable", "loss", "loss_mask"),
}
"""Maps each key of `data.fields`, a part of a fine-tuning record or turn, to the names that datasets give it."""


def _by_part(chosen: dict[str, str]) -> dict[str, str]:
    """Key `data.fields` by the parts of `FIELD_NAMES`. Users may write a usual name instead: `output` for `answer`."""
    by_part: dict[str, str] = {}
    for key, name in chosen.items():
        if not (parts := [part for part, usual in FIELD_NAMES.items() if key == part or key in usual]):
            raise ValueError(f"{key} is none of {', '.join(FIELD_NAMES)}")
        has_prompt = any(other != key and other in FIELD_NAMES["prompt"] for other in chosen)
        if (part := parts[-1] if has_prompt else parts[0]) in by_part or name in by_part.values():
            raise ValueError(f"should name each part once, and each field once, but {key}={name} repeats one")
        by_part[part] = name
    return by_part


FieldNames = Annotated[dict[str, Text], AfterValidator(_by_part)]


class OnResume(Enum):
    """What it means to change a key when a run resumes. Each key's type says so, as in `seed: Fixed[int]`."""

    FREE = auto()
    """The change is applied silently, unless the key has a check of its own, as `model.init_from` does."""
    ANNOUNCED = auto()
    """The change is applied and logged, and the divergence detector no longer compares losses with earlier ones."""
    CHANGES_LOSS = auto()
    """Like `ANNOUNCED`, but refused while a divergence is suspected, since it changes how the loss is computed."""
    SELECTS_DATA = auto()
    """The change needs `checkpoint.new_data=true` if it changes the training samples."""
    FIXED = auto()
    """The change is refused."""


Free = Annotated[Item, OnResume.FREE]
Announced = Annotated[Item, OnResume.ANNOUNCED]
ChangesLoss = Annotated[Item, OnResume.CHANGES_LOSS]
SelectsData = Annotated[Item, OnResume.SELECTS_DATA]
Fixed = Annotated[Item, OnResume.FIXED]


def resume_rules(section: type) -> dict[str, OnResume]:
    """The rule of each field of a config dataclass that declares one."""
    hints = get_type_hints(section, include_extras=True)
    return {name: rule for name, hint in hints.items() for rule in get_args(hint) if isinstance(rule, OnResume)}
