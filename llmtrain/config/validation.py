"""From plain dictionaries to typed, checked dataclasses, and back."""

import codecs
import json
import math
from collections.abc import Hashable
from dataclasses import asdict, fields
from datetime import date
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar, cast

from pydantic import ConfigDict, TypeAdapter, ValidationError

from llmtrain.config.data import DataConfig, listed
from llmtrain.config.families import family_named
from llmtrain.config.families.base import ModelConfig
from llmtrain.config.families.llama import DecoderConfig
from llmtrain.config.schema import Config, TrainConfig
from llmtrain.errors import InputError, did_you_mean

Section = TypeVar("Section")


def to_plain(config: Any) -> dict[str, Any]:
    """Convert a dataclass to the dictionaries and lists that JSON and YAML can hold."""
    return json.loads(json.dumps(asdict(config)))


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Merge nested dictionaries into one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each dotted key in which two trees differ. It must be in both."""
    old, new = flatten(old), flatten(new)
    return {key: (old[key], value) for key, value in new.items() if key in old and old[key] != value}


def defaults(family: Any) -> dict[str, Any]:
    """Every key of a run of that model family, at its default."""
    return to_plain(Config(model=family_named(family).config()))


def parse_config(tree: dict[str, Any]) -> Config:
    """Check that every key exists and that its value has the right type and range."""
    model = tree.get("model")
    template = Config(model=family_named(model.get("family") if isinstance(model, dict) else "llama").config())
    known = to_plain(template)
    for name, section in tree.items():
        if name not in known:
            raise _unknown_key(next(iter(flatten({name: section}))), known)
        if not isinstance(section, dict):
            raise InputError(f"{name} is a group of keys. Set one of them, such as {name}.{next(iter(known[name]))}.")
        for key in section:
            if key not in known[name]:
                raise _unknown_key(f"{name}.{key}", known)
    return Config(**{name: _parse(type(getattr(template, name)), name, tree.get(name, {})) for name in known})


def migrate_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that an earlier release's config lacks, with the values that describe what that run did."""
    data = stored["data"]
    missing = {"start_token": data["template"] == "llama2", "template_date": None, "seed": stored["run"]["seed"]}
    stored = stored | {"train": {"batch_ramp": []} | stored["train"]}
    stored = stored | {"scheduler": {"warmup_tokens": None, "decay_tokens": 0} | stored["scheduler"]}
    return stored | {"data": missing | data, "eval": {"seq_len": data["seq_len"]} | stored["eval"]}


def parse_model_config(section: dict[str, Any]) -> ModelConfig:
    """Parse an architecture that was read from a file, and fill in its derived sizes."""
    kind = family_named(section.get("family")).config
    names = {field.name for field in fields(kind)}
    return (
        _parse(kind, "model", {key: value for key, value in section.items() if key in names}).completed().exportable()
    )


def check_combination(config: Config) -> None:
    """Refuse combinations of values that are each valid alone."""
    for key, value in (("run.name", config.run.name), ("run.job_id", config.run.job_id)):
        if "/" in value or len(value.encode(errors="replace")) > 180:
            raise InputError(f"{key}={value} is part of file names, so it needs to be short and have no '/'.")
    if config.model.init_from is None:
        model = config.model.completed().exportable()
        if (
            isinstance(model, DecoderConfig)
            and model.num_experts
            and model.experts_per_token == 1
            and model.normalize_top_k
        ):
            raise InputError(
                "With model.experts_per_token=1, a normalised score is always 1, so the router could not learn. "
                "Set model.normalize_top_k=false."
            )
    check_data(config.data)
    if config.scheduler.name == "exponential" and config.scheduler.min_lr == 0:
        raise InputError("scheduler=exponential never reaches 0. Set scheduler.min_lr above 0.")

    if config.eval.tasks and not config.eval.every:
        raise InputError("eval.tasks are scored at validation steps, but eval.every=0. Set it to 100 or so.")
    for key in () if config.eval.tasks else ("task_dir", "limit", "num_fewshot"):
        if getattr(config.eval, key) is not None:
            raise InputError(f"eval.{key} has no effect without eval.tasks. Name a task, or leave eval.{key} out.")

    zero = config.zero
    if zero.offload_optimizer and not zero.stage:
        raise InputError("zero.offload_optimizer needs ZeRO stage 1 or higher. Try zero=stage2_offload.")
    if zero.offload_parameters and not (zero.stage == 3 and zero.offload_optimizer):
        raise InputError("zero.offload_parameters needs stage 3 and an offloaded optimizer. Try zero=stage3_offload.")
    if zero.deepspeed and zero.stage is None:
        raise InputError("zero.deepspeed has settings, but zero=none does not use DeepSpeed. Try zero=stage0.")
    parallel = config.parallel
    if parallel.virtual_stages > 1 and parallel.pipeline == 1:
        raise InputError("parallel.virtual_stages needs a pipeline. Set parallel.pipeline=2 or more, or leave it out.")
    if parallel.shard % parallel.expert:
        raise InputError(
            f"parallel.expert={parallel.expert} must divide parallel.shard={parallel.shard}, whose ranks it uses. "
            f"Try parallel.shard={math.lcm(parallel.shard, parallel.expert)}."
        )
    if parallel.devices > 1 and zero.stage is not None:
        layout = " ".join(parallel.overrides())
        raise InputError(
            f"{layout} cannot be combined with ZeRO stage {zero.stage}. Try zero=none {layout}. "
            "With zero=none, parallel.shard does the job of ZeRO stage 3."
        )
    for first, last in config.train.skip_batches:
        if first > last:
            raise InputError(f"train.skip_batches has [{first},{last}], which ends before it starts. Swap the two.")
    _check_ramp(config.train)


