"""Weights on disk: an architecture, and tensors that are read when asked for."""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llmtrain.config.families.base import ModelConfig
from llmtrain.errors import InputError
from llmtrain.models import build_model
from llmtrain.models.weights.base_files import BaseFiles
from llmtrain.storage.files import new_checksum, read_json_object, safe_glob
from llmtrain.storage.tensor_files import LazyTensor, open_tensors
from llmtrain.system.console import logger

Tensors = dict[str, LazyTensor]

# The name parts that torch.compile, DDP, activation checkpointing, FSDP and Lightning add to what they wrap.
_WRAPPERS = {"_orig_mod", "module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"}
# The prefixes that peft and TRL add to the model that they wrap.
_OUTER_MODEL = re.compile(r"^(module\.)?(pretrained_model\.|base_model\.model\.)+")
# Masks and rotary tables that older releases stored, and that follow from the config.
_DERIVED = re.compile(r".*(\.inv_freq|\.position_ids|\.masked_bias|\.causal_mask|att(n|ention)\.bias)")
# In the order that transformers looks for them. A variant, such as fp16, goes before the last suffix.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class Published:
    """Weights in a format that other tools read, under those tools' names."""

    format: str
    tensors: Tensors
    config: dict[str, Any] | None
    """The `config.json` of a Hugging Face folder; None for a bare `.pth`."""
    fixed_keys: tuple[str, ...] = ()
    """The token id keys of `config`, such as `pad_token_id`, that an export must not change."""


@dataclass(frozen=True)
class Weights:
    """Weights under our parameter names. Construction checks them, so no parameter is ever left unset."""

    path: Path
    config: ModelConfig
    tensors: Tensors
    published: "Published | None" = None
    """The tensors as they were read, if they came from a published model."""
    stored_name: Callable[[str], str] = str
    """Maps our name of a tensor to its name in the file, for messages."""
    base_files: Callable[[], BaseFiles] = BaseFiles
    unmerged: "tuple[Weights, str] | None" = None
    """The base and the checksum of the peft adapter that was merged in, if any."""

    def fingerprint(self, names: Iterable[str] | None = None) -> int:
        """Hash the names and values, however they are stored. Fingerprints of disjoint `names` add up to the whole."""
        total = 0
        for name in self.tensors if names is None else names:
            digest = new_checksum()
            digest.update(name.encode())
            if self.unmerged:  # A merge rounds differently from one processor to the next.
                base, adapter = self.unmerged
                digest.update(f"{adapter} {base.fingerprint({name} & base.tensors.keys())}".encode())
            else:
                for part in self.tensors[name].read().flatten().split(1 << 22):
                    digest.update(part.float().contiguous().numpy().data)
            total += digest.intdigest()
        return total

    def quick_fingerprint(self) -> str:
        """A checksum of the smallest tensors, which tells models apart without reading them."""
        return f"{self.fingerprint(sorted(self.tensors, key=lambda name: self.tensors[name].nbytes)[:4]):x}"

    def candidate_bases(self, config: ModelConfig) -> list["Weights"]:
        """Return each way of loading these weights that a LoRA may have used. Its base's fingerprint selects one.

        Runs of checkpoint format 1 ignored an adapter in the base's folder. If the head and the embedding differed
        although the config tied them, those runs used either one for both.
        """
        has_adapter_beside = self.unmerged is not None and self.unmerged[0].path == self.path
        config = config.with_vocab_size(min(config.vocab_size, self.config.vocab_size))  # A LoRA may add tokens.
        names, readings = build_model(config).specs, []
        for weights in [self, self.unmerged[0]] if self.unmerged and has_adapter_beside else [self]:
            used = {name: tensor for name, tensor in weights.tensors.items() if name in names}
            heads = [tensor for name, tensor in weights.tensors.items() if name not in names]
            swaps = [{name: head} for head in heads for name in used if used[name].shape == head.shape]
            with suppress(InputError):
                readings += [replace(weights, config=config, tensors=used | swap) for swap in [{}, *swaps]]
        return readings

    def __post_init__(self) -> None:
        if not self.config.vocab_size:
            raise InputError(f"The config of {self.path} gives no vocab_size.")
        specs, stored_name = build_model(self.config).parameter_specs(), self.stored_name
        problems = [f"{stored_name(name)} is missing" for name in specs if name not in self.tensors]
        for name, tensor in self.tensors.items():
            if name not in specs or not isinstance(tensor, LazyTensor):
                problems.append(f"{stored_name(name)} is not one of the model's tensors")
            elif not tensor.dtype.is_floating_point or tensor.dtype.itemsize == 1:
                problems.append(f"{stored_name(name)} is quantised, as {tensor.dtype}")
            elif tensor.shape != specs[name].shape:
                problems.append(f"{stored_name(name)} has shape {list(tensor.shape)}, not {list(specs[name].shape)}")
        if problems:
            raise InputError(
                f"The weights in {self.path} do not fit their architecture: {_first_few(problems, '; ')}. "
                "Check that the config and the weights belong together."
            )


