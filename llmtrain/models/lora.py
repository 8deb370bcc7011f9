"""LoRA: peft's adapters on any family's linear layers."""

import math
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from llmtrain.config.schema import LoraConfig
from llmtrain.errors import InputError, did_you_mean
from llmtrain.models.base import LanguageModel
from llmtrain.models.weights.published import format_of
from llmtrain.storage.tensor_files import LazyTensor

DOWN, UP = ".lora_A.weight", ".lora_B.weight"


@dataclass(frozen=True)
class Adapters:
    """What a checkpoint records of its LoRA."""

    rank: int
    alpha: float
    dropout: float
    is_transposed: bool
    """Whether the layers keep their weights as [in, out], as GPT-2's do."""

    def merged_into(self, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Return `tensors` in fp32, with each adapter added to its layer's weight when that weight is read."""
        merged = {}
        for name, tensor in tensors.items():
            layer = name.removesuffix(".weight")
            if not name.endswith((DOWN, UP)):
                read = partial(self._merged, tensor, tensors.get(layer + DOWN), tensors.get(layer + UP))
                merged[name] = LazyTensor(tensor.shape, torch.float32, read)
        return merged

    def _merged(self, weight: LazyTensor, down: LazyTensor | None, up: LazyTensor | None) -> Tensor:
        if down is None or up is None:
            return weight.read().float()
        change = self.alpha / self.rank * (up.read() @ down.read())
        return weight.read().float() + (change.T if self.is_transposed else change)


def add_adapters(model: LanguageModel, config: LoraConfig) -> Adapters:
    """Add adapters to a model on the meta device, and freeze everything except them and `lora.also_train`."""
    import peft

    head = model.head_module()
    layers = {name: module for name, module in model.named_modules() if module is not head}
    linears = [name for name, one in layers.items() if isinstance(one, nn.Linear) or type(one).__name__ == "Conv1D"]
    targets = _matching("lora.targets", config.targets, linears, model) if config.targets else linears
    also_trained = _also_trained(model, config.also_train)
    new_rows = set() if config.train_tokens_from is None else _train_new_rows(model, config, also_trained)
    is_transposed = not any(isinstance(layers[name], nn.Linear) for name in targets)

    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.effective_alpha,
        lora_dropout=config.dropout,
        target_modules="|".join(map(re.escape, targets)),
        fan_in_fan_out=is_transposed,
    )
    # Given a mixture's `config.model_type`, peft would redirect the targets to transformers' stacked experts.
    architecture, model.config = model.config, None  # type: ignore[assignment]
    with torch.device("meta"):
        peft.inject_adapter_in_model(settings, model)
    model.config = architecture
    for name, parameter in model.parameters_by_name().items():
        parameter.requires_grad_(name.endswith((DOWN, UP)) or name in also_trained | new_rows)
    return Adapters(config.rank, config.effective_alpha, config.dropout, is_transposed)


def initial_value(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor | None:
    """Initialise an adapter as peft does, so that the model starts as its base. Return None for other parameters."""
    if name.endswith(DOWN):
        return torch.empty(shape).uniform_(-1, 1, generator=generator) / math.sqrt(shape[1])
    return torch.zeros(shape) if name.endswith(UP) else None


def _also_trained(model: LanguageModel, wanted: list[str]) -> set[str]:
    names = {parameter: name for name, parameter in model.named_parameters()}

    def parameters_of(modules: list[nn.Module]) -> list[str]:
        return [names[parameter] for module in modules for parameter in module.parameters(recurse=False)]

    kinds = {
        "biases": [name for name in names.values() if name.endswith(".bias")],
        "norms": parameters_of([module for module in model.modules() if type(module).__name__.endswith("Norm")]),
        "embeddings": parameters_of([module for module in model.modules() if isinstance(module, nn.Embedding)]),
        "head": parameters_of([model.head_module()]),
    }
    if empty := [kind for kind in wanted if kinds.get(kind) == []]:
        raise InputError(f"lora.also_train names {empty[0]}, and this model has none. Remove it.")
    by_name = _matching("lora.also_train", [part for part in wanted if part not in kinds], list(names.values()), model)
    return {name for kind in wanted for name in kinds.get(kind, [])} | set(by_name)


def _train_new_rows(model: LanguageModel, config: LoraConfig, wholly_trained: set[str]) -> set[str]:
    """Return the names of the embedding and the head, having made their old tokens' rows ignore their gradient."""
    first, vocab_size = config.train_tokens_from or 0, model.config.vocab_size
    if first >= vocab_size:
        raise InputError(f"lora.train_tokens_from={first} is not in the vocabulary of {vocab_size}. Lower it.")

    def mask_gradients(module: nn.Module, _inputs: Any, attribute: str) -> None:
        """A sharding engine replaces the parameters, so hook whichever one the module is about to use."""
        parameter = getattr(module, attribute)
        if parameter.requires_grad and not hasattr(parameter, "masks_old_rows"):
            rows = model.parallel.tensor.span(vocab_size)
            old = min(max(first - rows.start, 0), len(rows))
            parameter.masks_old_rows = parameter.register_hook(
                lambda gradient: torch.cat([torch.zeros_like(gradient[:old]), gradient[old:]])
            )

    names = {parameter: name for name, parameter in model.named_parameters()}
    tables = (one for one in model.modules() if isinstance(one, nn.Embedding) and len(one.weight) == vocab_size)
    for module in (*tables, model.head_module()):
        for attribute, parameter in module.named_parameters(recurse=False):
            if names[parameter] not in wholly_trained:
                module.register_forward_pre_hook(partial(mask_gradients, attribute=attribute))
                model.partly_frozen.add(names[parameter])
    return model.partly_frozen


def _matching(key: str, parts: list[str], names: list[str], model: LanguageModel) -> list[str]:
    """Return the names that contain one of `parts` as whole dotted components, in our naming or the published one."""
    published_name = format_of(model.config.family).published_name
    theirs = {name: published_name(f"{name}.").rstrip(".") for name in names}
    found = set()
    for part in parts:
        matches = {name for name in names if f".{part.strip('.')}." in f".{name}. .{theirs[name]}."}
        if not matches:
            known = list(dict.fromkeys(re.sub(r".*\.\d+\.", "", name) for name in theirs.values()))
            hint = did_you_mean(part, [*known, *(name.rpartition(".")[2] for name in known)])
            if model.config.expert_layers and key == "lora.targets":
                hint += " Routed experts get no adapters, but lora.also_train=[experts] trains them."
            raise InputError(f"{key} has {part}, which matches nothing.{hint} This model has: {', '.join(known)}.")
        found |= matches
    return [name for name in names if name in found]
