"""A peft adapter folder, merged into its base by peft itself."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from llmtrain.config.families.base import ModelConfig
from llmtrain.errors import InputError, first_line
from llmtrain.models import build_model
from llmtrain.models.weights.base import Tensors, Weights, unwrapped
from llmtrain.models.weights.published import format_of
from llmtrain.storage.files import checksum, file_checksum, read_bytes, read_json_object
from llmtrain.storage.tensor_files import LazyTensor, open_tensors, write_safetensors
from llmtrain.system.console import logger

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_COPIES = {"modules_to_save", "original_module"}
_PROBE_TOKENS = 8
_PROBE_TOLERANCE = 1e-3  # Of the largest logit: well above fp32's rounding.


def merged(base: Weights, folder: Path) -> Weights:
    """Merge an adapter into `base`. This loads the whole model in fp32, then keeps only the changed tensors."""
    file = next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), None)
    if file is None:
        raise InputError(f"{folder} has {ADAPTER_CONFIG} but no {' or '.join(ADAPTER_WEIGHTS)}. Copy it again.")
    stored = unwrapped(open_tensors(file))
    with torch.random.fork_rng([]), torch.no_grad(), _explain_peft_errors(folder, base):
        torch.default_generator.manual_seed(0)  # peft initialises an adapter randomly before loading it.
        settings = _settings(folder)
        config, tensors, model = _model_for_peft(base, stored, settings)
        values = _merged_values(model, settings, stored)

    # An adapter on only the embedding or only the head unties them.
    published_name = format_of(config.family).published_name
    ours = {published_name(name): name for name, _ in build_model(config).named_parameters(remove_duplicate=False)}
    values = {ours[name]: value for name, value in values.items() if name in ours}
    if unset := next((name for name, value in values.items() if value.isnan().any()), None):
        raise InputError(
            f"The adapter in {folder} leaves part of {base.stored_name(unset)} without values. If its vocabulary is "
            "larger than the base's, save it with save_embedding_layers=True."
        )
    kept = build_model(config).specs
    if any(not any(values[name].equal(values[other]) for other in kept) for name in values.keys() - kept.keys()):
        config = config.untied()
    result = {name: _reuse_if_equal(tensors.get(name), values[name]) for name in build_model(config).specs}
    adapter = checksum(read_bytes(folder / ADAPTER_CONFIG)) + file_checksum(file)
    return Weights(folder, build_model(config).config, result, stored_name=base.stored_name, unmerged=(base, adapter))


@contextmanager
def _explain_peft_errors(folder: Path, base: Weights) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # This module checks for what peft only warns about.
            yield
    except InputError:
        raise
    except Exception as error:  # Each kind of adapter fails in its own way.
        reason = " ".join(str(error).split()[:60]).rstrip(".") or first_line(error)
        kind = read_json_object(folder / ADAPTER_CONFIG).get("peft_type")
        raise InputError(
            f"peft cannot merge the {kind} adapter in {folder} into {base.path}: {reason}. "
            "Only an adapter that merges into the weights that it was trained on can be used."
        ) from None


def _settings(folder: Path) -> Any:
    import peft

    given = read_json_object(path := folder / ADAPTER_CONFIG)
    if given.get("peft_type") not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
        raise ValueError(f"its peft_type is unknown to peft {peft.__version__}")
    settings = peft.PEFT_TYPE_TO_CONFIG_MAPPING[given["peft_type"]].from_pretrained(str(folder))
    if settings.is_prompt_learning or settings.is_adaption_prompt:
        raise ValueError("it adds to the model's input, not to its weights")
    if settings.task_type not in (None, "CAUSAL_LM"):
        raise ValueError(f"its task_type is {settings.task_type}, not CAUSAL_LM")
    if unknown := [key for key, value in given.items() if value and not hasattr(settings, key)]:
        logger.warning(f"peft {peft.__version__} ignores these keys of {path}: {', '.join(unknown)}.")
    settings.task_type, settings.inference_mode = None, True
    return settings


def _model_for_peft(base: Weights, stored: Tensors, settings: Any) -> tuple[ModelConfig, Tensors, nn.Module]:
    """The base's architecture and tensors, and a model that holds them under their published names."""
    config, tensors, runs_as = format_of(base.config.family).for_peft(base)
    vocab_size = _adapter_vocab_size(runs_as, stored, settings)
    model = build_model(runs_as.with_vocab_size(vocab_size))
    model.allocate(torch.device("cpu"), lambda _: torch.float32)
    for name, parameter in model.named_parameters():
        if not parameter.numel():
            continue
        value = tensors[name].read()
        shared = tuple(slice(min(sizes)) for sizes in zip(parameter.shape, value.shape, strict=True))
        parameter.fill_(torch.nan)[shared] = value[shared]  # The adapter must bring the rows of any new tokens.
    model.eval()
    inner = format_of(runs_as.family).transformers_model(model)
    return config.with_vocab_size(vocab_size), tensors, _RenamedLayers(model) if inner is None else inner


