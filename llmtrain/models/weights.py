"""Weights on disk: an architecture, and tensors that are read when asked for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmtrain.config.model import ModelConfig
from llmtrain.errors import InputError
from llmtrain.files import new_checksum, read_json_object
from llmtrain.models import build_model
from llmtrain.tensor_files import LazyTensor, open_tensors


@dataclass(frozen=True)
class Published:
    """Weights in a form that other tools read, under those tools' names."""

    format: str
    tensors: dict[str, LazyTensor]
    config: dict[str, Any] | None
    """The `config.json` of a Hugging Face folder; None for a bare `.pth`."""


@dataclass(frozen=True)
class Weights:
    """Under our parameter names. Making one checks it, so no parameter is ever left unset."""

    path: Path
    config: ModelConfig
    tensors: dict[str, LazyTensor]
    published: "Published | None" = None
    """As they were read, if they were published rather than trained here."""
    spell: Callable[[str], str] = str
    """From our name of a tensor to the one in the file, for messages."""

    def fingerprint(self, names: Iterable[str] | None = None) -> int:
        """Of the names and values, however they are stored. Those of disjoint `names` add up to that of all."""
        total = 0
        for name in self.tensors if names is None else names:
            digest = new_checksum()
            digest.update(name.encode())
            for part in self.tensors[name].read().flatten().split(1 << 22):
                digest.update(part.float().contiguous().numpy().data)
            total += digest.intdigest()
        return total

    def glance(self) -> str:
        """A checksum of the smallest tensors, which tells models apart without reading them."""
        return f"{self.fingerprint(sorted(self.tensors, key=lambda name: self.tensors[name].nbytes)[:4]):x}"

    def __post_init__(self) -> None:
        if not self.config.vocab_size:
            raise InputError(f"The config of {self.path} gives no vocab_size.")
        specs = build_model(self.config).parameter_specs()
        problems = [f"{self.spell(name)} is missing" for name in specs if name not in self.tensors]
        for name, tensor in self.tensors.items():
            if name not in specs or not isinstance(tensor, LazyTensor):
                problems.append(f"{self.spell(name)} is not one of the model's tensors")
            elif not tensor.dtype.is_floating_point:
                problems.append(f"{self.spell(name)} is quantised, as {tensor.dtype}")
            elif tensor.shape != specs[name].shape:
                problems.append(f"{self.spell(name)} has shape {list(tensor.shape)}, not {list(specs[name].shape)}")
        if problems:
            more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
            raise InputError(
                f"The weights in {self.path} do not fit their architecture: {'; '.join(problems[:3])}{more}. "
                "Check that the config and the weights belong together."
            )


def tensors_in_folder(folder: Path) -> dict[str, LazyTensor]:
    """The tensors of a Hugging Face folder: safetensors or `.bin`, whole or in shards."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return open_tensors(folder / name)
        if (index := folder / f"{name}.index.json").is_file():
            shards = read_json_object(index).get("weight_map")
            if not isinstance(shards, dict):
                raise InputError(f"{index} has no weight_map. Copy the file again.")
            files = (folder / shard for shard in sorted(set(map(str, shards.values()))))
            return {key: tensor for file in files for key, tensor in open_tensors(file).items()}
    raise InputError(f"{folder} holds no model.safetensors or pytorch_model.bin, whole or in shards.")
