"""`model.init_from`: finding the weights that the run first started from, and adopting their architecture."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from llmtrain.checkpoint.layout import Checkpoint
from llmtrain.checkpoint.load import read_architecture, read_lora
from llmtrain.checkpoint.starting_points import kept_folder, locate_base
from llmtrain.checkpoint.state import BaseReference
from llmtrain.config.families.base import ModelConfig
from llmtrain.config.schema import Config
from llmtrain.config.validation import flatten, to_plain
from llmtrain.distributed.world import World
from llmtrain.errors import InputError
from llmtrain.inference.pretrained import Pretrained, open_pretrained
from llmtrain.run_dir.state import RunState
from llmtrain.training.resume.changes import absolute, refusal
from llmtrain.training.resume.history import CheckpointInfo

_KEYS_OF_RANDOM_WEIGHTS = ("model.init_std", "model.embedding_init")


def spellings_of(init_from: str | None) -> list[str]:
    return [init_from, str(absolute(init_from))] if init_from else []


@dataclass(frozen=True)
class BaseModel:
    """A run folder or a hub name can come to mean other weights, so a restart uses those of the first start."""

    config: Config
    saved: CheckpointInfo | None
    run_state: RunState
    verify: bool
    """Whether this rank compares a checkpoint's files with their checksums."""

    @cached_property
    def pretrained(self) -> Pretrained | None:
        if not (name := self.config.model.init_from):
            return None
        if self._first and self._is_same_name:
            near = self.saved.checkpoint.folder if self.saved else Path(self.config.run.dir, "checkpoint")
            name = locate_base(self._first, near)
        model = read_architecture(self.saved.checkpoint) if self.saved else self.config.model
        opened = open_pretrained(name, verify=self.verify, family=model.family)
        readings = opened.weights.candidate_bases(model) if self.saved and self.config.lora.rank else []
        if self._first and len(readings) > 1:
            matches = (one for one in readings if f"{one.fingerprint():x}" == self._first.fingerprint)
            return replace(opened, weights=next(matches, opened.weights))
        return opened

    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that the base is made of. A LoRA's has a base of its own."""
        found, model = [], self.pretrained
        while model:
            if model.checkpoint:
                found.append(model.checkpoint)
            model = model.base
        return found

    def record(self, world: World) -> BaseReference:
        """Collective. Refuses other weights than those of the first start."""
        assert self.pretrained is not None
        weights, checkpoint, config, first = (
            self.pretrained.weights,
            self.pretrained.checkpoint,
            self.config,
            self._first,
        )
        self._check_ranks_agree(world)
        mine = world.assign({name: tensor.nbytes for name, tensor in weights.tensors.items()})[world.rank]
        with world.fail_together():
            part = weights.fingerprint(mine)
        fingerprint = f"{sum(world.all_gather(part)):x}"
        with world.fail_together():
            is_own = weights.path.resolve().parent == Path(config.run.dir).resolve()
            if is_own and config.lora.rank and config.checkpoint.resume == "never":
                raise InputError(
                    f"checkpoint.resume=never would move the LoRA's base out of run.dir={config.run.dir}. "
                    "Give the LoRA a run.name or run.dir of its own."
                )
            is_binding = first and (self.saved or self._is_same_name)
            if first and is_binding and first.fingerprint not in (fingerprint, f"glance {weights.quick_fingerprint()}"):
                raise refusal({"model.init_from": (first.name, f"other weights in {config.model.init_from}")}, config)
        path, is_on_hub = str(weights.path.resolve()), not Path(self.pretrained.name).expanduser().exists()
        name = first.name if first and self._is_same_name else self.pretrained.name if is_on_hub else path
        if checkpoint:
            return BaseReference(name, fingerprint, str(kept_folder(Path(config.run.dir), checkpoint.weights_checksum)))
        return BaseReference(
            name, fingerprint, None if name == path else path
        )  # The hub's cache has a folder for each commit.

    def _check_ranks_agree(self, world: World) -> None:
        """Each rank loads a share of the weights, so other files on one would give a mixture."""
        assert self.pretrained is not None
        with world.fail_together():
            mine = [one.weights_checksum for one in self.checkpoints()], self.pretrained.weights.quick_fingerprint()
        first = world.run_on_rank0(lambda: mine)
        with world.fail_together():
            if mine != first:
                raise InputError(
                    f"Rank 0 finds other weights in model.init_from={self.config.model.init_from}. Give every node "
                    "the same files. If it is a run that is training, name one of its checkpoints."
                )

    @cached_property
    def _first(self) -> BaseReference | None:
        return (read_lora(self.saved.checkpoint)[1] if self.saved else None) or self.run_state.base

    @property
    def _is_same_name(self) -> bool:
        state = self.saved.state if self.saved else None
        before = [state.config["model"]["init_from"], state.init_from] if state else self.run_state.init_from
        return any(name in before for name in spellings_of(self.config.model.init_from))


def adopted_architecture(existing: ModelConfig, wanted: ModelConfig, typed_keys: Sequence[str]) -> ModelConfig:
    """A preset's values yield to the base. A key on the command line is applied or refused."""
    adopted = existing.trained_as(wanted)
    theirs, given = (flatten({"model": to_plain(model)}) for model in (adopted, wanted))
    for key, value in given.items():
        is_typed = any(key == typed or key.startswith(f"{typed}.") for typed in typed_keys if typed != "model")
        if not is_typed or _is_left_open(key, value):
            continue
        if key in _KEYS_OF_RANDOM_WEIGHTS:
            raise InputError(f"{key} shapes random weights, and model.init_from brings its own. Leave {key} out.")
        if key not in theirs or theirs[key] != value:
            fact = (
                f"has {key}={theirs[key]}" if key in theirs else f"is of the family {adopted.family}, without that key"
            )
            raise InputError(
                f"{key}={value} cannot be applied: model.init_from={wanted.init_from} brings its architecture, and "
                f"{fact}. Leave {key} out."
            )
    return adopted


def _is_left_open(key: str, value: Any) -> bool:
    is_zero = value == 0 and value is not False and key not in _KEYS_OF_RANDOM_WEIGHTS
    return not key.startswith("model.settings.") and (is_zero or value in (None, {}))
