"""Opening a MODEL: a run folder, a checkpoint folder, a Hugging Face or peft folder or hub name, or an RWKV `.pth`."""

import os
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn

from llmtrain.checkpoint import load
from llmtrain.checkpoint.layout import Checkpoint, DamagedError
from llmtrain.checkpoint.starting_points import locate_base
from llmtrain.checkpoint.state import BaseReference, TrainState
from llmtrain.config.data import Template
from llmtrain.config.families import family_of
from llmtrain.data.chat.builtin import choose_template
from llmtrain.errors import InputError, first_line
from llmtrain.inference.defaults import InferenceDefaults
from llmtrain.inference.locating import base_of_adapter, has_weights, locate
from llmtrain.models import build_model
from llmtrain.models.base import LanguageModel
from llmtrain.models.lora import Adapters
from llmtrain.models.weights.base import Weights
from llmtrain.models.weights.base_files import CONFIG, BaseFiles
from llmtrain.models.weights.merging import ADAPTER_CONFIG, merged
from llmtrain.models.weights.published import format_of, read_published, to_published
from llmtrain.storage.files import safe_glob
from llmtrain.storage.tensor_files import LazyTensor
from llmtrain.system.hardware import DTYPES
from llmtrain.tokenizers import Tokenizer, load_folder_tokenizer
from llmtrain.tokenizers.conversion.fast import load_like_transformers


@dataclass(frozen=True)
class Lora:
    adapters: Adapters
    base: BaseReference | None
    tensors: dict[str, LazyTensor]  # As stored, before merging.


@dataclass(frozen=True)
class Pretrained:
    """An opened model. `name` is what the user asked for, and any adapters are already merged into `weights`."""

    weights: Weights
    name: str
    state: TrainState | None = None
    checkpoint: Checkpoint | None = None
    lora: Lora | None = None
    base: "Pretrained | None" = None
    """The base of a LoRA or a peft adapter. It supplies whatever a peft adapter's folder lacks."""

    @property
    def defaults(self) -> InferenceDefaults | None:
        """The text format that it was trained on, or None if llmtrain did not train it."""
        if self.state:
            return InferenceDefaults.from_run_config(self.state.config)
        return InferenceDefaults.from_export(self.weights.path) or (self.base.defaults if self.base else None)

    @property
    def last_template(self) -> Template:
        return self.defaults.template if self.defaults else "auto"

    def tokenizer(self, eod_token: str | None = None) -> Tokenizer | None:
        if self.checkpoint:
            found = load.read_tokenizer(self.checkpoint, eod_token)
        else:
            found = load_folder_tokenizer(self.weights.path, eod_token)
            found = found or (self.base.tokenizer(eod_token) if self.base else None)
        return load_like_transformers(found) if found and self.last_template == "tokenizer" else found

    def template(self, tokenizer: Tokenizer) -> Template:
        """The chat template that it was fine-tuned with, or else the one that fine-tuning would choose."""
        return choose_template(self.last_template, family_of(self.weights.config), tokenizer)

    def default_seq_len(self) -> int:
        window = (self.defaults or InferenceDefaults.for_external_model(None)).eval_seq_len
        return min(window, build_model(self.weights.config).position_limit() or window)

    def context_length(self) -> int | None:
        """The context that its export states, if that states one."""
        own_format, trained = format_of(self.weights.config.family), self.weights.base_files().seq_len
        settings = own_format.with_context_length(to_published(self.weights, None).config or {}, trained)
        settings = settings.get("text_config") or settings
        return next(filter(None, map(settings.get, ("n_positions", "max_position_embeddings", "n_ctx"))), None)

    def load(self, dtype: torch.dtype | str = "fp32", device: torch.device | str | None = "cpu") -> LanguageModel:
        """Build the model with its weights, in eval mode. `device=None` means a GPU if there is one."""
        model, kind = build_model(self.weights.config), parse_dtype(dtype)
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        try:
            device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InputError(f"The device {device} cannot be used: {first_line(error)}. Try cpu.") from None
        model.allocate(device, lambda _: kind)
        for name, parameter in model.parameters_by_name().items():
            parameter.detach().copy_(self.weights.tensors[name].read())
        return model.eval()


def load_model(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str = "fp32",
    device: torch.device | str = "cpu",
    base: str | os.PathLike[str] | None = None,
) -> nn.Module:
    """Load a run's newest checkpoint, a checkpoint, a Hugging Face folder or name, or a `.pth`, in eval mode.

    `model(input_ids)` gives logits of shape [batch, time, vocabulary]. A LoRA's adapters are merged into its weights;
    `base` says where its base is, if that has moved.
    """
    return open_pretrained(os.fspath(path), base=os.fspath(base) if base else None).load(dtype, device)


