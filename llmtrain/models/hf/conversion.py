"""transformers 5 renames and fuses some published tensors as it loads them. This applies its rules lazily."""

from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from llmtrain.models.weights.base import Tensors
from llmtrain.storage.tensor_files import LazyTensor


def as_loaded(model: Any, stored: Tensors) -> Tensors:
    """Convert tensors as `from_pretrained` does for `model`. A tensor that the model lacks keeps its name."""
    renamings, converters = _by_kind(get_model_conversion_mapping(model))
    places, prefix = model.state_dict(), model.base_model_prefix
    tensors: Tensors = {}
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(stored, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, places)
        if target not in places or (target != name and target in stored and name not in places):
            tensors[name] = stored[name]
        elif pattern is None:
            tensors[target] = stored[name]
        else:
            groups[target][name] = pattern

    def convert(target: str, values: dict[str, Tensor]) -> dict[str, Tensor]:
        patterns = groups[target]
        converter = deepcopy(next(one for one in converters if set(patterns.values()) & set(one.source_patterns)))
        for name, value in values.items():
            converter.add_tensor(target, name, patterns[name], value)
        converted = converter.convert(target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    waiting: dict[str, Tensor] = {}
    for target, names in groups.items():
        tensors |= _convert_lazily(partial(convert, target), {name: stored[name] for name in names}, waiting)
    return tensors


def as_published(model: Any, tensors: Tensors) -> Tensors:
    """Convert tensors as `save_pretrained` does, to the layout that transformers 4 and other tools read."""
    rules = get_model_conversion_mapping(model, add_legacy=False)
    # A rule for the whole model's prefix serves only to load it from a larger model. Rules for its parts still apply.
    model._weight_conversions = [r for r in rules if r.scope_prefix or not isinstance(r, loading.PrefixChange)]
    renamings, converters = _by_kind([rule.reverse_transform() for rule in reversed(model._weight_conversions)])
    groups: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        name = model.all_tied_weights_keys.get(name, name)  # The others are tied to this one.
        groups[loading.rename_source_key(name, renamings, converters, reverse=True)[0]][name] = tensor
    published: Tensors = {}
    waiting: dict[str, Tensor] = {}
    for group in groups.values():
        published |= _convert_lazily(partial(loading.revert_weight_conversion, model), group, waiting)
    return published


def _by_kind(rules: list[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    return renamings, [rule for rule in rules if isinstance(rule, loading.WeightConverter)]


def _convert_lazily(
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]], sources: Tensors, waiting: dict[str, Tensor]
) -> Tensors:
    """Defer `convert` until a result is read. The other results of the latest conversion are cached in `waiting`."""

    def read(name: str) -> Tensor:
        if name not in waiting:
            waiting.clear()
            waiting.update(convert({source: tensor.read() for source, tensor in sources.items()}))
        return waiting.pop(name)

    blanks = {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in sources.items()}
    return {
        name: LazyTensor(tuple(blank.shape), blank.dtype, partial(read, name))
        for name, blank in convert(blanks).items()
    }
