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
from llmtrain.system.console import logger
from llmtrain.training.resume.changes import absolute, resume_error
from llmtrain.training.resume.history import BaseWeights, CheckpointInfo

_INITIALISATION_KEYS = ("model.init_std", "model.embedding_init", "model.embedding_init_std")
_DERIVED_SIZES = ("_size", "_heads", "_rank", "head_dim", "num_layers")  # For these, 0 asks for no particular value.


def names_of(init_from: str | None) -> list[str]:
    """`model.init_from` as the user gave it, and as an absolute path."""
    return [init_from, str(absolute(init_from))] if init_from else []


@dataclass(frozen=True)
class BaseModelLocator:
    """A run's folder or a hub name can point to other weights later, so a resume looks for the original ones."""

    config: Config
    saved: CheckpointInfo | None
    run_state: RunState
    verify: bool
    """Whether this rank compares a checkpoint's files with their checksums."""

    @cached_property
    def pretrained(self) -> Pretrained | None:
        if not (name := self.config.model.init_from):
            return None
        if self._original and self._is_same_name:
            near = self.saved.checkpoint.folder if self.saved else Path(self.config.run.dir, "checkpoint")
            name = locate_base(self._original, near)
        model = read_architecture(self.saved.checkpoint) if self.saved else self.config.model
        opened = open_pretrained(name, verify=self.verify, family=model.family)
        if model.family == "hf" != opened.weights.config.family and opened.checkpoint:
            logger.warning(f"model=hf does not apply: the checkpoint {name} keeps its code. Start from its export.")
        candidates = opened.weights.candidate_bases(model) if self.saved and self.config.lora.rank else []
        if self._original and len(candidates) > 1:
            matches = (one for one in candidates if f"{one.fingerprint():x}" == self._original.fingerprint)
            return replace(opened, weights=next(matches, opened.weights))
        return opened

    def verified_weights(self, world: World) -> BaseWeights:
        """Collective. Check that all ranks see the weights that the run first started from."""
        assert self.pretrained is not None
        weights, config, original = self.pretrained.weights, self.config, self._original
        self._check_ranks_agree(world)
        mine = world.assign({name: tensor.nbytes for name, tensor in weights.tensors.items()})[world.rank]
        with world.fail_together():
            part = weights.fingerprint(mine)
        fingerprint = f"{sum(world.all_gather(part)):x}"
        with world.fail_together():
            is_in_run_dir = weights.path.resolve().parent == Path(config.run.dir).resolve()
            if is_in_run_dir and config.lora.rank and config.checkpoint.resume == "never":
                raise InputError(
                    f"checkpoint.resume=never would move the LoRA's base out of run.dir={config.run.dir}. "
                    "Give the LoRA a run.name or run.dir of its own."
                )
            if original and (self.saved or self._is_same_name):
                from_format_1 = f"glance {weights.quick_fingerprint()}"  # That format stored only the quick one.
                if original.fingerprint not in (fingerprint, from_format_1):
                    change = original.name, f"other weights in {config.model.init_from}"
                    raise resume_error({"model.init_from": change}, config)
        return BaseWeights(weights, self._reference(self.pretrained, fingerprint), self._checkpoints())

    def _reference(self, base: Pretrained, fingerprint: str) -> BaseReference:
        name = path = str(base.weights.path.resolve())
        if self._original and self._is_same_name:
            name = self._original.name
        elif not Path(base.name).expanduser().exists():  # It is a name on the hub.
            name = base.name
        if base.checkpoint:
            path = str(kept_folder(Path(self.config.run.dir), base.checkpoint.weights_checksum))
        return BaseReference(name, fingerprint, path if base.checkpoint or name != path else None)

    def _checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that the base model is read from. If it is a LoRA, these include its own base."""
        found, model = [], self.pretrained
        while model:
            if model.checkpoint:
                found.append(model.checkpoint)
            model = model.base
        return found

    def _check_ranks_agree(self, world: World) -> None:
        """Each rank loads a part of the weights, so different files on one rank would give a mixture."""
        assert self.pretrained is not None
        with world.fail_together():
            mine = [one.weights_checksum for one in self._checkpoints()], self.pretrained.weights.quick_fingerprint()
        of_rank0 = world.run_on_rank0(lambda: mine)
        with world.fail_together():
            if mine != of_rank0:
                raise InputError(
                    f"Rank 0 finds other weights in model.init_from={self.config.model.init_from}. Give every node "
                    "the same files. If it is a run that is training, name one of its checkpoints."
                )

    @cached_property
    def _original(self) -> BaseReference | None:
        return (read_lora(self.saved.checkpoint)[1] if self.saved else None) or self.run_state.base

    @property
    def _is_same_name(self) -> bool:
        state = self.saved.state if self.saved else None
        before = [state.config["model"]["init_from"], state.init_from] if state else self.run_state.init_from
        return any(name in before for name in names_of(self.config.model.init_from))


def adopted_architecture(
    existing: ModelConfig, wanted: ModelConfig, overridden_keys: Sequence[str], recipe_keys: Sequence[str]
) -> ModelConfig:
    """The base model's architecture overrides a preset's values. A key on the command line is applied or refused.

    The keys of a context extension are applied, from the command line or from a recipe.
    """
    given = flatten({"model": to_plain(wanted)})
    typed = [key for key in given if any(f"{key}.".startswith(f"{one}.") for one in overridden_keys if one != "model")]
    # A recipe's key that the base lacks is refused too, or the run would not extend anything.
    typed += [key for key in recipe_keys if key in given and wanted.is_context_key(key)]
    context = {key.removeprefix("model."): given[key] for key in typed if existing.is_context_key(key)}
    adopted = existing.with_training_keys(wanted).with_context(context)
    theirs = flatten({"model": to_plain(adopted)})
    for key, value in given.items():
        if key not in typed or _is_unset(key, value):
            continue
        if key in _INITIALISATION_KEYS:
            raise InputError(f"{key} applies to random weights, not to those of model.init_from. Leave it out.")
        if key not in theirs or theirs[key] != value:
            if wanted.is_context_key(key) and adopted.family == "hf":
                raise InputError(
                    f"model.init_from={wanted.init_from} runs as model=hf, which has no {key}. Add model=hf, and set "
                    "transformers' own keys instead, such as model.settings.rope_parameters.rope_theta."
                )
            fact = f"has {key}={theirs[key]}" if key in theirs else f"is a {adopted.family} model without it"
            growing = " To add tokens, the model's folder needs its own tokenizer, and data.tokenizer must extend that."
            raise InputError(
                f"{key}={value} cannot be applied: model.init_from={wanted.init_from} sets the architecture, and "
                f"{fact}. Leave {key} out.{growing * (key == 'model.vocab_size')}"
            )
    return adopted


def _is_unset(key: str, value: Any) -> bool:
    is_derived = value == 0 and key.endswith(_DERIVED_SIZES)
    return not key.startswith("model.settings.") and (is_derived or value in (None, {}))