def open_pretrained(
    name: str, *, verify: bool = True, family: str | None = None, base: str | None = None
) -> Pretrained:
    """Open a model, reading its tensors' names and shapes but not yet their values.

    `verify` compares a checkpoint's files with their checksums. `family="hf"` forces transformers' own model code.
    """
    path = locate(name)
    folder = path.parent if path.is_file() and path.with_suffix(".data.json").exists() else path
    checkpoint = None if folder.is_file() else _checkpoint_in(folder, verify)
    is_adapter = not checkpoint and (folder / ADAPTER_CONFIG).is_file()
    if base and not (is_adapter or (checkpoint and load.read_lora(checkpoint)[1])):
        raise InputError(f"{name} is not a LoRA with a base model, so --base does not apply. Remove it.")
    if checkpoint:
        return _open_checkpoint(checkpoint, name, base, verify)
    if is_adapter:
        return _open_adapter(folder, name, base, verify, family)
    if not (folder.is_file() or (folder / CONFIG).is_file()):
        raise InputError(f"{name} holds no model: it is not a checkpoint, a run with one, or a Hugging Face folder.")
    return Pretrained(read_published(folder, family), name)


def _open_adapter(folder: Path, name: str, moved_base: str | None, verify: bool, family: str | None) -> Pretrained:
    if not moved_base and has_weights(folder):  # As in transformers, a base in the same folder comes first.
        base = Pretrained(read_published(folder, family), name)
    else:
        try:
            base = open_pretrained(moved_base or base_of_adapter(folder), verify=verify, family=family)
        except InputError as error:
            raise InputError(
                f"Cannot open the base of the adapter {name}. {error} Say where the base is with --base, or in "
                f"base_model_name_or_path in {folder / ADAPTER_CONFIG}."
            ) from None

    def base_files() -> BaseFiles:
        theirs, own = base.weights.base_files(), BaseFiles.from_folder(folder)
        files = theirs.files | {name: content for name, content in own.files.items() if name != CONFIG}
        return BaseFiles(files, own.tokens | theirs.tokens, theirs.seq_len)

    return Pretrained(replace(merged(base.weights, folder), base_files=base_files), name, base=base)


def _checkpoint_in(folder: Path, verify: bool) -> Checkpoint | None:
    try:
        checkpoint = Checkpoint.read(folder) or next(iter(load.checkpoints_in(folder)[0]), None)
        if checkpoint and verify and (damage := checkpoint.damage_among(checkpoint.model_files)):
            raise DamagedError(damage)
    except DamagedError as error:
        raise InputError(f"The checkpoint in {folder} is damaged: {error}. Name an earlier one's folder.") from None
    if not checkpoint and safe_glob(folder, "*.data.json"):
        raise InputError(f"{folder} has no .success file: its save never completed. Name an earlier checkpoint.")
    return checkpoint


def _open_checkpoint(checkpoint: Checkpoint, name: str, moved_base: str | None, verify: bool) -> Pretrained:
    config, stored = load.read_architecture(checkpoint), load.read_tensors(checkpoint)
    state = load.read_train_state(checkpoint)
    adapters, base = load.read_lora(checkpoint)
    weights = partial(Weights, checkpoint.folder, config, base_files=cache(partial(load.read_base_files, checkpoint)))
    if adapters is None:
        return Pretrained(weights(stored), name, state, checkpoint)
    opened, frozen = None, {}
    if base:
        advice = f"Name the weights that {checkpoint.folder} was trained on with --base, or base= in Python."
        try:
            place = moved_base or locate_base(base, checkpoint.folder)
            opened = open_pretrained(place, verify=verify, family=config.family)
        except InputError as error:
            raise InputError(f"Cannot open the LoRA's base. {error} {advice}") from None
        candidates = opened.weights.candidate_bases(config)
        if verify or len(candidates) > 1:
            candidates = [one for one in candidates if f"{one.fingerprint():x}" == base.fingerprint]
        if not candidates:
            raise InputError(f"The weights in {place} are not the LoRA's base: their fingerprint differs. {advice}")
        frozen, base = candidates[0].tensors, replace(base, name=moved_base or base.name)
    lora = Lora(adapters, base, stored)
    return Pretrained(weights(adapters.merged_into(frozen | stored)), name, state, checkpoint, lora, opened)


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype:
    known = DTYPES | {str(kind).removeprefix("torch."): kind for kind in DTYPES.values()}
    if isinstance(dtype, str) and dtype not in known:
        raise InputError(f"The dtype {dtype} is unknown. Choose from {', '.join(DTYPES)}.")
    return known[dtype] if isinstance(dtype, str) else dtype
