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
                with _explained(
                    f"Cannot load the task {name}", "Check its YAML file, and that its dataset is reachable"
                ):
                    loaded = manager.load([name])
                self._loaded = {kind: found | loaded[kind] for kind, found in self._loaded.items()}
        for name, task in self._loaded["tasks"].items():
            own = task.get_config("num_fewshot")
            if own == 0 and num_fewshot:
                logger.warning(f"The task {name} stays zero-shot, since its own num_fewshot is 0.")
            task.set_config("num_fewshot", (own or 0) if own == 0 or num_fewshot is None else num_fewshot)

    @property
    def generating(self) -> list[str]:
        return [name for name, task in self._loaded["tasks"].items() if task.OUTPUT_TYPE == "generate_until"]

    def run(self, model: Adapter, *, with_errors: bool) -> TaskScores:
        """Return each task's and group's metrics and, `with_errors`, their standard errors."""
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(_SEED)
        remedy = "Check that the task's YAML file fits its dataset"
        with _seeded(), _explained(f"lm-eval failed on {', '.join(self._loaded['tasks'])}", remedy):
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
def _explained(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (Failure, RuntimeError, MemoryError):  # These are the model's.
        raise
    except Exception as error:  # A task's templates, functions and dataset can raise anything.
        raise InputError(f"{problem}: {first_line(error)} ({type(error).__name__}). {remedy}.") from None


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
    own = _task_folder(folder) if folder else None
    manager = TaskManager(include_path=own, include_defaults=False)
    if not all(config for name in names for config in _configs(name, manager.task_index)):
        manager = TaskManager(include_path=own)
    for name in names:
        if name not in manager.task_index:
            where = f", and no *.yaml file in {folder} defines it" if folder else ""
            raise InputError(
                f"lm-eval has no task {name}{where}.{did_you_mean(name, manager.task_index)} "
                "`lm-eval ls tasks` lists its tasks. For your own, name their folder with eval.task_dir."
            )
    return manager


def _task_folder(name: str) -> Path:
    if not (folder := Path(name).expanduser().resolve()).is_dir():
        raise InputError(f"eval.task_dir={name} is not a folder. Name the folder that has the tasks' *.yaml files.")
    for path in sorted(folder.rglob("*.yaml")):
        try:  # lm-eval would skip a broken file in silence.
            load_yaml(path, resolve_func=False)
        except Exception as error:
            raise InputError(f"Cannot read the task {path}: {' '.join(str(error).split())}. Fix the file.") from None
    return folder


def _configs(member: str | dict[str, Any], index: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the config of a task, or those in a group or tag. A name that is not in the index has an empty one."""
    entry = index.get(member) if isinstance(member, str) else None
    if entry and entry.cfg is None:
        members = entry.tags
    else:
        yield (config := entry.cfg if entry else member if isinstance(member, dict) else {})
        listed = config.get("task", [])
        members = listed if isinstance(listed, list) else [] if entry else [listed]
    for inner in members:
        yield from _configs(inner, index)


def _number(value: Any) -> float | None:
    """lm-eval writes N/A for an error that it does not estimate."""
    return float(value) if isinstance(value, int | float | np.number) and math.isfinite(value) else None
