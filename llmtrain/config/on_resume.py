"""What it means to change a key when a run resumes. Each key's type says so, as in `seed: Fixed[int]`."""

from enum import Enum, auto
from typing import Annotated, TypeVar, get_args, get_type_hints

Value = TypeVar("Value")


class OnResume(Enum):
    FREE = auto()
    """The change is applied. It does not affect what the model learns."""
    ANNOUNCED = auto()
    """The change is applied, and the run says so."""
    CHANGES_LOSS = auto()
    """The change is announced, and the divergence detector no longer compares losses with earlier ones."""
    SELECTS_DATA = auto()
    """The change needs `checkpoint.new_data=true` if it leads to other tokens."""
    FIXED = auto()
    """The change is refused."""


Free = Annotated[Value, OnResume.FREE]
Announced = Annotated[Value, OnResume.ANNOUNCED]
ChangesLoss = Annotated[Value, OnResume.CHANGES_LOSS]
SelectsData = Annotated[Value, OnResume.SELECTS_DATA]
Fixed = Annotated[Value, OnResume.FIXED]


def resume_rules(section: type) -> dict[str, OnResume]:
    """The rule of each field of a config dataclass that declares one."""
    hints = get_type_hints(section, include_extras=True)
    return {name: rule for name, hint in hints.items() for rule in get_args(hint) if isinstance(rule, OnResume)}
