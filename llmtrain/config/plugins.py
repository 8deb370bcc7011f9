"""What other installed packages add, through entry points. A config or a checkpoint can name only these, never code."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from llmtrain.errors import InputError, first_line


@cache
def families() -> dict[str, EntryPoint]:
    """By `model.family`: a subclass of `ModelConfig`."""
    return {point.name: point for point in entry_points(group="llmtrain.families")}


@cache
def formats() -> dict[str, EntryPoint]:
    """By file ending: a function from an open binary file to its documents."""
    return {f".{point.name.lower()}": point for point in entry_points(group="llmtrain.formats")}


def load(point: EntryPoint) -> Any:
    try:
        return point.load()
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"The plug-in {point.name} ({point.value}) does not load: {first_line(error)}. Install its package again."
        ) from None
