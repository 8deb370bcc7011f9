"""Writing a checkpoint: under temporary names, synced, renamed, and `.success` last."""

import io
import shutil
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llmtrain.checkpoint.layout import (
    FORMAT_VERSION,
    Checkpoint,
    FileRecord,
    Manifest,
    OptimizerRecord,
    Reason,
    folder_name,
    optimizer_file_name,
)
from llmtrain.checkpoint.retention import Retention
from llmtrain.checkpoint.state import WEIGHT, BaseReference, NamedState, TrainState
from llmtrain.config.families.base import ModelConfig
from llmtrain.config.schema import RunConfig
from llmtrain.config.validation import to_plain
from llmtrain.distributed.world import World
from llmtrain.errors import Failure, first_line
from llmtrain.models.lora import Adapters
from llmtrain.models.weights.base_files import BaseFiles
from llmtrain.storage.files import json_bytes, sync_folder, temporary_name, write_atomically, write_synced
from llmtrain.storage.tensor_files import TorchFileWriter
from llmtrain.tokenizers import Tokenizer, stored_files, vocabulary_listing


def static_files(
    model: ModelConfig,
    tokenizer: Tokenizer | None,
    adapters: Adapters | None,
    base: BaseReference | None,
    base_files: BaseFiles,
) -> dict[str, bytes]:
    """The files that are the same in every checkpoint of a run."""
    architecture = {key: value for key, value in to_plain(model).items() if key != "init_from"}
    if adapters:
        architecture["lora"] = to_plain(adapters) | {"base": to_plain(base) if base else None}
    return {
        "config.json": json_bytes({"format_version": FORMAT_VERSION} | architecture),
        "vocabs.txt": vocabulary_listing(tokenizer, model.vocab_size),
        **{f"tokenizer/{name}": content for name, content in (stored_files(tokenizer) if tokenizer else {}).items()},
        **{f"base/{name}": content for name, content in base_files.to_stored().items()},
    }


Weights = Iterable[tuple[str, Tensor]]
Slots = Iterable[tuple[tuple[str, str], Tensor]]