def _check_ramp(train: TrainConfig) -> None:
    ends = [until for _, until in train.batch_ramp]
    if (largest := max((size for size, _ in train.batch_ramp), default=0)) > train.global_batch_size:
        raise InputError(
            f"train.batch_ramp has a batch of {largest}, but it leads up to train.global_batch_size="
            f"{train.global_batch_size}. Write each stage as [size,until], or raise train.global_batch_size."
        )
    if train.ramp_is_in_fractions and max(ends) > 1:
        raise InputError("train.batch_ramp mixes fractions of the run with numbers of tokens. Use one of the two.")
    if any(later <= earlier for earlier, later in pairwise(ends)):
        raise InputError(
            "Each stage of train.batch_ramp must end after the one before it. In [size,until], `until` counts from "
            "the start of the run."
        )


def check_data(data: DataConfig) -> None:
    if data.path == []:
        raise InputError("data.path is an empty list. Name at least one source.")
    sources = len(listed(data.path)) or 1
    if data.weights is not None and len(data.weights) != sources:
        raise InputError(f"data.weights has {len(data.weights)} entries and data.path {sources}. Give one for each.")
    if data.weights is not None and not any(data.weights):
        raise InputError("data.weights are all 0. Give at least one source a share.")
    try:
        if data.encoding:
            "".encode(codecs.lookup(data.encoding).name)
    except LookupError:
        raise InputError(f"data.encoding={data.encoding} is unknown. Try utf-8, gb18030 or cp1252.") from None
    try:
        if data.template_date:
            date.fromisoformat(data.template_date)
    except ValueError:
        raise InputError(f"data.template_date={data.template_date} is not a date. Write it as 2025-01-31.") from None
    if data.format != "sft" and (data.fields or data.ignore_fields):
        key = "data.fields" if data.fields else "data.ignore_fields"
        raise InputError(f"{key} applies to fine-tuning records. Add data=sft, or name the text with data.text_field.")


def _unknown_key(key: str, known: dict[str, Any]) -> InputError:
    keys = list(flatten(known))
    # `lr=...` or `train.lr=...` is a valid name in the wrong section.
    misplaced = [other for other in keys if other.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = did_you_mean(key, misplaced) or (f" Did you mean {misplaced[0]}?" if misplaced else "")
    hint = hint or did_you_mean(key, [*keys, *known, "experiment", "debug"])
    return InputError(f"Unknown key {key}.{hint} `--help` lists every key.")


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    # `TypeAdapter` rejects `config=` for a dataclass, so wrap the dataclass in a tuple.
    wrapped = tuple[kind]  # type: ignore[valid-type]
    return TypeAdapter(wrapped, config=ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))


def _parse(kind: type[Section], name: str, section: dict[str, Any]) -> Section:
    try:
        return _adapter(cast(Hashable, kind)).validate_python((section,))[0]
    except ValidationError as error:
        key = error.errors()[0]["loc"][1]
        reasons = [problem["msg"] for problem in error.errors() if problem["loc"][1] == key]
        wanted = ", or ".join(dict.fromkeys(r.removeprefix("Input ").removeprefix("Value error, ") for r in reasons))
        value = json.dumps(section[str(key)], ensure_ascii=False, default=str)
        raise InputError(f"{name}.{key}={value} is not valid: {wanted}.") from None
