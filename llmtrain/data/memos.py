"""Results that are slow to compute, kept as small JSON files in the cache folder."""

import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from llmtrain.config.data import DataConfig
from llmtrain.storage.files import cache_folder, checksum, write_atomically


class Memo:
    def __init__(self, config: DataConfig, *key: object) -> None:
        folder = Path(config.cache_dir or cache_folder()).expanduser() / "memos"
        self._path = folder / checksum(json.dumps(key).encode())

    def read(self) -> Any:
        with suppress(OSError, ValueError):
            return json.loads(self._path.read_bytes())
        return None

    def write(self, value: Any) -> None:
        with suppress(OSError):  # A cache that someone else filled may be read-only.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, json.dumps(value).encode())

    def get(self, compute: Callable[[], Any]) -> Any:
        """Return the stored value. If there is none, one process computes it and the others wait for it."""
        with ExitStack() as stack:
            if self.read() is None:
                with suppress(OSError):
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(FileLock(self._path.with_suffix(".lock")))
            if (value := self.read()) is None:
                self.write(value := compute())
            return value
