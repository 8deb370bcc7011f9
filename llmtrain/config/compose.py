"""Hydra composes `conf/` and the overrides into jobs."""

import math
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from llmtrain.config import naming
from llmtrain.config.overrides import Setting, parse_settings
from llmtrain.config.schema import Config
from llmtrain.config.validation import check_combination, defaults, flatten, parse_config
from llmtrain.errors import InputError, did_you_mean, first_line
from llmtrain.system.console import logger

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package in a wheel, beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
# The config groups that may set keys in any section, in the order in which they apply.
OVERLAYS = ("experiment", "debug")
_TRIAL_STEPS = 10
_TRIAL_BATCH_SIZE = 16


@dataclass(frozen=True)
class Job:
    config: Config
    overridden_keys: list[str]
    """The keys that were given on the command line."""
    is_trial: bool = False
    """Whether the job is cut to a few steps, as a recipe without data or with `+debug` is."""
    arguments: list[str] = field(default_factory=list)
    """The command line, for the run's record."""
    started_at: float = field(default_factory=time.time)
    is_check: bool = False
    repeats: dict[str, Any] | None = None
    """For `llmtrain repeat`, the original run's `start` event."""
    recipe_keys: list[str] = field(default_factory=list)
    """With `model.init_from`, the `model` keys that an experiment sets, as opposed to its preset."""

    def check(self) -> None:
        data = self.config.data
        if data.path is None and data.format in ("binidx", "jsonl", "hf") and not self.is_trial:
            raise InputError(f"data={data.format} needs data.path. Add data.path=PATH, or try data=demo.")
        check_combination(self.config)


