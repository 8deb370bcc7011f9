"""Verifying and reading a checkpoint, under any number of ranks."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmtrain.checkpoint.layout import Checkpoint, DamagedError, checkpoint_folders
from llmtrain.checkpoint.state import WEIGHT, BaseReference, NamedState, TrainState
from llmtrain.config.families.base import ModelConfig
from llmtrain.config.validation import parse_model_config
from llmtrain.distributed.world import World
from llmtrain.errors import InputError
from llmtrain.models.lora import Adapters
from llmtrain.models.weights.base_files import INHERITED_FILES, BaseFiles
from llmtrain.storage import hub
from llmtrain.storage.files import read_bytes, read_json_object
from llmtrain.storage.tensor_files import LazyTensor, open_tensors
from llmtrain.system.console import logger
from llmtrain.tokenizers import Tokenizer, load_folder_tokenizer


def checkpoints_in(run_dir: Path) -> tuple[list[Checkpoint], list[Path]]:
    """The checkpoints of a run, newest first, and the folders of those whose manifest cannot be read."""
    checkpoints, damaged = [], []
    for folder in checkpoint_folders(run_dir):
        try:
            if checkpoint := Checkpoint.read(folder):
                checkpoints.append(checkpoint)
        except DamagedError as error:
            logger.warning(f"Skipping the damaged checkpoint {folder.name}: {error}.")
            damaged.append(folder)
    return checkpoints, damaged


def find_damage(checkpoint: Checkpoint, world: World, *, in_optimizer: bool = False) -> str | None:
    """Collective. Verify the model's or the optimizer's files, each on one rank, and describe the first problem."""
    records = checkpoint.optimizer_files if in_optimizer else checkpoint.model_files
    mine = world.assign({path: record.size for path, record in records.items()})[world.rank]
    with world.fail_together():
        problem = checkpoint.damage_among({path: records[path] for path in mine})
    return next(filter(None, world.all_gather(problem)), None)


def read_train_state(checkpoint: Checkpoint) -> TrainState:
    return TrainState.from_plain(_read_json(checkpoint, checkpoint.file(".data.json")))


def read_architecture(checkpoint: Checkpoint) -> ModelConfig:
    return parse_model_config(_read_json(checkpoint, checkpoint.folder / "config.json"))


def read_lora(checkpoint: Checkpoint) -> tuple[Adapters | None, BaseReference | None]:
    if not (lora := _read_json(checkpoint, checkpoint.folder / "config.json").get("lora")):
        return None, None
    base = lora.pop("base")
    return Adapters(**lora), BaseReference(**base) if base else None


def read_tensors(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    with checkpoint.being_read():
        tensors = open_tensors(checkpoint.file(".pt"))
    return {name: replace(tensor, read=checkpoint.being_read()(tensor.read)) for name, tensor in tensors.items()}


def read_tokenizer(checkpoint: Checkpoint, eod_token: str | None = None) -> Tokenizer | None:
    with checkpoint.being_read():
        tokenizer = load_folder_tokenizer(checkpoint.folder, eod_token)
    checkpoint.confirm_presence()  # Each of its files is optional, so a removal need not have raised anything.
    return tokenizer


def read_base_files(checkpoint: Checkpoint) -> BaseFiles:
    state, base_files = read_train_state(checkpoint), BaseFiles()
    if stored := [path for path in checkpoint.model_files if path.parent == checkpoint.folder / "base"]:
        with checkpoint.being_read():
            base_files = BaseFiles.from_stored({path.name: read_bytes(path) for path in stored})
    elif state.init_from:  # Format 1 has only the base's name.
        with suppress(InputError):
            base_files = BaseFiles.from_folder(hub.locate(state.init_from, INHERITED_FILES, "model"))
    return replace(base_files, seq_len=max(base_files.seq_len, state.config["data"]["seq_len"]))


def load_weights(tensors: Mapping[str, LazyTensor], state: NamedState, world: World) -> None:
    """Collective. One rank reads each tensor and broadcasts it into the fp32 master weights, without rounding."""
    owned = world.assign({name: spec.size for name, spec in state.specs.items() if name in tensors})
    for name, value in world.broadcast_tensors(
        owned, lambda name: tensors[name].read(), lambda name: state.specs[name].shape
    ):
        state.write(name, WEIGHT, value)


def load_optimizer(checkpoint: Checkpoint, state: NamedState, world: World) -> None:
    """Collective. The files are divided among the ranks; at the world size of the save, each rank opens one."""
    records = checkpoint.optimizer_files
    files = world.assign({path: record.size for path, record in records.items()})
    names = [[name for path in paths for name in records[path].parameters] for paths in files]
    owned = [[(name, slot) for name in theirs for slot in state.optimizer_slots(name)] for theirs in names]

    with checkpoint.being_read(of_optimizer=True):
        opened = [open_tensors(path) for path in files[world.rank]]
        stored = {
            (name, slot): tensor
            for file in opened
            for name, slots in file["state"].items()
            for slot, tensor in slots.items()
        }
        shared = world.broadcast_tensors(
            owned, lambda item: stored[item].read(), lambda item: state.specs[item[0]].shape
        )
        for (name, slot), value in shared:
            state.write(name, slot, value)
    state.set_updates(world.run_on_rank0(lambda: opened[0]["step"]))


def _read_json(checkpoint: Checkpoint, path: Path) -> dict[str, Any]:
    with checkpoint.being_read():
        return read_json_object(path)
