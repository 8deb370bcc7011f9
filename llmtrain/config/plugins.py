"""Plug-ins: the entry points of other installed packages. A config or checkpoint can name only these, never code."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from llmtrain.errors import InputError, first_line


@cache
def families() -> dict[str, EntryPoint]:
    """Return the entry points of `ModelConfig` subclasses, by `model.family`."""
    return {point.name: point for point in entry_points(group="llmtrain.families")}


@cache
def formats() -> dict[str, EntryPoint]:
    """Return the entry points of readers, by file suffix. A reader yields the documents of an open binary file."""
    return {f".{point.name.lower()}": point for point in entry_points(group="llmtrain.formats")}


def load(point: EntryPoint) -> Any:
    try:
        return point.load()
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"The plug-in {point.name} ({point.value}) does not load: {first_line(error)}. Install its package again."
        ) from None
