"""File helpers. Atomic writes leave either the old file or the new one after a kill or a power cut."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import xxhash

from llmtrain.errors import Failure, InputError, first_line

new_checksum = xxhash.xxh3_128
checksum = xxhash.xxh3_128_hexdigest


@contextmanager
def reporting_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.") from None


@contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(f"Cannot write {path}: {first_line(error)}. Make room, and run the same command again.") from None


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "llmtrain").expanduser()


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.tmp")


def write_synced(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, content: bytes) -> None:
    write_synced(temporary_name(path), content)
    temporary_name(path).replace(path)
    sync_folder(path.parent)


@contextmanager
def creating(out: Path) -> Iterator[Path]:
    """Yield a scratch path, and rename the file or folder that is written there to `out`, which must be new."""

    def remove_scratch() -> None:
        if scratch.is_file():
            scratch.unlink()
        shutil.rmtree(scratch, ignore_errors=True)

    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} already exists. Remove it, or choose another name.")
    scratch = temporary_name(out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        remove_scratch()  # A killed process may have left one.
        yield scratch
        scratch.rename(out)
        sync_folder(out.parent)
    except OSError as error:
        kind = Failure if scratch.exists() else InputError
        raise kind(f"Cannot write {out}: {first_line(error)}. Choose a writable place with free space.") from None
    finally:
        remove_scratch()


def sync_folder(folder: Path) -> None:
    """Make the renames in `folder` durable, on file systems that can."""
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)


def safe_glob(folder: Path, pattern: str) -> list[Path]:
    """Return the entries that match. `Path.glob` alone fails if another process removes a folder meanwhile."""
    with suppress(FileNotFoundError):
        return list(folder.glob(pattern))
    return []


def size_or_zero(file: Path) -> int:
    with suppress(FileNotFoundError):
        return file.stat().st_size
    return 0


def backup_name(path: Path, suffix: str = "") -> Path:
    """Return an unused `{stem}_bak_{YYYYmmddHHMMSS}{suffix}` beside `path`."""
    stem, moment = path.name.removesuffix(suffix), datetime.now()
    while (backup := path.with_name(f"{stem}_bak_{moment:%Y%m%d%H%M%S}{suffix}")).exists():
        moment += timedelta(seconds=1)
    return backup


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, new_checksum).hexdigest()  # type: ignore[type-var]


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def read_bytes(path: Path) -> bytes:
    with reporting_read_errors(path):
        return path.read_bytes()


def read_json_object(path: Path) -> dict[str, Any]:
    return json_object(read_bytes(path), path)


def json_object(stored: bytes, path: Path) -> dict[str, Any]:
    try:
        content = json.loads(stored)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object, not a {type(content).__name__}.")
    return content
