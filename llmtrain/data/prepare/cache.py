"""The token cache: text is tokenised once, into binidx files that are named by content, tokenizer and options."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from llmtrain.data.binidx.reader import BinIdx, Part
from llmtrain.data.binidx.sidecar import SKIPPED_ENDING, TOKEN_IDS, Sidecar, warn_of_changed_records
from llmtrain.data.binidx.writer import with_ending
from llmtrain.data.prepare.converter import Converter, check_disk_space, job_checksum, text_bytes, token_bytes
from llmtrain.data.prepare.encoders import ChunkEncoder
from llmtrain.data.readers.inputs import HubFile, InputFile, ending, file_stamp, size_of
from llmtrain.data.sources import embedded
from llmtrain.data.sources.paths import SourceFiles
from llmtrain.errors import InputError, first_line
from llmtrain.storage.files import cache_folder, checksum, file_checksum, reporting_read_errors
from llmtrain.system.console import format_bytes
from llmtrain.system.rank_info import RankInfo

# Small files share a shard up to this size, so that a changed file is cheap to redo and many files make few shards.
_SHARD_BYTES = 1 << 26


class TokenCache:
    def __init__(self, encoder: ChunkEncoder) -> None:
        self._folder = Path(encoder.config.cache_dir or cache_folder()).expanduser()
        self._encoder = encoder

    def shards(self, source: SourceFiles) -> list[tuple[BinIdx, Sidecar]]:
        """Return the source's shards, first tokenising the files that are not cached yet."""
        self.check_uncached_size([source])
        groups = list(_grouped(source.files))
        with self._writing(), closing(Converter(self._encoder, source.name, self._missing(groups))) as converter:
            shards = [self._shard(group, converter) for group in groups or [[]]]
        logs = [shard.bin_path.with_suffix(SKIPPED_ENDING) for shard, sidecar in shards if "skipped" in sidecar.counts]
        warn_of_changed_records([sidecar for _, sidecar in shards], logs)
        return shards

    def check_uncached_size(self, sources: list[SourceFiles]) -> None:
        """Refuse uncached text if its tokens would not fit the disk, or if several devices would wait too long."""
        groups = [group for source in sources for group in _grouped(source.files)]
        with self._writing():
            # Hashing a huge input is slow too. If the cache is too small to hold its tokens, check without hashing.
            missing = self._missing(groups, may_hash=False)
            cached_bytes = sum(file.stat().st_size for file in self._folder.glob("*.bin"))
            if token_bytes(self._encoder, missing) > 4 * cached_bytes:
                self._refuse_if_too_large(sources, missing)
            self._refuse_if_too_large(sources, self._missing(groups))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            (self._folder / "checksums").mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write the token cache in {self._folder}: {first_line(error)}. "
                "Set data.cache_dir to a writable folder with room."
            ) from None

    def _missing(self, groups: list[list[InputFile]], *, may_hash: bool = True) -> list[InputFile]:
        missing = (group for group in groups if not Sidecar.if_usable(self._prefix(group, may_hash=may_hash)))
        return [file for group in missing for file in group]

    def _refuse_if_too_large(self, sources: list[SourceFiles], missing: list[InputFile]) -> None:
        config, ranks = self._encoder.config, RankInfo.from_environment().world_size
        if ranks > 1 and config.format != "sft" and 0 < config.tokenize_limit_gb * 1e9 < text_bytes(missing):
            outputs = [f"prepared/data{number if len(sources) > 1 else ''}" for number in range(len(sources))]
            commands = "".join(f"  {self._prepare_command(*pair)}\n" for pair in zip(sources, outputs, strict=True))
            raise InputError(
                f"There is {format_bytes(sum(map(size_of, missing)))} to tokenise, while {ranks} devices would wait. "
                f"Run this on many cores, and train on its output with data=binidx:\n{commands}"
                "To tokenise here regardless, set data.tokenize_limit_gb=0."
            )
        check_disk_space(self._encoder, missing, self._folder, "set data.cache_dir to a larger disk")

    def _prepare_command(self, source: SourceFiles, output: str) -> str:
        config = self._encoder.config
        kind = self._encoder.tokenizer.kind if self._encoder.tokenizer else ""
        tokenizer = config.tokenizer or (kind if kind in ("bytes", "rwkv_world") else "THE_MODELS_FOLDER")
        words = ["llmtrain", "prepare", source.name, "--tokenizer", tokenizer]
        words += ["--revision", config.revisions[source.name]] if source.name in config.revisions else []
        options = [key for key in self._encoder.options if key != TOKEN_IDS]
        for key in ("eod_token", "split_pattern", "subset", "split", *options):
            if (value := getattr(config, key)) != getattr(type(config), key) or (key, config.format) == ("split", "hf"):
                words.append(f"--{key.replace('_', '-')}")
                if value is not True:
                    words.append(value)
        return shlex.join([*words, "--output", output])

    def _shard(self, files: list[InputFile], converter: Converter) -> tuple[BinIdx, Sidecar]:
        prefix = self._prefix(files)
        if not (sidecar := Sidecar.if_usable(prefix)):
            # Ranks and jobs that share the cache wait here for whichever came first, however long it takes.
            with FileLock(with_ending(prefix, ".lock")):
                # NFS remembers that a name did not exist, until the folder is opened again. Tokenising a second time
                # would replace files that the first job has mapped into memory.
                os.scandir(self._folder).close()
                sidecar = Sidecar.if_usable(prefix) or converter.convert(files or [None], prefix, prefix.name)
        names = list(map(str, files)) or [embedded.NAME]
        parts = [Part(name, one.documents, one.left_out) for name, one in zip(names, sidecar.sources, strict=True)]
        return BinIdx(prefix, parts), sidecar

    def _prefix(self, files: list[InputFile], *, may_hash: bool = True) -> Path:
        content = [(self._content_checksum(file, may_hash), ending(file)) for file in files]
        return self._folder / job_checksum(self._encoder, content or checksum("\0".join(embedded.documents()).encode()))

    def _content_checksum(self, file: InputFile, may_hash: bool) -> str:
        """Return the checksum of a file's content. It is computed again only when the size or time has changed."""
        if isinstance(file, HubFile):
            return file.content
        memo = self._folder / "checksums" / checksum(os.fsencode(file.resolve()))
        stamp = "{} {} ".format(*file_stamp(file)[1:])
        with suppress(OSError, ValueError):
            if (known := memo.read_text("ascii")).startswith(stamp) and known.endswith("\n"):
                return known.split()[2]
        if not may_hash:
            return "unknown"
        with reporting_read_errors(file):
            digest = file_checksum(file)
        with suppress(OSError):  # A cache that someone else filled may be read-only.
            memo.write_text(f"{stamp}{digest}\n")
        return digest


def _grouped(files: Sequence[InputFile]) -> Iterator[list[InputFile]]:
    group: list[InputFile] = []
    size = 0
    for number, file in enumerate(files, start=1):
        group.append(file)
        size += size_of(file)
        if size >= _SHARD_BYTES or number == len(files):
            yield group
            group, size = [], 0
