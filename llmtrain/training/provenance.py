"""The code, packages, hardware and data that a run records at each start, so that it can be repeated."""

import json
import os
import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import llmtrain
from llmtrain.config.compose import Job
from llmtrain.config.validation import flatten, to_plain
from llmtrain.distributed.world import World
from llmtrain.storage.files import checksum
from llmtrain.system.console import logger
from llmtrain.system.hardware import processor_name
from llmtrain.training.resolve.run import ResolvedRun

_PACKAGE = Path(llmtrain.__file__).resolve().parent
_COMPARED = ("code", "packages", "hardware", "data")
_MOST_DIFFERENCES_SHOWN = 20


def start_record(job: Job, run: ResolvedRun, world: World) -> dict[str, Any]:
    """The details of a `start` event."""
    device, corpus, order = world.device, run.corpus, run.timeline.order
    tokenizer, base = run.spec.tokenizer, run.start.base
    return {
        "run_id": run.start.history.run_id,
        "repeats": job.repeats["run_id"] if job.repeats else None,
        "steps": run.timeline.steps,
        "command": ["llmtrain", *job.arguments],
        "cwd": str(Path.cwd()),
        "config": to_plain(run.config),
        "origin": run.start.origin,
        "phases": [to_plain(phase) for phase in order.phases],
        "skipped": order.skipped,
        "code": _code(),
        "packages": _packages(),
        "hardware": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor_name(),
            "ranks": world.size,
            "threads": torch.get_num_threads(),
        },
        "data": {
            "training": [share.fingerprint for share in corpus.shares],
            "validation": [samples.stream.fingerprint for samples in corpus.validation],
            "tokenizer": tokenizer.fingerprint if tokenizer else None,
            "init_from": base.weights.quick_fingerprint() if base else None,
        },
    }


def warn_of_differences(recorded: dict[str, Any], record: dict[str, Any]) -> None:
    then, now = (flatten({part: one[part] for part in _COMPARED}) for one in (recorded, record))
    keys = sorted(
        (key for key in then | now if then.get(key) != now.get(key)), key=lambda key: key.startswith("packages")
    )
    if not keys:
        logger.info("The code, packages, hardware and data match the original run.")
        return
    rows = [f"  {key}: was {then.get(key)}, now {now.get(key)}" for key in keys[:_MOST_DIFFERENCES_SHOWN]]
    if len(keys) > len(rows):
        rows.append(f"  and {len(keys) - len(rows)} more")
    logger.warning("\n".join(["This differs from the original run, so the result may too:", *rows]))


@cache
def _code() -> dict[str, str | None]:
    """Identify this code by version, commit and a checksum of the source, which also reveals uncommitted edits."""
    source = b"".join(file.read_bytes() for file in sorted(_PACKAGE.rglob("*.py")))
    return {"version": llmtrain.__version__, "commit": _commit(), "checksum": checksum(source)}


def _commit() -> str | None:
    with suppress(OSError, subprocess.SubprocessError, ValueError, KeyError, metadata.PackageNotFoundError):
        if (_PACKAGE.parent / ".git").exists():
            asked = ["git", "-C", os.fspath(_PACKAGE.parent), "rev-parse", "HEAD"]
            return subprocess.run(asked, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
        return json.loads(metadata.distribution("llmtrain").read_text("direct_url.json") or "")["vcs_info"]["commit_id"]
    return None


@cache
def _packages() -> dict[str, str]:
    found = [package.metadata for package in metadata.distributions()]
    versions = {str(about["Name"]).lower(): about["Version"] for about in reversed(found) if "Name" in about}
    return {"python": platform.python_version()} | dict(sorted(versions.items()))
