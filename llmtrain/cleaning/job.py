"""A cleaning job: its options, its steps, and where its files are. The tasks share nothing but these files."""

import json
from bisect import bisect_left
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from llmtrain.config.data import DataConfig
from llmtrain.data.readers.inputs import HubFile, InputFile
from llmtrain.data.sources.cleaned import STATE
from llmtrain.storage.files import json_bytes, read_json_object, write_atomically

REMOVED = ".removed"
"""Hidden, so that no tool that is given the output folder takes it for data."""
NEAR_BUCKETS = 18


@dataclass(frozen=True)
class Options:
    """Everything that determines the output, apart from the files."""

    filters: str = "basic"
    exact_dedup: bool = True
    near_dedup: bool = True
    mask_pii: bool = False
    text_field: str | None = None
    encoding: str | None = None
    text_split: Any = "none"

    @property
    def reading(self) -> DataConfig:
        """Broken records never stop the reader, since the records after them must be kept."""
        return DataConfig(text_field=self.text_field, encoding=self.encoding, text_split=self.text_split, skip_bad=True)

    @property
    def buckets(self) -> dict[str, int]:
        """The number of hash buckets of each kind of deduplication that is on."""
        counts = {"exact": 1 * self.exact_dedup, "near": NEAR_BUCKETS * self.near_dedup}
        return {kind: count for kind, count in counts.items() if count}


@dataclass(frozen=True)
class Job:
    output: Path
    options: Options
    files: list[InputFile]
    benchmarks: list[str]
    tasks: int
    """It depends only on the input's size, so any number of workers writes the same shards."""
    task_bytes: int
    first_files: list[int]
    """Where each reading task's files begin, and the number of files."""

    @property
    def steps(self) -> dict[str, int]:
        """The steps in order, each with its number of tasks."""
        counts = {"read": len(self.first_files) - 1, "filter": self.tasks, "match": sum(self.options.buckets.values())}
        return {
            step: count for step, count in (counts | {"choose": 1, "write": self.tasks, "finish": 1}).items() if count
        }

    def work(self, name: str) -> Path:
        """Return the path of a work file, and create its folder."""
        (path := work_folder(self.output) / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def save(self) -> None:
        files = [asdict(file) if isinstance(file, HubFile) else str(file) for file in self.files]
        stored = vars(self) | {"output": None, "options": asdict(self.options), "files": files}
        write_atomically(self.work("job.json"), json_bytes(stored))

    @staticmethod
    def is_saved(output: Path) -> bool:
        return (work_folder(output) / "job.json").exists()

    @staticmethod
    def load(output: Path) -> "Job":
        stored = read_json_object(work_folder(output) / "job.json")
        files = [Path(file) if isinstance(file, str) else HubFile(**file) for file in stored["files"]]
        stored.update(output=output, options=Options(**stored["options"]), files=files)
        return Job(**stored)

    def save_result(self, step: str, task: int, result: Any) -> None:
        write_atomically(self.work(f"results/{step}-{task:05}.json"), json_bytes(result))

    def results(self, step: str) -> list[Any]:
        paths = (self.work(f"results/{step}-{task:05}.json") for task in range(self.steps[step]))
        return [json.loads(path.read_bytes()) for path in paths]


def work_folder(output: Path) -> Path:
    return output / STATE / "work"


def log_folder(output: Path) -> Path:
    """Return the folder of datatrove's logs, which also record the tasks that are complete."""
    return output / STATE / "logs"


def consecutive_shares(sizes: list[int], count: int) -> list[int]:
    """Divide items among `count` tasks by size. Return where each task's items begin, and the number of items."""
    total, middles = sum(sizes) + 1, [end - size // 2 for end, size in zip(accumulate(sizes), sizes, strict=True)]
    return [bisect_left(middles, total * task // count) for task in range(count + 1)]
