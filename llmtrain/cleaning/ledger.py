"""Passes records through stages, counts what goes in and out of each, and keeps the removed ones aside."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from llmtrain.cleaning.job import REMOVED, Job
from llmtrain.cleaning.reading import REMOVAL_FIELD
from llmtrain.cleaning.records import Record, Removal, Stage, origin, writing_jsonl
from llmtrain.data.readers.lines import utf8_size

_SAMPLES, _SAMPLE_LENGTH = 5, 600
_COUNTS = ("documents_in", "bytes_in", "documents_out", "bytes_out", "documents_changed")


class Ledger:
    def __init__(self, job: Job, task: int, stages: Mapping[str, Stage], mask: Callable[[str], str] = str) -> None:
        """`mask` is applied to the text of the removed documents."""
        self._job, self._task, self._stages, self._mask = job, task, stages, mask
        self._writers: dict[str, Callable[[Any], object]] = {}
        self.tallies: dict[str, dict[str, Any]] = {
            name: dict.fromkeys(_COUNTS, 0) | {"reasons": Counter(), "samples": defaultdict(list)} for name in stages
        }

    def passed(self, records: Iterable[Record]) -> Iterator[Record]:
        with ExitStack() as files:
            for record in records:
                size = utf8_size(record.text)
                for name, stage in self._stages.items():
                    tally, result = self.tallies[name], stage(record)
                    tally["documents_in"] += 1
                    tally["bytes_in"] += size
                    if isinstance(result, Removal):
                        self._remove(record, name, result, files)
                        break
                    if result.text != record.text:
                        tally["documents_changed"] += 1
                        size = utf8_size(result.text)
                    tally["documents_out"] += 1
                    tally["bytes_out"] += size
                    record = result
                else:
                    yield record

    def _remove(self, record: Record, stage: str, removal: Removal, files: ExitStack) -> None:
        job, tally, record = self._job, self.tallies[stage], record._replace(text=self._mask(record.text))
        if stage not in self._writers:
            path = job.work(f"output/{REMOVED}/{stage}/{self._task:05}.jsonl.gz")
            self._writers[stage] = files.enter_context(writing_jsonl(path))
        self._writers[stage](record.as_output(job.files) | {REMOVAL_FIELD: {"stage": stage} | removal._asdict()})
        tally["reasons"][removal.reason] += 1
        if len(samples := tally["samples"][removal.reason]) < _SAMPLES:
            text = record.text[:_SAMPLE_LENGTH] + " ..." * (len(record.text) > _SAMPLE_LENGTH)
            samples.append({"origin": origin(job.files, *record[:3]), "detail": removal.detail, "text": text})


def merged(results: list[dict[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Add up the tallies of a step's tasks. The samples are spread over the whole input."""
    stages = {}
    for name in results[0]:
        tallies = [result[name] for result in results]
        reasons = dict(sum((Counter(tally["reasons"]) for tally in tallies), Counter()).most_common())
        found = {reason: [one for tally in tallies for one in tally["samples"].get(reason, [])] for reason in reasons}
        samples = {reason: some[:: max(len(some) // _SAMPLES, 1)][:_SAMPLES] for reason, some in found.items()}
        counts = {key: sum(tally[key] for tally in tallies) for key in _COUNTS}
        stages[name] = counts | {"reasons": reasons, "samples": samples}
    return stages
