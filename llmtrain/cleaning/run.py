"""Checks the inputs, plans the job, and runs or resumes it."""

import math
import shutil
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from llmtrain.cleaning import folder
from llmtrain.cleaning.job import Job, Options, consecutive_shares, log_folder, work_folder
from llmtrain.cleaning.reading import FileReader
from llmtrain.cleaning.stages.contamination import BenchmarkIndex
from llmtrain.data.prepare.converter import text_bytes
from llmtrain.data.readers.inputs import InputFile, size_of
from llmtrain.errors import InputError
from llmtrain.storage.files import reporting_write_errors
from llmtrain.system.console import format_bytes, format_count, progress_logger

_MIN_TASK_BYTES = 1 << 19
_PROBED_FILES, _PROBED_CHUNKS = 20, 4


def clean(
    files: Sequence[InputFile],
    benchmarks: Sequence[InputFile],
    output: Path,
    options: Options,
    request: folder.Request,
    execute: Callable[[Job], None],
    *,
    overwrite: bool,
) -> dict[str, Any] | None:
    """Return the summary, or None if `execute` has only submitted the job."""
    folder.refuse_inputs_inside(output, [*files, *benchmarks])
    folder.refuse_foreign(output)
    _refuse_unreadable(files, options)
    index = BenchmarkIndex.build(benchmarks) if benchmarks else None

    output = output.absolute()
    with reporting_write_errors(output), folder.locked(output):
        if folder.needs_new_job(output, request, overwrite=overwrite):
            folder.start_again(output, request)
            job = _plan(output, options, files, benchmarks)
            if index:
                index.save(job)
            job.save()
        if not folder.read_summary(output):
            size = format_bytes(sum(map(size_of, files)))
            progress_logger.info(f"Cleaning {format_count(len(files), 'file')} ({size}) into {output}")
            execute(Job.load(output))
        if summary := folder.read_summary(output):
            for leftover in (work_folder(output), log_folder(output)):
                shutil.rmtree(leftover, ignore_errors=True)
        return summary


def _refuse_unreadable(files: Sequence[InputFile], options: Options) -> None:
    """Stop at once if none of a sample of the files starts with a document, as when the text field is wrong."""
    problems = []
    for file in files[:: math.ceil(len(files) / _PROBED_FILES)]:
        reader = FileReader(file, 0, options.reading)
        if any(islice(reader.chunks(), _PROBED_CHUNKS)):
            return
        problems += [*reader.broken_records[:1], *filter(None, [reader.failure])]
    if problems or len(files) <= _PROBED_FILES:
        reason = problems[0] if problems else "Check the inputs."
        raise InputError(f"No document could be read from {format_count(len(files), 'file')}. {reason}")


def _task_bytes(total: int) -> int:
    """A task's size and their number both grow as the square root: a gigabyte makes 88 tasks, and a terabyte 2,763."""
    return max(math.isqrt(total << 17), _MIN_TASK_BYTES)


def _plan(output: Path, options: Options, files: Sequence[InputFile], benchmarks: Sequence[InputFile]) -> Job:
    total = text_bytes(files)
    task_bytes = _task_bytes(total)
    tasks = max(math.ceil(total / task_bytes), 1)
    first_files = sorted(set(consecutive_shares([size_of(file) + 1 for file in files], tasks)))
    absolute = [file.absolute() if isinstance(file, Path) else file for file in files]
    return Job(output, options, absolute, list(map(str, benchmarks)), tasks, task_bytes, first_files)
