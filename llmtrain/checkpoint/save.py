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
    INDEX_ENDING,
    PART_ENDING,
    Checkpoint,
    FileRecord,
    Manifest,
    OptimizerRecord,
    Reason,
    folder_name,
    optimizer_file_name,
)
from llmtrain.checkpoint.parts import WritePlan, build_index
from llmtrain.checkpoint.retention import Retention
from llmtrain.checkpoint.state import BaseReference, NamedState, TrainState
from llmtrain.config.families.base import ModelConfig
from llmtrain.config.schema import RunConfig
from llmtrain.config.validation import to_plain
from llmtrain.distributed.sharding import Piece
from llmtrain.distributed.world import World
from llmtrain.errors import Failure, first_line
from llmtrain.models.lora import Adapters
from llmtrain.models.weights.base_files import BaseFiles
from llmtrain.storage.files import json_bytes, sync_folder, temporary_name, write_atomically, write_synced
from llmtrain.storage.tensor_files import LazyTensor, TorchFileWriter, write_safetensors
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


Pieces = Iterable[tuple[Piece, Tensor]]


@dataclass(frozen=True)
class CheckpointWriter:
    run: RunConfig
    world: World
    tensors: NamedState
    plan: WritePlan
    static_files: dict[str, bytes]
    before_publishing: Callable[[], None]
    """It is called on rank 0."""
    retention: Retention | None
    """Only rank 0 has it."""
    _host_copies: dict[Piece, Tensor] = field(default_factory=dict)

    def folder(self, step: int) -> Path:
        return Path(self.run.dir, folder_name(self.run.job_id, step))

    def begin(self, state: TrainState, reason: Reason, *, with_optimizer: bool, snapshot: bool) -> Callable[[], None]:
        """Collective, and so is the function that it returns, which writes the checkpoint.

        With `snapshot`, the state is copied to host memory now, and any thread may call the function later.
        Without, the function gathers the state as it writes, and holds only a tensor or two at a time.
        """
        weights: Pieces = self._gathered(self.plan.weights)
        slots: Pieces | None = self._gathered(self.plan.optimizer) if with_optimizer else None
        if snapshot:
            weights, slots = self._copied(weights), None if slots is None else self._copied(slots)
        world = self.world.for_background_thread() if snapshot else self.world
        return partial(self._write, state, reason, weights, slots, self.tensors.count_updates(), world)

    def _gathered(self, pieces_by_rank: list[list[Piece]]) -> Iterator[tuple[Piece, Tensor]]:
        """Collective. Yield this rank's pieces. In each turn every rank receives one, so that all write at once."""
        for turn in zip_longest(*pieces_by_rank):
            tensor = self.tensors.sharding.gather(turn, self.tensors.buffer)
            if tensor is not None:
                yield turn[self.world.rank], tensor
            del tensor

    def _copied(self, tensors: Pieces) -> list[tuple[Piece, Tensor]]:
        """The memory is kept from save to save, since touching or pinning it anew takes longer than the copy."""
        on_gpu, copies = self.world.device.type == "cuda", []
        for piece, tensor in tensors:
            if piece not in self._host_copies:
                self._host_copies[piece] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=on_gpu)
            copies.append((piece, self._host_copies[piece].copy_(tensor, non_blocking=True)))
        if on_gpu:
            torch.cuda.synchronize()
        return copies

    def _write(
        self, state: TrainState, reason: Reason, weights: Pieces, slots: Pieces | None, updates: int, world: World
    ) -> None:
        folder, stem = self.folder(state.step), f"{self.run.name}-{state.step}"
        optimizer_file = folder.with_name(optimizer_file_name(self.run.name, state.step, world.rank))
        files: dict[str, FileRecord] = {}
        optimizer_files: dict[str, OptimizerRecord] = {}
        try:
            with world.fail_together(), self._explaining(state.step, unread=chain(weights, slots or ())):
                if world.is_rank0:
                    files |= self._write_small_files(temporary_name(folder), stem, state)
                files |= self._write_weights(temporary_name(folder), stem, iter(weights))
                if slots is not None:
                    record = _write_optimizer(temporary_name(optimizer_file), slots, updates)
                    optimizer_files[optimizer_file.name] = record
            for their_files, their_optimizer in world.all_gather((dict(files), dict(optimizer_files))):
                files, optimizer_files = files | their_files, optimizer_files | their_optimizer
            with world.fail_together(), self._explaining(state.step):
                if self.retention:
                    self.before_publishing()
                    manifest = Manifest(self.run.name, state.step, reason, files, optimizer_files)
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

    def _write_small_files(self, folder: Path, stem: str, state: TrainState) -> dict[str, FileRecord]:
        plain = {"format_version": FORMAT_VERSION} | to_plain(state)
        torch.save(plain, pickled := io.BytesIO())
        files = self.static_files | {f"{stem}.data": pickled.getvalue(), f"{stem}.data.json": json_bytes(plain)}
        if self.plan.is_in_parts:
            parts = {_part_name(stem, rank): pieces for rank, pieces in enumerate(self.plan.weights)}
            index = build_index(self.tensors.sharding.shapes, parts)
            files[stem + INDEX_ENDING] = json_bytes({"format_version": FORMAT_VERSION, "tensors": index})
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_synced(folder / name, content)
        for parent in {(folder / name).parent for name in files}:
            sync_folder(parent)
        return {name: FileRecord.of(content) for name, content in files.items()}

    def _write_weights(self, folder: Path, stem: str, weights: Iterator[tuple[Piece, Tensor]]) -> dict[str, FileRecord]:
        records = {}
        if self.plan.is_in_parts:
            name, shape_of = _part_name(stem, self.world.rank), self.tensors.sharding.shape_of
            mine = self.plan.weights[self.world.rank]
            lazy = {piece.name: LazyTensor(shape_of(piece), torch.float32, lambda: next(weights)[1]) for piece in mine}
            folder.mkdir(exist_ok=True)
            records[name] = FileRecord(*write_safetensors(folder / name, lazy))
        elif self.world.is_rank0:
            with TorchFileWriter(folder / f"{stem}.pt") as file:
                content = {piece.name: file.add(tensor) for piece, tensor in weights}
                records[f"{stem}.pt"] = FileRecord(*file.finish(content))
        deque(weights, maxlen=0)  # The other ranks may still need our shards.
        if records:
            sync_folder(folder)
        return records


def _part_name(stem: str, rank: int) -> str:
    return f"{stem}.rank-{rank}{PART_ENDING}"


def _write_optimizer(path: Path, slots: Pieces, updates: int) -> OptimizerRecord:
    state: dict[str, dict[str, Any]] = defaultdict(dict)
    with TorchFileWriter(path) as file:
        for piece, tensor in slots:
            state[piece.name][piece.slot] = file.add(tensor)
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