class Composer:
    """Composes jobs from `conf/` and a user's config folder, without using Hydra's global instance."""

    def __init__(self, config_dir: str | None = None) -> None:
        setup_globals()
        OmegaConf.register_new_resolver("batch_size_for", _batch_size_for, replace=True)
        OmegaConf.register_new_resolver("half", lambda number: max(number // 2, 1), replace=True)
        OmegaConf.register_new_resolver("replaying_last", _replaying_last, replace=True)
        self._flags = [] if config_dir is None else ["--config-dir", config_dir]
        search_path = create_config_search_path(str(CONF))
        if config_dir is not None:
            folder = Path(config_dir).expanduser().resolve()
            if not folder.is_dir():
                raise InputError(f"--config-dir {config_dir} is not a folder. Check the path.")
            search_path.prepend("command-line", f"file://{folder}", anchor=SearchPathQuery(provider="schema"))
        self._loader = ConfigLoaderImpl(search_path)

    def groups(self, among: Container[str] | None = None) -> dict[str, list[str]]:
        """Return each config group's options. Listing them is slow, so `among` can limit the groups."""
        names = [name for name in sorted(self._loader.list_groups("")) if among is None or name in among]
        options_of = self._loader.repository.get_group_options
        return {name: found for name in names if name != "hydra" and (found := options_of(name))}

    def jobs(self, overrides: Sequence[str], *, sweep: bool = False) -> list[Job]:
        settings_by_job = parse_settings(overrides, self._loader, sweep=sweep)
        return [self._job(settings, overrides, sweep) for settings in settings_by_job]

    def _job(self, settings: list[Setting], overrides: Sequence[str], sweep: bool) -> Job:
        overridden_keys = [setting.key for setting in settings]
        try:
            tree, choices = self._compose(settings)
            is_trial = "debug" in choices or ("experiment" in choices and tree.data.path is None)
            naming.name_run(tree, choices, settings if sweep else None, is_trial)
            plain = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
            recipe_keys = self._recipe_keys(settings) if "experiment" in choices and tree.model.init_from else []
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            raise InputError(f"Cannot compose the configuration: {_describe_error(error)}") from None
        config = parse_config(cast(dict[str, Any], plain))
        config.run.dir = str(Path(config.run.dir).expanduser())
        if sweep and "divergence.rollback" not in overridden_keys:  # A sweep is there to show which settings diverge.
            config.divergence.rollback = False
        arguments = [*self._flags, "--multirun", *overrides] if sweep else [*self._flags, *overrides]
        config = _shortened(config, overridden_keys) if is_trial else config
        return Job(config, overridden_keys, is_trial, arguments, recipe_keys=recipe_keys)

    def _recipe_keys(self, settings: list[Setting]) -> list[str]:
        """Compose once more, with the one preset that sets nothing."""
        overrides = [*self._to_hydra([one for one in settings if one.key != "model"]), "model=hf"]
        model = self._loader.load_configuration("config", overrides, RunMode.RUN, from_shell=False).model
        return list(flatten({"model": OmegaConf.to_container(model)}))

    def _compose(self, settings: list[Setting]) -> tuple[DictConfig, dict[str, str]]:
        composed = self._loader.load_configuration("config", self._to_hydra(settings), RunMode.RUN, from_shell=False)
        choices = {key.partition("@")[0]: name for key, name in composed.hydra.runtime.choices.items() if name}
        given = cast(dict[str, Any], OmegaConf.to_container(composed))
        del given["hydra"]
        for name, section in given.items():
            if not isinstance(section, dict):
                parse_config({name: section})  # Raises the error that explains it.
        tree = defaults(given.get("model", {}).get("family", "llama"))
        merged = {name: tree.get(name, {}) | given.get(name, {}) for name in tree | given}
        if choices.get("debug") == "tiny":  # Its file cannot name these sizes, which only some families have.
            typed = {setting.key for setting in settings}
            derived = (key for key in ("head_dim", "expert_size") if key in tree["model"])
            merged["model"] |= {key: 0 for key in derived if f"model.{key}" not in typed}
        return OmegaConf.create(merged), choices

    def _to_hydra(self, settings: list[Setting]) -> list[str]:
        """Format the settings so that Hydra accepts any key. The schema rejects unknown ones, with a suggestion."""
        groups = self.groups([setting.key for setting in settings])
        plain, overlays = [], {}
        for setting in settings:
            key, value = setting.key, setting.value
            if key.startswith(("hydra.", "hydra/")) and key != "hydra.searchpath":
                logger.warning(f"{key} has no effect: llmtrain runs jobs itself, and writes their files to run.dir.")
            elif value is None:
                plain.append(f"~{key}")
            elif key not in groups:
                plain.append(f"++{key}={value}")
            elif (option := value.strip("'\"").removesuffix(".yaml")) not in groups[key] and "/" not in option:
                hint = did_you_mean(option, groups[key])
                raise InputError(f"There is no {key}={option}.{hint} The options are {', '.join(groups[key])}.")
            elif key in OVERLAYS:
                # With the package given here, a user's file works without its header, or with a BOM before it.
                overlays[key] = f"+{key}@_global_={value}"
            else:
                plain.append(f"{key}={value}" if (CONF / key).is_dir() else f"+{key}={value}")
        return [*(overlays[key] for key in OVERLAYS if key in overlays), *plain]


def _replaying_last(paths: Any, share: float) -> list[float] | None:
    """Weights that give the last source `share`, and the others equal parts of the rest."""
    others = 0 if paths is None or isinstance(paths, str) else len(paths) - 1
    return [*[(1 - share) / others] * others, share] if others > 0 else None


def _batch_size_for(tokens: Any, seq_len: Any) -> int:
    """A recipe's `${batch_size_for:TOKENS,SEQ_LEN}`: a power of two that grows with the run, to 8M tokens for 1T."""
    if not all(isinstance(number, int | float) and number > 0 for number in (tokens, seq_len)):
        raise ValueError("this recipe derives its batch size from train.tokens and data.seq_len. Set both above 0")
    return 2 ** max(round(math.log2(2 / 3 * tokens**0.6 / seq_len)), 0)


def _describe_error(error: Exception) -> str:
    if isinstance(error, yaml.YAMLError):
        return " ".join(str(error).split())
    if isinstance(error, UnicodeError):
        return "a YAML file is not UTF-8. Save it as UTF-8."
    key = getattr(error, "full_key", None)
    return f"{first_line(error)} (at {key})." if key else f"{first_line(error)}."


def _shortened(config: Config, overridden_keys: list[str]) -> Config:
    """Return `config` with a trial's length, batch size and schedule. Keys given on the command line are kept."""

    def unless_overridden(section: str, **values: object) -> dict:
        return {key: value for key, value in values.items() if f"{section}.{key}" not in overridden_keys}

    train, scheduler = config.train, config.scheduler
    has_own_length = any(
        f"train.{key}" in overridden_keys and getattr(train, key) for key in ("steps", "tokens", "epochs")
    )
    steps = None if has_own_length else min(train.steps or _TRIAL_STEPS, _TRIAL_STEPS)
    batch_size = min(train.global_batch_size, _TRIAL_BATCH_SIZE)
    shortened = unless_overridden("train", steps=steps, tokens=None, epochs=None, global_batch_size=batch_size)
    train = replace(train, **shortened)
    if not (train.ramp_is_in_fractions and all(size <= train.global_batch_size for size, _ in train.batch_ramp)):
        train = replace(train, **unless_overridden("train", batch_ramp=[]))
    scheduler = replace(scheduler, **unless_overridden("scheduler", warmup_tokens=None, decay_tokens=0))

    # A warm-up or decay sized for the whole recipe would keep the learning rate near 0, or never let it fall.
    warmup_is_too_long = (scheduler.warmup_steps or 0) >= min(train.steps or _TRIAL_STEPS, _TRIAL_STEPS)
    if warmup_is_too_long and "scheduler.warmup_steps" not in overridden_keys:
        scheduler = replace(scheduler, **unless_overridden("scheduler", warmup_steps=None, warmup_ratio=0.2))
    if scheduler.decay_steps > _TRIAL_STEPS:
        scheduler = replace(scheduler, **unless_overridden("scheduler", decay_steps=0))
    return replace(config, train=train, scheduler=scheduler)
