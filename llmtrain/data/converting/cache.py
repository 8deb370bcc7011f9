"""Text is tokenised once, into binidx files that are named by content, tokenizer and options."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock

from llmtrain.console import format_bytes
from llmtrain.data import embedded
from llmtrain.data.binidx import BinIdx, Part
from llmtrain.data.binidx_writer import beside
from llmtrain.data.converting.converter import Converter, job_checksum, refuse_without_room, text_bytes, token_bytes
from llmtrain.data.converting.encoders import Encoder
from llmtrain.data.paths import SourceFiles
from llmtrain.data.readers.inputs import HubFile, InputFile, ending, size_of, stamp_of, unreadable
from llmtrain.data.sidecar import SKIPPED_ENDING, Sidecar, warn_of_changes
from llmtrain.errors import InputError, first_line
from llmtrain.files import checksum, file_checksum
from llmtrain.placement import Placement

# Small files share a shard up to this size. A changed file then costs little, and so do very many files.
_SHARD_BYTES = 1 << 26


class TokenCache:
    def __init__(self, encoder: Encoder) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "llmtrain"
        self._folder = Path(encoder.config.cache_dir or default).expanduser()
        self._encoder = encoder

    def shards(self, source: SourceFiles) -> list[tuple[BinIdx, Sidecar]]:
        """The source's tokens. Only what is not yet cached is tokenised."""
        try:
            (self._folder / "checksums").mkdir(parents=True, exist_ok=True)
            groups = list(_grouped(source.files))
            # Hashing a huge input takes long too. Skip it where the cache is too small to hold the tokens.
            unknown = self._missing(groups, may_hash=False)
            if token_bytes(self._encoder, unknown) > 4 * sum(
                file.stat().st_size for file in self._folder.glob("*.bin")
            ):
                self._refuse_too_much(source, unknown)
            self._refuse_too_much(source, missing := self._missing(groups))
            with closing(Converter(self._encoder, source.name, missing)) as converter:
                shards = [self._shard(group, converter) for group in groups or [[]]]
        except OSError as error:
            raise InputError(
                f"Cannot write the token cache in {self._folder}: {first_line(error)}. "
                "Set data.cache_dir to a writable folder with room."
            ) from None
        logs = [shard.bin_path.with_suffix(SKIPPED_ENDING) for shard, sidecar in shards if "skipped" in sidecar.counts]
        warn_of_changes([sidecar for _, sidecar in shards], logs)
        return shards

    def _missing(self, groups: list[list[InputFile]], *, may_hash: bool = True) -> list[InputFile]:
        return [file for group in groups if not _cached(self._prefix(group, may_hash=may_hash)) for file in group]

    def _refuse_too_much(self, source: SourceFiles, missing: list[InputFile]) -> None:
        config, ranks = self._encoder.config, Placement.from_environment().world_size
        if ranks > 1 and config.format != "sft" and 0 < config.tokenize_limit_gb * 1e9 < text_bytes(missing):
            raise InputError(
                f"{source.name} has {format_bytes(sum(map(size_of, missing)))} to tokenise, while {ranks} devices "
                f"would wait. Run this on many cores, and train with data=binidx data.path=prepared/data:\n"
                f"  {self._prepare_command(source)}\n"
                "To tokenise here regardless, set data.tokenize_limit_gb=0."
            )
        refuse_without_room(self._encoder, missing, self._folder, "set data.cache_dir to a larger disk")

    def _prepare_command(self, source: SourceFiles) -> str:
        config = self._encoder.config
        kind = self._encoder.tokenizer.kind
        tokenizer = config.tokenizer or (kind if kind in ("bytes", "rwkv_world") else "THE_MODELS_FOLDER")
        words = ["llmtrain", "prepare", source.name, "--tokenizer", tokenizer]
        for key in ("eod_token", "subset", "split", *self._encoder.options):
            if (value := getattr(config, key)) != getattr(type(config), key) or (key, config.format) == ("split", "hf"):
                words += [f"--{key.replace('_', '-')}", *([] if value is True else [value])]
        return shlex.join([*words, "--output", "prepared/data"])

    def _shard(self, files: list[InputFile], converter: Converter) -> tuple[BinIdx, Sidecar]:
        prefix = self._prefix(files)
        if not (sidecar := _cached(prefix)):
            # Ranks and jobs that share the cache wait here for whichever came first, however long it takes.
            with FileLock(beside(prefix, ".lock")):
                sidecar = _cached(prefix) or converter.convert(files or [None], prefix, prefix.name)
        names = list(map(str, files)) or [embedded.NAME]
        parts = [
            Part(name, source.documents, source.left_out) for name, source in zip(names, sidecar.sources, strict=True)
        ]
        return BinIdx(prefix, parts), sidecar

    def _prefix(self, files: list[InputFile], *, may_hash: bool = True) -> Path:
        content = [(self._content_checksum(file, may_hash), ending(file)) for file in files]
        return self._folder / job_checksum(self._encoder, content or checksum("\0".join(embedded.documents()).encode()))

    def _content_checksum(self, file: InputFile, may_hash: bool) -> str:
        """A file is read again only when its size or time has changed."""
        if isinstance(file, HubFile):
            return file.address
        memo = self._folder / "checksums" / checksum(os.fsencode(file.resolve()))
        stamp = "{} {} ".format(*stamp_of(file)[1:])
        with suppress(OSError, ValueError):
            if (known := memo.read_text("ascii")).startswith(stamp) and known.endswith("\n"):
                return known.split()[2]
        if not may_hash:
            return "unknown"
        try:
            digest = file_checksum(file)
        except OSError as error:
            raise unreadable(file, error) from None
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


def _cached(prefix: Path) -> Sidecar | None:
    with suppress(InputError):  # Not there, or damaged: it is made again.
        return Sidecar.of(BinIdx(prefix))
    return None