def _first_few(items: list[str], separator: str) -> str:
    return separator.join(items[:3]) + (f", and {len(items) - 3} more" if len(items) > 3 else "")


def are_equal(one: LazyTensor, other: LazyTensor) -> bool:
    return one is other or one.read().float().equal(other.read().float())


def unwrapped(tensors: dict[Any, LazyTensor]) -> Tensors:
    """Remove the wrappers' parts from each name, unless another tensor already has the shorter name."""
    renamed: Tensors = {}
    for name, tensor in tensors.items():
        bare = ".".join(part for part in str(name).split(".") if part not in _WRAPPERS)
        renamed[str(name) if bare in tensors or bare in renamed else bare] = tensor
    return renamed


def without_extras(
    tensors: Tensors, wanted: Collection[str], folder: Path, stored_name: Callable[[str], str] = str
) -> Tensors:
    """Drop the tensors that the model has no place for, such as a value head, as transformers does."""
    extras = tensors.keys() - set(wanted)
    named = sorted(stored_name(name) for name in extras if not _DERIVED.fullmatch(name))
    if tensors.keys() < {*wanted, *extras}:  # The extras may be misnamed missing tensors, so let the error list both.
        return {name: tensor for name, tensor in tensors.items() if name in wanted or not _DERIVED.fullmatch(name)}
    if named:
        logger.warning(f"Leaving out tensors of {folder} that its config has no place for: {_first_few(named, ', ')}.")
    return {name: tensor for name, tensor in tensors.items() if name not in extras}


def weights_file(folder: Path, config: dict[str, Any]) -> Path | None:
    """Find a Hugging Face folder's weights: a safetensors or `.bin` file, or an index of shards."""
    if named := config.get("transformers_weights"):
        return folder / str(named)
    if usual := next((folder / name for name in _WEIGHT_FILES if (folder / name).is_file()), None):
        return usual
    for name in _WEIGHT_FILES:
        pattern = ".*.".join(name.rsplit(".", 1))
        variants = sorted(path for path in safe_glob(folder, pattern) if "-of-" not in path.name)
        if len(variants) > 1:
            names = ", ".join(path.name for path in variants)
            raise InputError(f"{folder} has several variants of its weights: {names}. Rename one to {name}.")
        if variants:
            return variants[0]
    return None


def tensors_in_folder(folder: Path, config: dict[str, Any]) -> Tensors:
    if (file := weights_file(folder, config)) is None:
        raise InputError(f"{folder} holds no model.safetensors or pytorch_model.bin, whole or in shards.")
    files = [file]
    if file.suffix == ".json":
        shards = read_json_object(file).get("weight_map")
        if not isinstance(shards, dict):
            raise InputError(f"{file} has no weight_map. Copy the file again.")
        files = [folder / shard for shard in sorted(set(map(str, shards.values())))]
    stored = {name: tensor for path in files for name, tensor in open_tensors(path).items()}
    return unwrapped({_OUTER_MODEL.sub("", str(name)): tensor for name, tensor in stored.items()})
