"""Reading and writing folders of any other architecture that transformers has."""

from collections import defaultdict
from copy import deepcopy
from pathlib import Path
from typing import Any

from llmtrain.config.families.base import ModelConfig
from llmtrain.config.families.hf import HfConfig
from llmtrain.errors import InputError, first_line
from llmtrain.models import build_model
from llmtrain.models.weights.base import Published, Tensors, Weights, are_equal, without_extras
from llmtrain.models.weights.base_files import TOKEN_KEYS
from llmtrain.models.weights.published import PublishedFormat


class HfFormat(PublishedFormat):
    NAME = "hf"

    def architecture(self, folder: Path, settings: dict[str, Any]) -> ModelConfig:
        if not settings.get("model_type"):
            raise KeyError("model_type")
        # Building the model fills in the sizes, also those that the config leaves to their defaults.
        return build_model(HfConfig(vocab_size=1, config=str(folder), settings=settings)).config

    def read(self, folder: Path, config: ModelConfig, source: Published) -> Weights:
        from llmtrain.models.hf.conversion import as_loaded

        model: Any = build_model(config)
        try:
            tensors = as_loaded(model.inner, source.tensors)
        except (RuntimeError, ValueError, KeyError) as error:
            raise InputError(
                f"transformers cannot convert the tensors in {folder}: {first_line(error)}. "
                "Check that none is missing, and that the config and the weights belong together."
            ) from None
        if _differs_where_tied(model, tensors):  # transformers trusts the tensors over the flag.
            config = config.untied()
            tied, model = _names_of_each_parameter(model), build_model(config)
            tensors = _under_every_name(tensors, tied)
            if name := _differs_where_tied(model, tensors):
                raise InputError(f"{name} in {folder} differs from the tensor that this architecture ties it to.")
        groups = _names_of_each_parameter(model)
        aliases = {name for names in groups for name in names[1:]}
        tensors = {name: tensor for name, tensor in _under_every_name(tensors, groups).items() if name not in aliases}
        return Weights(folder, model.config, without_extras(tensors, [names[0] for names in groups], folder), source)

    def write(self, weights: Weights) -> Published:
        from llmtrain.models.hf.conversion import as_published
        from llmtrain.models.hf.model import with_special_floats

        assert isinstance(weights.config, HfConfig)
        model: Any = build_model(weights.config)
        settings = with_special_floats(weights.config.settings)
        if settings["model_type"] == "granitemoehybrid":  # transformers 4 and 5 both read these names.
            settings["layer_types"] = [
                "attention" if kind == "full_attention" else "mamba" for kind in settings["layer_types"]
            ]
        # transformers 4 may read a key by an alias, such as `num_experts` for `num_local_experts`.
        settings |= {other: settings[key] for other, key in model.inner.config.attribute_map.items() if key in settings}
        fixed = {key for key in TOKEN_KEYS if not _may_be_null(key, settings)}
        # Models like RoBERTa count positions from the padding token's id, so that id is part of their architecture.
        tables = (module for name, module in model.named_modules() if "position" in name or "pos_emb" in name)
        if any(getattr(table, "padding_idx", None) is not None for table in tables):
            fixed.add("pad_token_id")
        return Published("hf", as_published(model.inner, weights.tensors), settings, tuple(fixed))

    def transformers_model(self, model: Any) -> Any:
        return model.inner


def _names_of_each_parameter(model: Any) -> list[list[str]]:
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return list(names.values())


def _differs_where_tied(model: Any, tensors: Tensors) -> str | None:
    for names in _names_of_each_parameter(model):
        stored = [name for name in names if name in tensors]
        for name in stored[1:]:
            if not are_equal(tensors[stored[0]], tensors[name]):
                return name
    return None


def _under_every_name(tensors: Tensors, groups: list[list[str]]) -> Tensors:
    """List each tied tensor under all of its names, since it may be stored under any one."""
    return {name: tensors[one] for names in groups for one in names if one in tensors for name in names} | tensors


def _may_be_null(key: str, settings: dict[str, Any]) -> bool:
    from transformers import AutoConfig

    try:
        AutoConfig.for_model(**deepcopy(settings) | {key: None})
    except Exception:  # Each architecture checks its config in its own way.
        return False
    return True
