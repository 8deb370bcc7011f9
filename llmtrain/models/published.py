"""Reading weights in the form that their authors publish."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from llmtrain.errors import InputError
from llmtrain.files import read_json_object
from llmtrain.models.llama import read_llama
from llmtrain.models.weights import Weights

_READERS: dict[str, Callable[[Path, dict[str, Any]], Weights]] = {"llama": read_llama}


def read_published(folder: Path) -> Weights:
    file = folder / "config.json"
    published = read_json_object(file)
    kind = str(published.get("model_type"))
    if kind not in _READERS:
        raise InputError(f"{file} has model_type {kind}. The types that can be read are: {', '.join(_READERS)}.")
    try:
        return _READERS[kind](folder, published)
    except KeyError as error:
        raise InputError(f"{file} lacks {error}, which a {kind} config needs.") from None
