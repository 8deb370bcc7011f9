"""The names of a checkpoint's files, and its `.success` manifest. docs/checkpoints.md describes the format."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path

from pydantic import TypeAdapter

from llmtrain.errors import InputError
from llmtrain.storage.files import checksum, file_checksum, json_bytes, json_object, read_bytes, safe_glob

FORMAT_VERSION = 4
INDEX_ENDING, PART_ENDING = ".index.json", ".safetensors"
FOLDER = re.compile(r"job_.*_ckpt_(?P<step>\d+)")
OPTIMIZER_FILE = re.compile(r".*-(?P<step>\d+)\.rank-\d+\.opt")
_BACKUP = re.compile(r"_bak_\d{14}$")


class Reason(StrEnum):
    """Why a checkpoint was saved, which decides how long it is kept."""

    STEPS = "steps"
    TIME = "time"
    STOP = "stop"
    MILESTONE = "milestone"
    FINAL = "final"

    @property
    def is_unplanned(self) -> bool:
        return self in (Reason.TIME, Reason.STOP)


class DamagedError(InputError):
    """A checkpoint's files are not what its manifest says."""


class RemovedError(InputError):
    """A checkpoint was removed while it was being read."""


@dataclass(frozen=True)
class FileRecord:
    size: int
    xxh3_128: str

    @staticmethod
    def of(content: bytes) -> "FileRecord":
        return FileRecord(len(content), checksum(content))

    def problem_with(self, path: Path) -> str | None:
        try:
            if (size := path.stat().st_size) != self.size:
                return f"{path} has {size:,} bytes instead of {self.size:,}"
            return None if file_checksum(path) == self.xxh3_128 else f"{path} does not match its checksum"
        except FileNotFoundError:
            return f"{path} is missing"
        except OSError as error:  # The file may be intact, so this is no reason to fall back to an older one.
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None


@dataclass(frozen=True)
class OptimizerRecord(FileRecord):
    parameters: list[str]


@dataclass(frozen=True)
class Manifest:
    name: str
    step: int
    reason: Reason
    files: dict[str, FileRecord]
    optimizer_files: dict[str, OptimizerRecord] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        content = {"format_version": FORMAT_VERSION} | asdict(self)
        return json_bytes(content | {"xxh3_128": own_checksum(content)})


def own_checksum(content: dict) -> str:
    return checksum(json.dumps(content, sort_keys=True).encode())


_MANIFEST = TypeAdapter(Manifest)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    @staticmethod
    def read(folder: Path) -> "Checkpoint | None":
        """Return None if there is no `.success` file, since the save never completed."""
        if (marker := marker_in(folder)) is None:
            return None
        try:
            stored = read_bytes(marker)
        except InputError:
            if marker_in(folder):
                raise  # A file that cannot be read just now is not damaged.
            return None
        try:
            content = json_object(stored, marker)
        except InputError as error:
            raise DamagedError(str(error).rstrip(".")) from None
        version, own = content.get("format_version"), content.pop("xxh3_128", None)
        # A later format may use another checksum. If ours matches under a known version, only that number is damaged.
        is_later = isinstance(version, int) and version > FORMAT_VERSION
        known = range(1, FORMAT_VERSION + 1)
        if is_later and all(own != own_checksum(content | {"format_version": number}) for number in known):
            raise InputError(
                f"{folder} has checkpoint format {version}, and this version of llmtrain reads formats up to "
                f"{FORMAT_VERSION}. Upgrade llmtrain."
            )
        if own != own_checksum(content):
            raise DamagedError(f"{marker} does not match its own checksum")
        return Checkpoint(folder, _MANIFEST.validate_python(content))

    @property
    def step(self) -> int:
        return self.manifest.step

    def file(self, ending: str) -> Path:
        return self.folder / f"{self.manifest.name}-{self.step}{ending}"

    @property
    def weights_checksum(self) -> str:
        if self.is_in_parts:
            parts = [record for name, record in self.manifest.files.items() if name.endswith(PART_ENDING)]
            return checksum("".join(record.xxh3_128 for record in parts).encode())
        return self.manifest.files[self.file(".pt").name].xxh3_128

    @property
    def is_in_parts(self) -> bool:
        return self.file(INDEX_ENDING).name in self.manifest.files

    @property
    def model_files(self) -> dict[Path, FileRecord]:
        return {self.folder / name: record for name, record in self.manifest.files.items()}

    @property
    def optimizer_files(self) -> dict[Path, OptimizerRecord]:
        """The `.opt` files beside the folder. If the folder was moved aside, they have the same `_bak_` suffix."""
        folder = self.folder.resolve() if self.folder.is_symlink() or self.folder.name in ("", "..") else self.folder
        mark = found.group() if (found := _BACKUP.search(folder.name)) else ""
        records = self.manifest.optimizer_files.items()
        return {folder.parent / f"{name.removesuffix('.opt')}{mark}.opt": record for name, record in records}

    @property
    def has_optimizer(self) -> bool:
        return bool(self.optimizer_files) and all(path.is_file() for path in self.optimizer_files)

    def damage_among(self, records: Mapping[Path, FileRecord]) -> str | None:
        """Verify these files of the checkpoint, and describe the first problem."""
        of_optimizer = not records.keys().isdisjoint(self.optimizer_files)
        with self.being_read(of_optimizer=of_optimizer):
            damage = next(filter(None, (record.problem_with(path) for path, record in records.items())), None)
        if damage:
            self.confirm_presence(of_optimizer=of_optimizer)
        return damage

    def confirm_presence(self, *, of_optimizer: bool = False) -> None:
        """Raise `RemovedError` if a live run has removed the checkpoint, or its optimizer state."""
        if marker_in(self.folder) is None:
            what, key = str(self.folder), "keep"
        elif of_optimizer and not self.has_optimizer:
            what, key = f"The optimizer state of {self.folder}", "keep_optimizer"
        else:
            return
        raise RemovedError(
            f"{what} was removed while it was being read. A live run keeps only its newest checkpoints "
            f"(checkpoint.{key}) and its checkpoint.milestones. Try again with the newest, or name a milestone."
        ) from None

    @contextmanager
    def being_read(self, *, of_optimizer: bool = False) -> Iterator[None]:
        """If the block fails because the checkpoint was removed, raise `RemovedError` instead."""
        try:
            yield
        except (InputError, OSError):
            self.confirm_presence(of_optimizer=of_optimizer)
            raise


def marker_in(folder: Path) -> Path | None:
    return next(iter(safe_glob(folder, "*.success")), None)


def folder_name(job_id: str, step: int) -> str:
    return f"job_{job_id}_ckpt_{step}"


def optimizer_file_name(name: str, step: int, rank: int) -> str:
    return f"{name}-{step}.rank-{rank}.opt"


def step_of(path: Path) -> int | None:
    """The step in the name of a checkpoint's folder or `.opt` file; None for any other name."""
    found = FOLDER.fullmatch(path.name) or OPTIMIZER_FILE.fullmatch(path.name)
    return int(found["step"]) if found else None


def checkpoint_folders(run_dir: Path) -> list[Path]:
    """List the checkpoint folders, complete or not, with the highest step first."""
    folders = [path for path in run_dir.glob("job_*_ckpt_*") if FOLDER.fullmatch(path.name) and path.is_dir()]
    return sorted(folders, key=lambda folder: (step_of(folder), folder.name), reverse=True)
