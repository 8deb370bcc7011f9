"""Text is tokenised once, into binidx files that are named by content, tokenizer and options."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from llmtrain.config.schema import DataConfig
from llmtrain.console import counted, format_bytes, write
from llmtrain.data import embedded
from llmtrain.data.binidx import BinIdx, write_binidx
from llmtrain.data.documents import ending, read_documents
from llmtrain.data.paths import SourceFiles
from llmtrain.data.tokenizers import Tokenizer
from llmtrain.errors import InputError, first_line
from llmtrain.files import checksum, file_checksum

# Raise this when the same text and tokenizer come to give other ids.
_VERSION = 1
_BATCH_CHARACTERS = 1 << 22


class TokenCache:
    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "llmtrain"
        self._folder = Path(config.cache_dir or default).expanduser()
        self._config = config
        self._tokenizer = tokenizer

    def shards(self, source: SourceFiles) -> list[BinIdx]:
        """The source's tokens, one shard a file; only what is not yet cached is tokenised."""
        try:
            (self._folder / "checksums").mkdir(parents=True, exist_ok=True)
            return self._file_shards(source) if source.files else [self._embedded_shard()]
        except OSError as error:
            raise InputError(
                f"Cannot write the token cache in {self._folder}: {first_line(error)}. "
                "Set data.cache_dir to a writable folder with room."
            ) from None

    def _embedded_shard(self) -> BinIdx:
        texts = embedded.embedded_documents()
        return self._shard([checksum("\0".join(texts).encode())], embedded.NAME, lambda: texts)

    def _file_shards(self, source: SourceFiles) -> list[BinIdx]:
        options = (self._config.text_field, self._config.encoding)
        keys = [[self._content_checksum(file), ending(file), *options] for file in source.files]
        missing = [file for file, key in zip(source.files, keys, strict=True) if self._open(key, str(file)) is None]
        with _Progress(source.name, missing).shown() as progress:
            return [
                self._shard(key, str(file), partial(read_documents, file, *options, progress.advance))
                for file, key in zip(source.files, keys, strict=True)
            ]

    def _shard(self, key: list, origin: str, read: Callable[[], Iterable[str]]) -> BinIdx:
        # Ranks and jobs that share the cache wait here for whichever came first, however long it takes.
        if self._open(key, origin) is None:
            with FileLock(f"{self._prefix(key)}.lock"):
                if self._open(key, origin) is None:
                    write_binidx(self._prefix(key), self._encode(read()), self._tokenizer.vocab_size)
        return BinIdx(self._prefix(key), origin)

    def _open(self, key: list, origin: str) -> BinIdx | None:
        with suppress(InputError):  # Not there, or damaged: it is made again.
            return BinIdx(self._prefix(key), origin)
        return None

    def _prefix(self, key: list) -> Path:
        return self._folder / checksum(json.dumps([_VERSION, self._tokenizer.fingerprint, *key]).encode())

    def _encode(self, texts: Iterable[str]) -> Iterator[np.ndarray]:
        for batch in _batched(texts):
            for ids in self._tokenizer.encode_batch(batch):
                yield np.append(np.asarray(ids, dtype=np.int64), self._tokenizer.eod_id)

    def _content_checksum(self, file: Path) -> str:
        """A file is read again only when its size or time has changed."""
        memo = self._folder / "checksums" / checksum(os.fsencode(file.resolve()))
        try:
            status = file.stat()
            stamp = f"{status.st_size} {status.st_mtime_ns} "
            with suppress(OSError, ValueError):
                if (known := memo.read_text("ascii")).startswith(stamp) and known.endswith("\n"):
                    return known.split()[2]
            digest = file_checksum(file)
        except OSError as error:
            raise InputError(f"Cannot read {file}: {first_line(error)}.") from None
        with suppress(OSError):  # A cache that someone else filled may be read-only.
            memo.write_text(f"{stamp}{digest}\n")
        return digest


def _batched(texts: Iterable[str]) -> Iterator[Sequence[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text) + 1
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class _Progress:
    """A bar on a terminal, else a line at each tenth. It appears only in the process that does the work."""

    def __init__(self, name: str, files: list[Path]) -> None:
        self._total = sum(file.stat().st_size for file in files)
        self._title = f"Tokenising {name} ({counted(len(files), 'file')}, {format_bytes(self._total)})"
        self._done = 0
        self._bar: tqdm | None = None

    @contextmanager
    def shown(self) -> Iterator["_Progress"]:
        try:
            yield self
        finally:
            if self._bar is not None:
                self._bar.close()

    def advance(self, size: int) -> None:
        if self._bar is None:
            write(self._title, sys.stderr)
            self._bar = tqdm(total=self._total, unit="B", unit_scale=True, leave=False, disable=None)
        self._bar.update(size)
        before, self._done = self._done, self._done + size
        if (
            self._bar.disable
            and self._done < self._total
            and 10 * self._done // self._total > 10 * before // self._total
        ):
            write(f"  {self._done / self._total:.0%}", sys.stderr)
