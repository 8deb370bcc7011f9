"""Defaults of `run.name`, `run.dir` and `run.job_id`: the same on every rank and at every start."""

import os
import re
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from llmtrain.config.overrides import Setting
from llmtrain.storage.files import checksum

_JOB_ID_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_MAX_LABEL_BYTES = 100
# These keys are left out of a sweep job's name unless they are swept, so changing one resumes the same jobs.
_KEYS_NOT_IN_LABEL = re.compile(
    r"(checkpoint|divergence|eval|hydra|log|parallel|wandb|zero)\b|experiment$|debug$|run\.(name|dir|job_id|devices|hang_minutes)$|data\.(cache_dir|workers)$"
    r"|train\.(steps|tokens|epochs|stop_at|max_minutes|micro_batch_size|compile|gradient_checkpointing|memory_check)$"
)


def name_run(tree: DictConfig, choices: dict[str, str], sweep_job: list[Setting] | None, is_trial: bool) -> None:
    """Fill in the unset keys of `tree.run`. `sweep_job` is the job's settings, if it is part of a sweep."""
    run = tree.run
    label = _label(sweep_job) if sweep_job and not _folder_is_unique(run, sweep_job) else ""
    named_by_user = run.name not in ("", None)
    if not named_by_user:
        kind = "debug" if "debug" in choices else "trial" if is_trial else ""
        recipe = choices.get("experiment") or choices.get("model", "model")
        run.name = "-".join(part for part in (recipe.replace("/", "-"), kind, label) if part)
    if run.dir in ("", None):
        run.dir = f"runs/{run.name}/{label}".rstrip("/") if named_by_user else f"runs/{run.name}"
    elif label:
        run.dir = f"{run.dir}/{label}"
    if run.job_id in ("", None):
        run.job_id = next((os.environ[name] for name in _JOB_ID_VARIABLES if os.environ.get(name)), "0")


def _folder_is_unique(run: DictConfig, settings: list[Setting]) -> bool:
    """Whether the user has made the folder depend on everything that is swept."""
    swept = [setting.key for setting in settings if setting.swept]
    unresolved = cast(dict[str, Any], OmegaConf.to_container(run))
    folder = str(unresolved["dir"] or "${run.name}")
    if "run.dir" in swept or ("run.name" in swept and "${run.name}" in folder):
        return len(swept) == 1
    folder = folder.replace("${run.name}", str(unresolved["name"]))
    return bool(swept) and all(f"${{{key}}}" in folder for key in swept)


def _label(settings: list[Setting]) -> str:
    assignments = sorted((f"{setting.key}={setting.value}", setting.swept, setting.key) for setting in settings)
    full_label = ",".join(text for text, is_swept, key in assignments if is_swept or not _KEYS_NOT_IN_LABEL.match(key))
    if len(full_label.encode(errors="replace")) <= _MAX_LABEL_BYTES and re.fullmatch(r"[\w.,=+-]*", full_label):
        return full_label
    # Too long, or not valid in a file name: show what is swept, and let a hash tell the rest apart.
    swept = re.sub(r"[^\w.,=+-]+", "_", ",".join(text for text, is_swept, _ in assignments if is_swept))
    readable = swept.encode()[-_MAX_LABEL_BYTES:].decode(errors="ignore")
    return f"{readable}-{checksum(full_label.encode(errors='replace'))[:8]}".lstrip("-")
