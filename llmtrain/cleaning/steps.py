"""The steps of a job. Each task reads the files of earlier steps and overwrites its own, so it can be run again."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import count
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, TextIO

from llmtrain.cleaning.job import REMOVED, Job, consecutive_shares, work_folder
from llmtrain.cleaning.ledger import Ledger, merged
from llmtrain.cleaning.reading import FileReader
from llmtrain.cleaning.records import Record, Stage, read_records, write_records, writing_jsonl
from llmtrain.cleaning.report import BROKEN_LOG, SUMMARY_VERSION, page
from llmtrain.cleaning.stages import duplicates
from llmtrain.cleaning.stages.contamination import BenchmarkIndex
from llmtrain.cleaning.stages.masking import mask
from llmtrain.cleaning.stages.pages import extract_text
from llmtrain.cleaning.stages.quality import QualityFilter
from llmtrain.cleaning.warc import is_warc
from llmtrain.data.sources.cleaned import REPORT, SUMMARY
from llmtrain.storage.files import file_checksum, json_bytes, reporting_write_errors, write_atomically
from llmtrain.system.console import logger

_PIECES_PER_TASK = 4  # Several, so that the tasks get about equal shares.


def pipeline(output: Path, step: str) -> list[Callable[..., None]]:
    """Return a step as a datatrove pipeline. It holds only names, since datatrove copies it for every task."""
    return [partial(_run_task, output, step)]


def _run_task(output: Path, step: str, _data: None, task: int, _tasks: int) -> None:
    with reporting_write_errors(output):
        _STEPS[step](Job.load(output), task)


def _read(job: Job, task: int) -> None:
    """Cut the input into pieces. This is quick, and lets all workers share the slow work even on one huge file."""
    result: dict[str, Any] = {"documents": 0, "broken": [], "notes": Counter()}

    def records(log: TextIO) -> Iterator[Record]:
        for number in range(*job.first_files[task : task + 2]):
            reader, broken, first = FileReader(job.files[number], number, job.options.reading), 0, None
            for chunk in reader.chunks():
                log.writelines(f"{message}\n" for message in reader.broken_records)
                broken, first = broken + len(reader.broken_records), first or next(iter(reader.broken_records), None)
                reader.broken_records.clear()
                result["documents"] += len(chunk)
                yield from chunk
            if reader.failure or broken:
                log.writelines([f"{reader.failure}\n"] if reader.failure else [])
                entry = {"file": str(reader.file), "records": broken, "first": first, "failure": reader.failure}
                result["broken"].append(entry)
            result["notes"] += reader.notes.counts

    for piece in job.work("pieces").glob(f"{task:05}-*"):  # From an attempt that was killed.
        piece.unlink()
    logger.addHandler(warnings := BufferingHandler(1 << 30))  # Nobody watches a task's terminal.
    try:
        with job.work(f"broken/{task:05}.log").open("w", encoding="utf-8", errors="backslashreplace") as log:
            rest, paths = records(log), (job.work(f"pieces/{task:05}-{piece:07}.zst") for piece in count())
            while write_records(next(paths), rest, job.task_bytes // _PIECES_PER_TASK):
                pass
    finally:
        logger.removeHandler(warnings)
    result["notes"].update(warning.getMessage().rstrip(".") for warning in warnings.buffer)
    job.save_result("read", task, result)


def _filter(job: Job, task: int) -> None:
    """Apply the stages that look at one document at a time, and compute the signatures of the documents that pass."""
    options = job.options
    stages: dict[str, Stage] = {}
    if any(map(is_warc, job.files)):
        stages["extraction"] = extract_text
    if options.filters != "none":
        stages["quality"] = QualityFilter(options.filters)
    if job.benchmarks:
        stages["decontamination"] = BenchmarkIndex.load(job)
    if options.mask_pii:  # Before deduplication, since masking can make two documents equal.
        stages["masking"] = lambda record: record._replace(text=mask(record.text))

    pieces = sorted(job.work("pieces").iterdir())
    first, end = consecutive_shares([piece.stat().st_size for piece in pieces], job.tasks)[task : task + 2]
    ledger = Ledger(job, task, stages, mask if options.mask_pii else str)
    write_records(_passed(job, task), ledger.passed(one for piece in pieces[first:end] for one in read_records(piece)))
    duplicates.sign(job, task, partial(read_records, _passed(job, task)))
    job.save_result("filter", task, ledger.tallies)


def _choose(job: Job, _task: int) -> None:
    shutil.rmtree(job.work("pieces"), ignore_errors=True)  # They are no longer needed, and the output needs room.
    duplicates.choose(job)


def _write(job: Job, task: int) -> None:
    verdicts = duplicates.Verdicts(job, task)
    ledger, documents = Ledger(job, task, verdicts.stages), 0
    with writing_jsonl(shard := job.work(f"unnamed/{task:05}")) as write:
        for record in ledger.passed(verdicts.follow(read_records(_passed(job, task)))):
            write(record.as_output(job.files))
            documents += 1
    if documents:
        shard.replace(job.work(f"output/clean-{task:05}-{file_checksum(shard)[:8]}.jsonl.gz"))
    job.save_result("write", task, {"documents": documents, "tallies": ledger.tallies})


def _finish(job: Job, _task: int) -> None:
    """Move the shards into the output folder, and write the report."""
    read, written = job.results("read"), job.results("write")
    summary = {
        "format_version": SUMMARY_VERSION,
        "options": asdict(job.options) | {"against": job.benchmarks},
        "files": len(job.files),
        "documents_in": sum(result["documents"] for result in read),
        "documents_out": sum(result["documents"] for result in written),
        "shards": sum(result["documents"] > 0 for result in written),
        "stages": merged(job.results("filter")) | merged([result["tallies"] for result in written]),
        "broken": [entry for result in read for entry in result["broken"]],
        "notes": sum((Counter(result["notes"]) for result in read), Counter()),
    }
    for path in sorted(job.work("output").glob("*")):
        path.replace(job.output / path.name)
    if summary["broken"]:
        (job.output / REMOVED).mkdir(exist_ok=True)
        with (job.output / BROKEN_LOG).open("wb") as whole:
            for path in sorted(job.work("broken").iterdir()):
                with path.open("rb") as part:
                    shutil.copyfileobj(part, whole)
    write_atomically(job.output / REPORT, page(job.output, summary).encode(errors="backslashreplace"))
    write_atomically(job.output / SUMMARY, json_bytes(summary))
    shutil.rmtree(work_folder(job.output), ignore_errors=True)


def _passed(job: Job, task: int) -> Path:
    return job.work(f"passed/{task:05}.zst")


_STEPS: dict[str, Callable[[Job, int], None]] = {
    "read": _read,
    "filter": _filter,
    "match": duplicates.match,
    "choose": _choose,
    "write": _write,
    "finish": _finish,
}
