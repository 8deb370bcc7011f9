"""Verifying and reading a checkpoint, under any number of ranks."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from torch import Tensor

from llmtrain.checkpoint.layout import INDEX_ENDING, Checkpoint, DamagedError, checkpoint_folders
from llmtrain.checkpoint.parts import open_parts
from llmtrain.checkpoint.state import WEIGHT, BaseReference, NamedState, TrainState
from llmtrain.config.families.base import ModelConfig
from llmtrain.config.validation import parse_model_config
from llmtrain.distributed.sharding import Box, Piece, Shape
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
        if checkpoint.is_in_parts:
            tensors = open_parts(checkpoint.folder, read_json_object(checkpoint.file(INDEX_ENDING))["tensors"])
        else:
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
    return replace(base_files, seq_len=max(base_files.seq_len, *(phase.seq_len for phase in state.phases)))


def load_weights(tensors: Mapping[str, LazyTensor], state: NamedState, world: World) -> None:
    """Collective. Each tensor is read by one rank, and reaches the fp32 master weights unrounded."""
    assigned = world.assign({name: spec.size for name, spec in state.specs.items() if name in tensors})
    pieces = [[state.sharding.whole(name, WEIGHT) for name in names] for names in assigned]
    _scatter_into(state, pieces, lambda piece: tensors[piece.name].read())
    state.finish_loading()


def load_optimizer(checkpoint: Checkpoint, state: NamedState, world: World) -> None:
    """Collective. Each file is read by one rank."""
    # In the order of the ranks that wrote them, whatever the order of the manifest's keys.
    records = dict(sorted(checkpoint.optimizer_files.items(), key=lambda item: (len(item[0].name), item[0].name)))
    assigned = world.assign({path: record.size for path, record in records.items()})
    with checkpoint.being_read(of_optimizer=True):
        opened = {path: open_tensors(path) for path in assigned[world.rank]}
        # By file name, since the ranks may know the folder under different paths.
        shapes = {
            path.name: {name: next(iter(slots.values())).shape for name, slots in content["state"].items()}
            for path, content in opened.items()
        }
        shapes = {file: content for theirs in world.all_gather(shapes) for file, content in theirs.items()}
        pieces = _pieces_by_file({path.name: shapes[path.name] for path in records}, state)
        mine = {piece: opened[path]["state"][piece.name][piece.slot] for path in opened for piece in pieces[path.name]}
        by_rank = [[piece for path in paths for piece in pieces[path.name]] for paths in assigned]
        _scatter_into(state, by_rank, lambda piece: mine[piece].read())
    state.set_updates(world.run_on_rank0(lambda: next(iter(opened.values()))["step"]))


def _pieces_by_file(shapes: Mapping[str, Mapping[str, Shape]], state: NamedState) -> dict[str, list[Piece]]:
    """If several files have a parameter, they have consecutive rows of it."""
    rows_so_far: Counter[str] = Counter()
    pieces: dict[str, list[Piece]] = {file: [] for file in shapes}
    for file, stored in shapes.items():
        for name, shape in stored.items():
            box, top = Box.whole(shape), rows_so_far[name]
            rows_so_far[name] += box.bottom
            box = box._replace(top=top, bottom=rows_so_far[name])
            pieces[file] += [Piece(name, slot, box) for slot in state.optimizer_slots(name)]
    return pieces


def _scatter_into(
    state: NamedState, pieces_by_rank: Sequence[Sequence[Piece]], read: Callable[[Piece], Tensor]
) -> None:
    for turn in zip_longest(*pieces_by_rank):
        mine = turn[state.sharding.world.rank]
        for _, target, value in state.sharding.scatter(turn, None if mine is None else read(mine), state.buffer):
            target.copy_(value)


def _read_json(checkpoint: Checkpoint, path: Path) -> dict[str, Any]:
    with checkpoint.being_read():
        return read_json_object(path)
