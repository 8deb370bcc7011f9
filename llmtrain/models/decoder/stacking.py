"""Published mixtures have a tensor for each matrix of each expert, whereas the decoder stacks them."""

from collections.abc import Iterator
from functools import lru_cache, partial

import torch
from torch import Tensor

from llmtrain.config.families.llama import DecoderConfig
from llmtrain.models.weights.base import Tensors
from llmtrain.storage.tensor_files import LazyTensor

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MIXTRAL_PARTS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


def stacked(tensors: Tensors, config: DecoderConfig) -> Tensors:
    """Matrices that are missing or misshapen stay unstacked, so that the check of the weights names them."""
    tensors = {name.replace(".block_sparse_moe.", ".mlp."): tensor for name, tensor in tensors.items()}
    for name, shape, part_names in _stacks(config):
        for names in (part_names, [f"model.{one}" for one in part_names], [one[len("model.") :] for one in part_names]):
            if all(one in tensors and tensors[one].shape == shape for one in names):
                parts = [tensors.pop(one) for one in names]
                whole = config.num_experts, len(parts) // config.num_experts * shape[0], shape[1]
                tensors[name] = LazyTensor(whole, parts[0].dtype, partial(_joined, parts, whole))
    return tensors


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
    module = ".block_sparse_moe." if config.model_type == "mixtral" else ".mlp."
    return {name.replace(".mlp.", module): tensor for name, tensor in result.items()}


def _stacks(config: DecoderConfig) -> Iterator[tuple[str, tuple[int, int], list[str]]]:
    """Each stack's name, with the shape and the published names of its matrices, in order."""
    size, width = config.expert_size, config.hidden_size
    for layer in config.expert_layers:
        prefix = f"model.layers.{layer}.mlp.experts"
        for stack, parts in (_MIXTRAL_PARTS if config.model_type == "mixtral" else _PARTS).items():
            names = [f"{prefix}.{expert}.{part}.weight" for expert in range(config.num_experts) for part in parts]
            yield f"{prefix}.{stack}", (width, size) if stack == "down_proj" else (size, width), names


def _joined(parts: list[LazyTensor], shape: tuple[int, ...]) -> Tensor:
    joined = torch.empty(len(parts), *parts[0].shape, dtype=parts[0].dtype)
    for place, part in zip(joined, parts, strict=True):
        place.copy_(part.read())
    return joined.view(shape)
