"""Reading and writing weights in the formats that each family's authors publish."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from llmtrain.config.families import FALLBACK_FAMILY, FAMILIES, family_named
from llmtrain.config.families.base import ModelConfig
from llmtrain.config.validation import parse_model_config, to_plain
from llmtrain.errors import InputError, first_line
from llmtrain.models.hf.rope import with_context_length
from llmtrain.models.weights.base import Published, Tensors, Weights, tensors_in_folder, unwrapped
from llmtrain.models.weights.base_files import CONFIG, BaseFiles
from llmtrain.storage.files import read_json_object
from llmtrain.storage.tensor_files import open_tensors

_FORMAT_VERSION = 1


class PublishedFormat:
    """How one family's weights are published. This base class, which plug-ins get, keeps our tensor names."""

    NAME = "safetensors"
    ALIASES: tuple[str, ...] = ("hf",)  # Other values of `--format` that mean `NAME`.

    def recognises(self, settings: dict[str, Any]) -> bool:
        """Whether a `config.json` describes this family. To return True, also override `architecture` and `read`."""
        return False

    def architecture(self, folder: Path, settings: dict[str, Any]) -> ModelConfig:
        raise NotImplementedError

    def read(self, folder: Path, config: ModelConfig, source: Published) -> Weights:
        raise NotImplementedError

    def read_by_shapes(self, path: Path, settings: dict[str, Any] | None, tensors: Tensors) -> Weights | None:
        """Read weights whose tensors alone define the architecture, or return None. A lone file has no `settings`."""
        return None

    def write(self, weights: Weights) -> Published:
        return Published(self.NAME, weights.tensors, {"format_version": _FORMAT_VERSION} | to_plain(weights.config))

    def writers(self) -> dict[str, Callable[[Weights], Published]]:
        """The writer for each value of `--format`."""
        return {self.NAME: self.write}

    def published_name(self, name: str) -> str:
        return name

    def with_context_length(self, settings: dict[str, Any], length: int) -> dict[str, Any]:
        """An exported `config.json` whose stated context length covers `length` tokens, where that is safe."""
        return with_context_length(settings, length)

    def padding_offset(self, weights: Weights, name: str, dtype: torch.dtype) -> Tensor:
        """When the vocabulary is padded, each new row of the tensor `name` is the mean row plus this offset."""
        return torch.zeros(())

    def warn_on_export(self, config: ModelConfig, format_name: str, base: BaseFiles) -> None:
        """Log any limitation of the folder that is being written."""

    def for_peft(self, base: Weights) -> tuple[ModelConfig, Tensors, ModelConfig]:
        """The architecture and tensors that a peft adapter expects, and the config of the model that peft wraps."""
        return base.config, base.tensors, base.config

    def transformers_model(self, model: nn.Module) -> Any:
        """The transformers model that `model` wraps, or None."""


def format_of(family: str) -> PublishedFormat:
    return resolve_name(family_named(family).published_format)()


def read_published(path: Path, family: str | None = None) -> Weights:
    """Open a Hugging Face folder or a single file of weights."""
    settings = None if path.is_file() else read_json_object(path / CONFIG)
    tensors = unwrapped(open_tensors(path)) if settings is None else tensors_in_folder(path, settings)
    for name in FAMILIES:
        if weights := format_of(name).read_by_shapes(path, settings, tensors):
            return weights
    if settings and "family" in settings and "model_type" not in settings:  # See `PublishedFormat.write`.
        if settings.get("format_version") not in (None, _FORMAT_VERSION):
            raise InputError(f"{path / CONFIG} is newer than format {_FORMAT_VERSION}. Upgrade llmtrain.")
        return Weights(
            path, parse_model_config(settings), tensors, base_files=cache(partial(BaseFiles.from_folder, path))
        )
    config = published_architecture(path, family)
    weights = format_of(config.family).read(path, config, Published(config.family, tensors, settings))
    return replace(weights, base_files=cache(partial(BaseFiles.from_folder, path)))


def published_architecture(folder: Path, family: str | None = None) -> ModelConfig:
    """The architecture that a folder's `config.json` describes. With `family="hf"`, no other family is tried."""
    settings = read_json_object(folder / CONFIG)
    try:
        candidates = [] if family == FALLBACK_FAMILY else FAMILIES
        found = next((name for name in candidates if format_of(name).recognises(settings)), FALLBACK_FAMILY)
        return format_of(found).architecture(folder, settings)
    except KeyError as error:
        kind = settings.get("model_type") or "model"
        raise InputError(f"{folder / CONFIG} lacks {error}, which a {kind} config needs.") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"{folder / CONFIG} has a value of the wrong type or range: {first_line(error)}.") from None


def to_published(weights: Weights, wanted: str | None) -> Published:
    """Convert to the format `wanted`, by default the family's own. Tensors already in that format pass through."""
    own = format_of(weights.config.family)
    name = own.NAME if wanted is None or wanted in own.ALIASES else wanted
    if name not in (writers := own.writers()):
        raise InputError(f"--format {wanted} is not available for this model. Its formats are: {', '.join(writers)}.")
    written, read = writers[name](weights), weights.published
    if not read or read.format != name:
        return written
    # Keep the stored names only if they are the usual ones, with or without prefix: only transformers 5 loads others.
    has_usual_names = all(key in read.tensors or key.partition(".")[2] in read.tensors for key in written.tensors)
    return replace(written, tensors=read.tensors) if read.config is None or has_usual_names else written
