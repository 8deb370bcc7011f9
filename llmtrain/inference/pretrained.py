"""Opening a MODEL: a run folder, a checkpoint folder, a Hugging Face folder or hub name, or an RWKV `.pth`."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from llmtrain import hub
from llmtrain.checkpoint.layout import Checkpoint, DamagedError
from llmtrain.checkpoint.load import checkpoints_in, read_loop_state, read_weights
from llmtrain.data.tokenizers import HUB_FILES, Tokenizer, tokenizer_in
from llmtrain.errors import InputError, first_line
from llmtrain.hardware import DTYPES
from llmtrain.models import build_model
from llmtrain.models.base import LanguageModel
from llmtrain.models.formats import read_published
from llmtrain.models.weights import Weights


@dataclass(frozen=True)
class Pretrained:
    weights: Weights
    base_folder: Path | None = None
    """Where the weights that a checkpoint's run started from were."""

    def tokenizer(self, eod_token: str | None = None) -> Tokenizer | None:
        return tokenizer_in(self.weights.path, eod_token)

    def load(self, dtype: torch.dtype | str = "fp32", device: torch.device | str = "cpu") -> LanguageModel:
        model = build_model(self.weights.config)
        model.allocate(_checked_device(device), checked_dtype(dtype))
        for name, parameter in model.named_parameters():
            parameter.detach().copy_(self.weights.tensors[name].read())
        return model.eval()


def load_model(
    path: str | os.PathLike[str], *, dtype: torch.dtype | str = "fp32", device: torch.device | str = "cpu"
) -> nn.Module:
    """The model of a run's newest checkpoint, a checkpoint, a Hugging Face folder or name, or a `.pth`; in eval mode.

    `model(input_ids)` gives logits of shape [batch, time, vocabulary].
    """
    return open_pretrained(os.fspath(path)).load(dtype, device)


def open_pretrained(name: str, *, verify: bool = True, family: str | None = None) -> Pretrained:
    """Reads names and shapes, not yet the weights.

    `verify` compares a checkpoint's files with their checksums. `family="hf"` leaves any folder to transformers' code.
    """
    path = _locate(name)
    folder = path.parent if path.is_file() and path.with_suffix(".data.json").exists() else path
    if folder.is_file():
        return Pretrained(read_published(folder))
    try:
        checkpoint = Checkpoint.read(folder) or next(iter(checkpoints_in(folder)[0]), None)
        for file, record in checkpoint.model_files.items() if checkpoint and verify else []:
            if problem := record.problem_with(file):
                raise DamagedError(problem)
    except DamagedError as error:
        raise InputError(f"The checkpoint in {name} is damaged: {error}. Name an earlier one's folder.") from None
    if checkpoint:
        base = read_loop_state(checkpoint).init_from
        return Pretrained(read_weights(checkpoint), Path(base) if base else None)
    if any(folder.glob("*.data.json")):
        raise InputError(f"{name} has no .success file: its save never completed. Name an earlier checkpoint.")
    if not (folder / "config.json").is_file():
        raise InputError(f"{name} holds no model: it is not a checkpoint, a run with one, or a Hugging Face folder.")
    return Pretrained(read_published(folder, family))


def _locate(name: str) -> Path:
    path = hub.locate(name, [*HUB_FILES, "model*.safetensors", "model.safetensors.index.json"], "model")
    if path.is_dir() and not any(path.glob("*.safetensors")):  # Many repositories hold both forms; fetch only one.
        path = hub.locate(name, ["pytorch_model*.bin", "pytorch_model.bin.index.json"], "model")
    return path


def checked_dtype(dtype: torch.dtype | str) -> torch.dtype:
    known = DTYPES | {str(kind).removeprefix("torch."): kind for kind in DTYPES.values()}
    if isinstance(dtype, str) and dtype not in known:
        raise InputError(f"The dtype {dtype} is unknown. Choose from {', '.join(DTYPES)}.")
    return known[dtype] if isinstance(dtype, str) else dtype


def _checked_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"The device {device} cannot be used: {first_line(error)}. Try cpu.") from None
