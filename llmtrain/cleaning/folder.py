"""The output folder: who may write to it, and whether an earlier job in it is resumed, kept or replaced."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from llmtrain.cleaning.job import REMOVED, Job, log_folder, work_folder
from llmtrain.cleaning.report import SUMMARY_VERSION
from llmtrain.data.readers.inputs import InputFile, file_stamp
from llmtrain.data.sources.cleaned import REPORT, SHARD, STATE, SUMMARY
from llmtrain.data.sources.paths import looks_like_a_dataset
from llmtrain.errors import InputError, first_line
from llmtrain.storage.files import checksum, json_bytes, read_json_object, write_atomically

# Increase this when the same input starts to give other work files or documents, so that no job resumes across it.
VERSION = 1


@dataclass(frozen=True)
class Request:
    """What the user asked for."""

    inputs: list[str]
    settings: dict[str, Any]
    checksum: str
    """Of the settings, and the names, sizes, times and readability of all the files."""

    @staticmethod
    def of(names: list[str], against: list[str], settings: dict[str, Any], files: Sequence[InputFile]) -> "Request":
        settings = settings | {"against": list(map(_absolute, against))}
        stamps = [(file_stamp(file), not isinstance(file, Path) or os.access(file, os.R_OK)) for file in files]
        return Request(list(map(_absolute, names)), settings, checksum(json_bytes([VERSION, settings, stamps])))


def _absolute(name: str) -> str:
    return name if looks_like_a_dataset(name) else str(Path(name).expanduser().resolve())


def refuse_overlap(output: Path, names: Sequence[str]) -> None:
    """Refuse an output that an input would match, so that no command reads the corpus and its cleaned copy together."""
    real = output.resolve()
    written = [real / "clean-00000-00000000.jsonl.gz", real, *real.parents]
    for name in names:
        path = Path(name).expanduser().resolve()
        if path in written or (not path.exists() and any(one.match(str(path)) for one in written)):
            raise InputError(f"--output {output} is inside the input {name}. Choose a folder outside it.")


def refuse_inputs_inside(output: Path, files: Sequence[InputFile]) -> None:
    real = output.resolve()
    for file in files:
        if isinstance(file, Path) and file.resolve().is_relative_to(real):
            raise InputError(f"The input {file} is inside --output {output}. Choose another folder.")


def refuse_foreign(output: Path) -> None:
    if output.exists() and not (output / STATE).is_dir():
        if not output.is_dir():
            raise InputError(f"--output {output} is a file. Name a new or empty folder.")
        if other := next((path for path in output.iterdir() if path.name != "lost+found"), None):
            raise InputError(f"--output {output} holds other files, such as {other.name}. Name a new or empty folder.")


@contextmanager
def locked(output: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            (output / STATE).mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(output / STATE / "lock", timeout=3))
        except Timeout:
            raise InputError(f"Another process is writing {output}. Wait for it, or use another --output.") from None
        except OSError as error:
            raise InputError(f"Cannot write to --output {output}: {first_line(error)}. Choose another.") from None
        if ids := _queued_slurm_jobs(output):
            raise InputError(f"Slurm is still writing {output}. Wait for it, or stop it with: scancel {' '.join(ids)}")
        yield


def needs_new_job(output: Path, request: Request, *, overwrite: bool) -> bool:
    """Return False if the folder holds this same job, finished or not. Refuse to replace another job's work."""
    if overwrite or not (path := output / STATE / "request.json").exists():
        return True
    earlier, summary = Request(**read_json_object(path)), read_summary(output)
    if earlier.checksum == request.checksum:
        return not (summary or Job.is_saved(output))
    # The message about a broken file asks the user to fix it, to leave it out, or to add an option.
    is_update = set(earlier.inputs) <= set(request.inputs) and earlier.settings == request.settings
    is_fix = summary and summary["broken"] and set(request.inputs) <= set(earlier.inputs)
    if not (is_update or is_fix):
        what = "inputs" if earlier.settings == request.settings else "options"
        raise InputError(f"{output} was made with other {what}. Use another --output, or --overwrite.")
    return True


def start_again(output: Path, request: Request) -> None:
    """Remove what `clean` wrote earlier, and nothing else. The order leaves a consistent folder after a kill."""
    (work_folder(output) / "job.json").unlink(missing_ok=True)
    shards = [path for path in output.iterdir() if SHARD.fullmatch(path.name)]
    for path in (output / SUMMARY, output / REPORT, *shards):
        path.unlink(missing_ok=True)
    for folder in (output / REMOVED, work_folder(output), log_folder(output)):
        if folder.exists():
            shutil.rmtree(folder)
    write_atomically(output / STATE / "request.json", json_bytes(asdict(request)))


def read_summary(output: Path) -> dict[str, Any] | None:
    summary = read_json_object(output / SUMMARY) if (output / SUMMARY).exists() else None
    if summary and summary["format_version"] > SUMMARY_VERSION:
        raise InputError(f"A later release of llmtrain wrote {output}. Upgrade, or use another --output.")
    return summary


def note_slurm_job(output: Path, job_id: str) -> None:
    with (log_folder(output) / "slurm-jobs").open("a") as file:
        print(job_id, file=file)


def _queued_slurm_jobs(output: Path) -> list[str]:
    path = log_folder(output) / "slurm-jobs"
    if (output / SUMMARY).exists() or not path.exists() or not shutil.which("squeue"):
        return []
    command = ["squeue", "--noheader", "--format=%F", f"--jobs={','.join(path.read_text().split())}"]
    # squeue fails for an id that it has forgotten, and prints nothing then.
    return sorted(set(subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()))
