"""What each family contributes to a GGUF file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch import Tensor

from llmtrain.errors import InputError
from llmtrain.models.weights.base import Tensors
from llmtrain.storage.tensor_files import LazyTensor


@dataclass(frozen=True)
class GgufModel:
    architecture: str
    settings: dict[str, int | float | bool | str | list[bool]]
    """The metadata, without the architecture's name in front of each key."""
    tensors: Tensors
    exact: set[str] = field(default_factory=set)
    """The matrices that stay in fp32, like all vectors."""


def transformed(tensor: LazyTensor, change: Callable[[Tensor], Tensor]) -> LazyTensor:
    shape = tuple(change(torch.empty(tensor.shape, device="meta")).shape)
    return LazyTensor(shape, tensor.dtype, lambda: change(tensor.read()))


def refuse(what: str, remedy: str = "Export it without --format gguf, for other tools.") -> NoReturn:
    raise InputError(f"llama.cpp cannot run {what}. {remedy}")
