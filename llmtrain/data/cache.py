"""Text is tokenised once, into binidx files that are named by content, tokenizer and options."""

import json
import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from llmtrain.console import counted, format_bytes, write
from llmtrain.data import embedded
from llmtrain.data.binidx import BinIdx, write_binidx
from llmtrain.data.documents import ending
from llmtrain.data.encoders import Encoder
from llmtrain.data.paths import SourceFiles
from llmtrain.errors import InputError, first_line
from llmtrain.files import checksum, file_checksum, json_bytes, read_json_object, write_atomically

# Raise this when the same text and tokenizer come to give other ids.
_VERSION = 1


class TokenCache:
    def __init__(self, folder: str | None, encoder: Encoder) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "llmtrain"
        self._folder = Path(folder or default).expanduser()
        self._encoder = encoder

    def shards(self, source: SourceFiles) -> list[BinIdx]:
        """The source's tokens, one shard a file; only what is not yet cached is tokenised."""
        try:
            (self._folder / "checksums").mkdir(parents=True, exist_ok=True)
            if not source.files:
                return [self._shard(self._prefix(checksum("\0".join(embedded.documents()).encode())), None, int)]
            prefixes = {file: self._prefix(self._content_checksum(file), ending(file)) for file in source.files}
            missing = [file for file, prefix in prefixes.items() if not _is_cached(prefix)]
            with closing(_Progress(source.name, missing)) as progress:
                return [self._shard(prefix, file, progress.advance) for file, prefix in prefixes.items()]
        except OSError as error:
            raise InputError(
                f"Cannot write the token cache in {self._folder}: {first_line(error)}. "
                "Set data.cache_dir to a writable folder with room."
            ) from None

    def counts(self, shards: list[BinIdx]) -> Counter[str]:
        """What the encoder counted when it made these shards."""
        return sum((Counter(read_json_object(shard.bin_path.with_suffix(".json"))) for shard in shards), Counter())

    def _shard(self, prefix: Path, file: Path | None, advance: Callable[[int], object]) -> BinIdx:
        if not _is_cached(prefix):
            # Ranks and jobs that share the cache wait here for whichever came first, however long it takes.
            with FileLock(f"{prefix}.lock"):
                if not _is_cached(prefix):
                    counts: Counter[str] = Counter()
                    write_binidx(prefix, self._encoder.encode(file, advance, counts), self._encoder.id_limit)
                    write_atomically(prefix.with_suffix(".json"), json_bytes(counts))
        return BinIdx(prefix, str(file or embedded.NAME))

    def _prefix(self, *content: str) -> Path:
        return self._folder / checksum(json.dumps([_VERSION, *self._encoder.key, *content]).encode())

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


def _is_cached(prefix: Path) -> bool:
    try:
        BinIdx(prefix)
        read_json_object(prefix.with_suffix(".json"))
    except InputError:  # Not there, or damaged: it is made again.
        return False
    return True


class _Progress:
    """A bar on a terminal, else a line at each tenth. It appears only in the process that does the work."""

    def __init__(self, name: str, files: list[Path]) -> None:
        self._total = sum(file.stat().st_size for file in files)
        self._title = f"Tokenising {name} ({counted(len(files), 'file')}, {format_bytes(self._total)})"
        self._done = 0
        self._bar: tqdm | None = None

    def close(self) -> None:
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