@dataclass(frozen=True)
class CheckpointWriter:
    run: RunConfig
    world: World
    tensors: NamedState
    weight_names: list[str]
    static_files: dict[str, bytes]
    before_publishing: Callable[[], None]
    """Called on the first rank."""
    retention: Retention | None
    """Only the first rank has it."""
    _host_copies: dict[Any, Tensor] = field(default_factory=dict)

    def folder(self, step: int) -> Path:
        return Path(self.run.dir, folder_name(self.run.job_id, step))

    def begin(self, loop: TrainState, reason: Reason, *, with_optimizer: bool, snapshot: bool) -> Callable[[], None]:
        """Collective, and so is the function that it returns, which writes the checkpoint.

        With `snapshot`, the state is copied to host memory now, and any thread may call the function later.
        Without, the function reads the state as it writes, and holds only a tensor or two at a time.
        """
        weights: Weights = self._weights()
        slots: Slots | None = self._optimizer_slots() if with_optimizer else None
        if snapshot:
            weights, slots = self._copied(weights), None if slots is None else self._copied(slots)
        world = self.world.for_background_thread() if snapshot else self.world
        return partial(self._write, loop, reason, weights, slots, self.tensors.count_updates(), world)

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        """Collective. The first rank gets them all."""
        for name in self.weight_names:
            tensor = self.tensors.read(name, WEIGHT)
            if self.world.is_rank0:
                yield name, tensor
            del tensor

    def _optimizer_slots(self) -> Iterator[tuple[tuple[str, str], Tensor]]:
        """Collective. Each turn gathers one tensor for every rank before any writes, so that all write at once."""
        tensors, rank = self.tensors, self.world.rank
        owned = self.world.assign({name: spec.size for name, spec in tensors.specs.items() if spec.trains})
        slots = [[(name, slot) for name in names for slot in tensors.optimizer_slots(name)] for names in owned]
        for turn in zip_longest(*slots):
            mine = None
            for owner, item in enumerate(turn):
                tensor = tensors.read(*item) if item else None
                mine = tensor if owner == rank else mine
                del tensor
            if mine is not None:
                yield turn[rank], mine

    def _copied(self, tensors: Iterable[tuple[Any, Tensor]]) -> list[tuple[Any, Tensor]]:
        """The memory is kept from save to save: touching or pinning it anew takes longer than the copy."""
        on_gpu, copies = self.world.device.type == "cuda", []
        for key, tensor in tensors:
            if key not in self._host_copies:
                self._host_copies[key] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=on_gpu)
            copies.append((key, self._host_copies[key].copy_(tensor.detach(), non_blocking=True)))
        if on_gpu:
            torch.cuda.synchronize()
        return copies

    def _write(
        self, loop: TrainState, reason: Reason, weights: Weights, slots: Slots | None, updates: int, world: World
    ) -> None:
        folder = self.folder(loop.step)
        optimizer_file = folder.with_name(optimizer_file_name(self.run.name, loop.step, world.rank))
        try:
            with world.fail_together(), self._explaining(loop.step, unread=chain(weights, slots or ())):
                files = self._write_model(temporary_name(folder), loop, weights)
                mine = (
                    {}
                    if slots is None
                    else {optimizer_file.name: _write_optimizer(temporary_name(optimizer_file), slots, updates)}
                )
            optimizer_files = {name: record for theirs in world.all_gather(mine) for name, record in theirs.items()}
            with world.fail_together(), self._explaining(loop.step):
                if self.retention:
                    self.before_publishing()
                    manifest = Manifest(self.run.name, loop.step, reason, files, optimizer_files)
                    _publish(Checkpoint(folder, manifest), self.retention)
        except Failure:
            # Give the room back: it may be what the user needs in order to recover.
            with suppress(OSError):
                temporary_name(optimizer_file).unlink()
            shutil.rmtree(temporary_name(folder), ignore_errors=True)
            raise

    @contextmanager
    def _explaining(self, step: int, unread: Iterable[object] = ()) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            deque(unread, maxlen=0)  # The other ranks wait for us in these collectives.
            raise Failure(
                f"Could not save step {step} in {self.run.dir}: {first_line(error)}. Earlier checkpoints are whole. "
                "Make room, or keep fewer (checkpoint.keep, checkpoint.keep_optimizer), and run the same command again."
            ) from None

    def _write_model(self, folder: Path, loop: TrainState, weights: Weights) -> dict[str, FileRecord]:
        if not self.world.is_rank0:
            deque(weights, maxlen=0)
            return {}
        stem = f"{self.run.name}-{loop.step}"
        state = {"format_version": FORMAT_VERSION} | to_plain(loop)
        torch.save(state, pickled := io.BytesIO())
        small = self.static_files | {f"{stem}.data": pickled.getvalue(), f"{stem}.data.json": json_bytes(state)}
        for name, content in small.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_synced(folder / name, content)
        with TorchFileWriter(folder / f"{stem}.pt") as file:
            record = FileRecord(*file.finish({name: file.add(tensor) for name, tensor in weights}))
        for parent in {(folder / name).parent for name in small}:
            sync_folder(parent)
        return {name: FileRecord.of(content) for name, content in small.items()} | {f"{stem}.pt": record}


def _write_optimizer(path: Path, slots: Slots, updates: int) -> OptimizerRecord:
    state: dict[str, dict[str, Any]] = defaultdict(dict)
    with TorchFileWriter(path) as file:
        for (name, slot), tensor in slots:
            state[name][slot] = file.add(tensor)
            del tensor
        content = {"format_version": FORMAT_VERSION, "step": updates, "state": dict(state)}
        return OptimizerRecord(*file.finish(content), parameters=list(state))


def _publish(checkpoint: Checkpoint, retention: Retention) -> None:
    retention.make_way_for(checkpoint)
    # The folder comes first, so that the `.opt` files of a killed save are known by it.
    for path in (checkpoint.folder, *checkpoint.optimizer_files):
        temporary_name(path).rename(path)
    sync_folder(checkpoint.folder.parent)
    write_atomically(checkpoint.file(".success"), checkpoint.manifest.to_bytes())
    retention.add(checkpoint)
