"""Weights in the forms that each family's authors publish: reading them, and writing them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from llmtrain.config.families.base import ModelConfig
from llmtrain.errors import InputError
from llmtrain.models.decoder import llama, telechat
from llmtrain.models.hf import published as hf
from llmtrain.models.rwkv import published as rwkv
from llmtrain.models.weights.base import Published, Weights, tensors_in_folder, unwrapped
from llmtrain.models.weights.base_files import BaseFiles
from llmtrain.storage.files import read_json_object
from llmtrain.storage.tensor_files import open_tensors

_READERS: dict[str, Callable[[Path, ModelConfig, Published], Weights]] = {
    "llama": llama.read,
    "telechat": telechat.read,
    "hf": hf.read,
}
# Each family's formats; the first is its own.
_WRITERS: dict[str, dict[str, Callable[[Weights], Published]]] = {
    "llama": {"llama": llama.write},
    "telechat": {"telechat": telechat.write, "llama": telechat.write_as_llama},
    "rwkv": {"pth": rwkv.write},
    "hf": {"hf": hf.write},
}


def published_name(config: ModelConfig, name: str) -> str:
    """What the family's authors call one of our parameters."""
    return telechat.published_name(name) if config.family == "telechat" else name


def read_published(path: Path, family: str | None = None) -> Weights:
    """A Hugging Face folder, or a file of RWKV weights."""
    if path.is_file():
        return rwkv.read(path, Published("pth", unwrapped(open_tensors(path)), None))
    config: dict[str, Any] = read_json_object(path / "config.json")
    tensors = tensors_in_folder(path, config)
    if rwkv.EMBEDDING in tensors and config.get("model_type") == "rwkv":  # transformers' own RWKV has other names.
        return rwkv.read(path, Published("pth", tensors, None))
    architecture = published_architecture(path, family)
    weights = _READERS[architecture.family](path, architecture, Published(architecture.family, tensors, config))
    return replace(weights, base_files=cache(partial(BaseFiles.of_folder, path)))


def published_architecture(folder: Path, family: str | None = None) -> ModelConfig:
    """From a Hugging Face folder's `config.json` alone."""
    config = read_json_object(folder / "config.json")
    kind = config.get("model_type") if family != "hf" else None
    try:
        if kind == "telechat":
            return telechat.architecture(folder, config)
        return (llama if kind == "llama" and llama.is_llama2(config) else hf).architecture(folder, config)
    except KeyError as error:
        raise InputError(f"{folder / 'config.json'} lacks {error}, which a {kind or 'model'} config needs.") from None


def _as_they_are(weights: Weights) -> Published:
    """For a plug-in's family."""
    return Published("safetensors", weights.tensors, weights.config.architecture())


def to_published(weights: Weights, wanted: str | None) -> Published:
    """In the format `wanted`, or the family's own. Tensors read in that format are given back as they were."""
    writers = _WRITERS.get(weights.config.family, {"safetensors": _as_they_are})
    own = next(iter(writers))
    name = own if wanted is None or (wanted == "hf" and own != "pth") else wanted
    if name not in writers:
        raise InputError(f"--format {wanted} does not suit this model, which can be written as: {', '.join(writers)}.")
    written, read = writers[name](weights), weights.published
    if read and read.format == name and (read.config is None or _has_published_names(read, written)):
        return replace(written, tensors=read.tensors)
    return written


def _has_published_names(read: Published, written: Published) -> bool:
    """With or without the base model's prefix. transformers 5 also loads names that nothing else does."""
    return all(name in read.tensors or name.partition(".")[2] in read.tensors for name in written.tensors)