def _adapter_vocab_size(config: ModelConfig, stored: Tensors, settings: Any) -> int:
    """The adapter's vocabulary size, which exceeds the base's if it was trained with added tokens."""
    model, published_format = build_model(config), format_of(config.family)
    inner = published_format.transformers_model(model)
    table = next(module for module in model.modules() if isinstance(module, nn.Embedding))
    ends = (table if inner is None else inner.get_input_embeddings(), model.head_module())
    for name, module in model.named_modules():
        for wrapping in ("", ".base_layer", ".token_adapter.base_layer") if module in ends else ():
            if tensor := stored.get("base_model.model." + published_format.published_name(f"{name}{wrapping}.weight")):
                return config.vocab_size + tensor.shape[0] - module.weight.shape[0]
    tokens = getattr(settings, "trainable_token_indices", None) or getattr(settings, "token_indices", None) or []
    lists = tokens.values() if isinstance(tokens, dict) else [tokens]
    return max([config.vocab_size, *(token + 1 for indices in lists for token in indices)])


class _RenamedLayers(nn.Module):
    """The layers of a family that transformers lacks, arranged under their authors' names. It cannot run."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        for name, module in model.named_modules():
            *path, leaf = format_of(model.config.family).published_name(f"{name}.").rstrip(".").split(".")
            if not name or not list(module.parameters(recurse=False)):
                continue
            parent: nn.Module = self
            for step in path:
                if not hasattr(parent, step):
                    parent.add_module(step, nn.Module())
                parent = parent.get_submodule(step)
            parent.add_module(leaf, module)


def _merged_values(model: Any, settings: Any, stored: Tensors) -> dict[str, Tensor]:
    import peft

    adapted = peft.PeftModel(model, settings)
    with TemporaryDirectory() as scratch:  # peft would ignore the tensors whose names have a wrapper's prefix.
        write_safetensors(Path(scratch, ADAPTER_WEIGHTS[0]), stored)
        renames = getattr(model, "_checkpoint_conversion_mapping", None)
        report = adapted.load_adapter(scratch, "default", torch_device="cpu", key_mapping=renames)
    if report.missing_keys:
        raise ValueError(f"{report.missing_keys[0]} is missing")
    # With save_embedding_layers, peft also writes a saved module under names that it does not read.
    if unused := [key for key in report.unexpected_keys if not _COPIES & set(key.split("."))]:
        raise ValueError(f"{unused[0]} has no place in the base")

    expected = _probe_logits(model)
    seen = set()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in seen:  # Untie it, or merging into the embedding would change the head too.
                setattr(module, name, nn.Parameter(parameter.clone()))
            seen.add(parameter)
    model = adapted.merge_and_unload()
    if (_probe_logits(model) - expected).abs().max() > _PROBE_TOLERANCE * expected.abs().max():
        raise ValueError("the merged model gives different logits than the adapter does")
    return {name: parameter.detach() for name, parameter in model.named_parameters(remove_duplicate=False)}


def _probe_logits(model: Any) -> Tensor:
    if isinstance(model, _RenamedLayers):
        return torch.zeros(1)
    return model(input_ids=torch.arange(_PROBE_TOKENS)[None], use_cache=False).logits


def _reuse_if_equal(original: LazyTensor | None, value: Tensor) -> LazyTensor:
    if original and original.read().float().equal(value):
        return replace(original, dtype=torch.float32, read=lambda: original.read().float())
    return LazyTensor(tuple(value.shape), value.dtype, value.clone)
