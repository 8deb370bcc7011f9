"""Small answers that are slow to find, kept in the cache folder."""

import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from llmtrain.config.schema import DataConfig
from llmtrain.storage.files import cache_folder, checksum, write_atomically


class Memo:
    def __init__(self, config: DataConfig, *question: object) -> None:
        folder = Path(config.cache_dir or cache_folder()).expanduser() / "memos"
        self._path = folder / checksum(json.dumps(question).encode())

    def read(self) -> Any:
        with suppress(OSError, ValueError):
            return json.loads(self._path.read_bytes())
        return None

    def write(self, answer: Any) -> None:
        with suppress(OSError):  # A cache that someone else filled may be read-only.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, json.dumps(answer).encode())

    def get(self, find: Callable[[], Any]) -> Any:
        """Of the processes that share the cache, one calls `find`, and the others wait for it."""
        with ExitStack() as stack:
            if self.read() is None:
                with suppress(OSError):
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(FileLock(self._path.with_suffix(".lock")))
            if (answer := self.read()) is None:
                self.write(answer := find())
            return answer
