"""Writing a checkpoint: under temporary names, synced, renamed, and `.success` last."""

import io
import shutil
from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from llmtrain.checkpoint.layout import (
    FORMAT_VERSION,
    Checkpoint,
    FileRecord,
    Manifest,
    OptimizerRecord,
    Reason,
    checkpoint_folders,
    folder_name,
    optimizer_file_name,
    step_of,
)
from llmtrain.checkpoint.retention import move_step_aside
from llmtrain.checkpoint.state import WEIGHT, Base, LoopState, NamedState
from llmtrain.config.model import ModelConfig
from llmtrain.config.schema import RunConfig
from llmtrain.config.validation import to_plain
from llmtrain.data.tokenizers import Tokenizer, stored_files, vocabulary_listing
from llmtrain.errors import Failure, first_line
from llmtrain.files import json_bytes, sync_folder, temporary_name, write_atomically, write_synced
from llmtrain.models.lora import Adapters
from llmtrain.ranks import Ranks
from llmtrain.tensor_files import TorchFileWriter


def describing_files(
    model: ModelConfig, tokenizer: Tokenizer | None, adapters: Adapters | None, base: Base | None
) -> dict[str, bytes]:
    """The files that are the same in every checkpoint of a run."""
    architecture = {key: value for key, value in to_plain(model).items() if key != "init_from"}
    if adapters:
        architecture["lora"] = to_plain(adapters) | {"base": to_plain(base) if base else None}
    return {
        "config.json": json_bytes({"format_version": FORMAT_VERSION} | architecture),
        "vocabs.txt": vocabulary_listing(tokenizer, model.vocab_size),
        **{f"tokenizer/{name}": content for name, content in (stored_files(tokenizer) if tokenizer else {}).items()},
    }


@dataclass(frozen=True)
class Saver:
    run: RunConfig
    ranks: Ranks
    tensors: NamedState
    weight_names: list[str]
    describing_files: dict[str, bytes]

    def save(self, loop: LoopState, reason: Reason, *, with_optimizer: bool) -> Checkpoint:
        """Collective. No rank holds more than a tensor or two beyond its own state."""
        run_dir, ranks = Path(self.run.dir), self.ranks
        folder = run_dir / folder_name(self.run.job_id, loop.step)
        optimizer_file = run_dir / optimizer_file_name(self.run.name, loop.step, ranks.rank)
        try:
            files = self._write_model(temporary_name(folder), loop)
            mine = (
                {optimizer_file.name: self._write_optimizer(temporary_name(optimizer_file))} if with_optimizer else {}
            )
            optimizer_files = {name: record for theirs in ranks.gather(mine) for name, record in theirs.items()}
            checkpoint = Checkpoint(folder, Manifest(self.run.name, loop.step, reason, files, optimizer_files))
            return ranks.from_first(lambda: _publish(checkpoint))
        except OSError as error:
            # Give the room back: it may be what the user needs in order to mend things.
            temporary_name(optimizer_file).unlink(missing_ok=True)
            shutil.rmtree(temporary_name(folder), ignore_errors=True)
            raise Failure(
                f"Could not save step {loop.step} in {run_dir}: {first_line(error)}. Earlier checkpoints are whole. "
                "Make room, or keep fewer (checkpoint.keep, checkpoint.keep_optimizer), and run the same command again."
            ) from None

    def _write_model(self, folder: Path, loop: LoopState) -> dict[str, FileRecord]:
        if not self.ranks.is_first:
            for name in self.weight_names:
                self.tensors.read(name, WEIGHT)
            return {}

        stem = f"{self.run.name}-{loop.step}"
        state = {"format_version": FORMAT_VERSION} | to_plain(loop)
        torch.save(state, pickled := io.BytesIO())
        small = self.describing_files | {f"{stem}.data": pickled.getvalue(), f"{stem}.data.json": json_bytes(state)}
        for name, content in small.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_synced(folder / name, content)
        with TorchFileWriter(folder / f"{stem}.pt") as file:
            weights = file.finish({name: file.add(self.tensors.read(name, WEIGHT)) for name in self.weight_names})
        for parent in {(folder / name).parent for name in small}:
            sync_folder(parent)
        return {name: FileRecord.of(content) for name, content in small.items()} | {f"{stem}.pt": FileRecord(*weights)}

    def _write_optimizer(self, path: Path) -> OptimizerRecord:
        tensors, rank = self.tensors, self.ranks.rank
        owned = self.ranks.deal({name: spec.size for name, spec in tensors.specs.items() if spec.trains})
        slots = [[(name, slot) for name in names for slot in tensors.optimizer_slots(name)] for names in owned]
        state: dict[str, dict[str, Any]] = defaultdict(dict)
        with TorchFileWriter(path) as file:
            # Each turn gathers one tensor for every rank before any writes, so that all write at once.
            for turn in zip_longest(*slots):
                mine = None
                for owner, item in enumerate(turn):
                    tensor = tensors.read(*item) if item else None
                    mine = tensor if owner == rank else mine
                    del tensor
                if mine is not None:
                    name, slot = turn[rank]
                    state[name][slot] = file.add(mine)
            content = {"format_version": FORMAT_VERSION, "step": tensors.count_updates(), "state": dict(state)}
            return OptimizerRecord(*file.finish(content), parameters=owned[rank])


def _publish(checkpoint: Checkpoint) -> Checkpoint:
    run_dir = checkpoint.folder.parent
    # A later step can only be the end of a shorter run that this one extends, and would pass for its newest.
    for step in {step_of(folder) or 0 for folder in checkpoint_folders(run_dir)}:
        if step >= checkpoint.step:
            move_step_aside(run_dir, step)
    for path in (*checkpoint.optimizer_files, checkpoint.folder):
        temporary_name(path).rename(path)
    sync_folder(run_dir)
    write_atomically(checkpoint.file(".success"), checkpoint.manifest.to_bytes())
    return checkpoint
