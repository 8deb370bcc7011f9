"""Published mixtures have a tensor for each matrix of each expert, whereas the decoder stacks them."""

from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from llmtrain.config.families.llama import DecoderConfig
from llmtrain.errors import InputError
from llmtrain.models.weights.base import Tensors
from llmtrain.storage.tensor_files import LazyTensor

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MIXTRAL_MODULE = ".block_sparse_moe."
_MIXTRAL_PARTS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


def stacked(tensors: Tensors, config: DecoderConfig, folder: Path) -> Tensors:
    """Stacks that transformers 5 has saved as they are pass through."""
    stored = {_without_prefix(name): name for name in tensors}
    result = dict(tensors)
    for stack, shape, part_names in _stacks(config):
        names = [stored.get(_without_prefix(name)) for name in part_names]
        if not any(names):
            continue
        for name, found in zip(part_names, names, strict=True):
            if found is None or tensors[found].shape != shape:
                problem = f"has shape {list(tensors[found].shape)}, not {list(shape)}" if found else "is missing"
                raise InputError(
                    f"{name} in {folder} {problem}. Check that the config and the weights belong together."
                )
        parts = [result.pop(name) for name in names if name]
        whole = config.num_experts, len(parts) // config.num_experts * shape[0], shape[1]
        result[stack] = LazyTensor(whole, parts[0].dtype, partial(_joined, parts, whole))
    return {name.replace(_MIXTRAL_MODULE, ".mlp."): tensor for name, tensor in result.items()}


def _without_prefix(name: str) -> str:
    return name[name.find("layers.") :]


def unstacked(tensors: Tensors, config: DecoderConfig) -> Tensors:
    # The parts of a stack are written one after another, so each stack is read only once.
    read = lru_cache(maxsize=1)(lambda name: tensors[name].read())

    def read_part(name: str, shape: tuple[int, int], index: int) -> Tensor:
        return read(name).reshape(-1, *shape)[index].clone()

    stacks = {name: (shape, part_names) for name, shape, part_names in _stacks(config)}
    result = {name: tensor for name, tensor in tensors.items() if name not in stacks}
    for name, (shape, part_names) in stacks.items():
        for index, part in enumerate(part_names):
            result[part] = LazyTensor(shape, tensors[name].dtype, partial(read_part, name, shape, index))
    module = _MIXTRAL_MODULE if config.model_type == "mixtral" else ".mlp."
    return {name.replace(".mlp.", module): tensor for name, tensor in result.items()}


def _stacks(config: DecoderConfig) -> Iterator[tuple[str, tuple[int, int], list[str]]]:
    """Each stack's name, with the shape and the published names of its matrices, in order."""
    size, width = config.expert_size, config.hidden_size
    module, stacks = (_MIXTRAL_MODULE, _MIXTRAL_PARTS) if config.model_type == "mixtral" else (".mlp.", _PARTS)
    for layer in config.expert_layers:
        prefix = f"model.layers.{layer}{module}experts"
        for stack, parts in stacks.items():
            names = [f"{prefix}.{expert}.{part}.weight" for expert in range(config.num_experts) for part in parts]
            shape = (width, size) if stack == "down_proj" else (size, width)
            yield f"model.layers.{layer}.mlp.experts.{stack}", shape, names


def _joined(parts: list[LazyTensor], shape: tuple[int, ...]) -> Tensor:
    joined = torch.empty(len(parts), *parts[0].shape, dtype=parts[0].dtype)
    for place, part in zip(joined, parts, strict=True):
        place.copy_(part.read())
    return joined.view(shape)
