"""Finding, loading and running lm-eval's tasks."""

import math
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import lm_eval.api.task
import numpy as np
from lm_eval import evaluator
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from tqdm import tqdm

from llmtrain.errors import Failure, InputError, did_you_mean, first_line
from llmtrain.harness.adapter import Adapter
from llmtrain.system.console import logger

TaskScores = dict[str, dict[str, float | None]]

# lm-eval's own defaults, so that few-shot examples and standard errors are the same.
_PYTHON_SEED, _SEED, _BOOTSTRAP_SAMPLES = 0, 1234, 100_000
_REMEDIES = {
    "(KeyError)": "Check the names of its splits, fields and metrics. A data file without a split's name is `train`",
    "(StopIteration)": "Check that its data is not empty",
    "Sample larger than population": "Ask for fewer few-shot examples than the task has",
}

lm_eval.api.task.tqdm = partial(tqdm, disable=None, leave=False)  # Its bars would fill a log file.


class Tasks:
    def __init__(
        self, names: Sequence[str], folder: str | None, limit: int | None, num_fewshot: int | None, *, runs_code: bool
    ) -> None:
        """Load the tasks with their datasets. `runs_code` allows those that execute what the model writes."""
        self._limit, self._runs_code = limit, runs_code
        self._loaded: dict[str, dict[str, Any]] = {"tasks": {}, "groups": {}}
        manager = _manager(names, folder)
        for name in names:
            # Check first, since such a task runs a test program as soon as it is loaded.
            if not runs_code and any(config.get("unsafe_code") for config in _configs(name, manager.task_index)):
                raise InputError(
                    f"The task {name} executes code that the model writes. "
                    "To allow that, run `llmtrain eval` with --allow-code-execution, in a sandbox."
                )
        if runs_code:
            os.environ["HF_ALLOW_CODE_EVAL"] = "1"
        with _seeded():
            for name in dict.fromkeys(names):
                self._load(name, manager)
        for name, task in self._loaded["tasks"].items():
            own = task.get_config("num_fewshot")
            if own == 0 and num_fewshot:
                logger.warning(f"The task {name} stays zero-shot, since its own num_fewshot is 0.")
            task.set_config("num_fewshot", (own or 0) if own == 0 or num_fewshot is None else num_fewshot)

    def _load(self, name: str, manager: Any) -> None:
        with _explained(f"Cannot load the task {name}", "Check its YAML file, and that its dataset is reachable"):
            loaded = manager.load([name])
        if twice := loaded["tasks"].keys() & self._loaded["tasks"].keys():  # A group may change its members' settings.
            raise InputError(
                f"The task {min(twice)} is named twice, once through a group or tag. Score them separately."
            )
        self._loaded = {kind: found | loaded[kind] for kind, found in self._loaded.items()}

    @property
    def generating(self) -> dict[str, dict[str, Any]]:
        """The tasks that generate text, with their `generation_kwargs`."""
        tasks = (item for item in self._loaded["tasks"].items() if item[1].OUTPUT_TYPE == "generate_until")
        return {name: task.get_config("generation_kwargs") or {} for name, task in tasks}

    def run(self, model: Adapter, *, with_errors: bool) -> TaskScores:
        """Return each task's and group's metrics and, `with_errors`, their standard errors."""
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(_SEED)
        remedy = "Check that the task's YAML file fits its dataset"
        with (
            _seeded(),
            _explained(f"lm-eval failed on {', '.join(self._loaded['tasks'])}", remedy, RuntimeError, MemoryError),
        ):
            results = evaluator.evaluate(
                model,
                self._loaded,
                self._limit,
                bootstrap_iters=_BOOTSTRAP_SAMPLES if with_errors else 0,
                log_samples=False,
                confirm_run_unsafe_code=self._runs_code,
            )["results"]
        return {
            task: {key.removesuffix(",none"): _number(value) for key, value in metrics.items() if "," in key}
            for task, metrics in results.items()
        }


@contextmanager
def _explained(problem: str, remedy: str, *of_the_model: type[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A task's templates, functions and dataset can raise anything.
        if isinstance(error, (Failure, *of_the_model)):
            raise
        cause = f"{first_line(error)} ({type(error).__name__})"
        remedy = next((advice for sign, advice in _REMEDIES.items() if sign in cause), remedy)
        raise InputError(f"{problem}: {cause}. {remedy}.") from None


@contextmanager
def _seeded() -> Iterator[None]:
    """Some tasks shuffle with the global generators."""
    states = random.getstate(), np.random.get_state()
    random.seed(_PYTHON_SEED)
    np.random.seed(_SEED)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _manager(names: Sequence[str], folder: str | None) -> Any:
    """Index lm-eval's own tasks only if they are needed, since there are more than ten thousand files."""

    def unknown() -> list[str]:
        return [
            config["unknown"] for name in names for config in _configs(name, manager.task_index) if "unknown" in config
        ]

    own = Path(folder).expanduser().resolve() if folder else None
    if own and not own.is_dir():
        raise InputError(f"eval.task_dir={folder} is not a folder. Name the folder that has the tasks' *.yaml files.")
    manager = TaskManager(include_path=own, include_defaults=False)
    for problem in _broken_files(own) if own else ():
        if unknown():
            raise InputError(f"{problem}. Fix the file.")
        logger.warning(f"{problem}. It is skipped.")
    if unknown():
        manager = TaskManager(include_path=own)
    for name in unknown():
        where = f", and no *.yaml file in {folder} defines it" if folder else ""
        raise InputError(
            f"lm-eval has no task {name}{where}.{did_you_mean(name, manager.task_index)} Give names, not paths or "
            "patterns: `lm-eval ls tasks` lists them. For your own tasks, name their folder with eval.task_dir."
        )
    return manager


def _broken_files(folder: Path) -> Iterator[str]:
    """lm-eval would skip these in silence."""
    for path in sorted(folder.rglob("[!.]*.yaml")):
        try:
            load_yaml(path, resolve_func=False)
        except Exception as error:
            yield f"Cannot read the task {path}: {' '.join(str(error).split())}"


def _configs(member: str | dict[str, Any], index: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the config of a task, or those in a group or tag. For a name that is not in the index, yield `unknown`."""
    if isinstance(member, dict):  # Inside a group, this defines a task or changes one.
        yield member
        members = member.get("task", [])
        if not isinstance(members, list):
            members = [] if member.keys() & {"dataset_path", "include", "class"} else [members]
    elif (entry := index.get(member)) is None:
        yield {"unknown": member}
        return
    elif entry.cfg is None:
        members = entry.tags
    else:
        yield entry.cfg
        members = entry.cfg["task"] if isinstance(entry.cfg.get("task"), list) else []
    for inner in members:
        yield from _configs(inner, index)


def _number(value: Any) -> float | None:
    """lm-eval writes N/A for an error that it does not estimate."""
    return float(value) if isinstance(value, int | float | np.number) and math.isfinite(value) else None
