"""Converts text files to one binidx pair and its sidecar: on every core, in constant memory, and resumably."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from llmtrain.data.binidx.sidecar import Sidecar
from llmtrain.data.binidx.writer import storage_type
from llmtrain.data.prepare.encoders import ChunkEncoder
from llmtrain.data.prepare.partial import PartialOutput
from llmtrain.data.prepare.workers import Workers
from llmtrain.data.readers.chunks import Chunk, read_chunks
from llmtrain.data.readers.inputs import InputFile, ending, file_stamp, size_of
from llmtrain.data.sources import embedded
from llmtrain.errors import InputError
from llmtrain.storage.files import checksum
from llmtrain.system.console import format_bytes, format_count, progress_logger
from llmtrain.system.process import usable_cores

# Increase this when the same text and tokenizer start to give other ids, or other chunks.
VERSION = 3
_BYTES_PER_WORKER = 1 << 21  # Tokenising less than this is quicker than starting another process.


def job_checksum(encoder: ChunkEncoder, inputs: object, version: int = VERSION) -> str:
    return checksum(json.dumps([version, encoder.fingerprint, encoder.options, inputs]).encode())


def text_bytes(files: Sequence[InputFile]) -> int:
    """Return a low estimate of how many bytes of text the files hold."""
    is_packed = (not file.name.lower().endswith(ending(file)) or ending(file) == ".parquet" for file in files)
    return sum(size_of(file) * (2 if packed else 1) for file, packed in zip(files, is_packed, strict=True))


def token_bytes(encoder: ChunkEncoder, files: Sequence[InputFile]) -> int:
    """Return a low estimate of the disk space that the files' tokens need."""
    subword_bytes = 4 if encoder.tokenizer else 8  # Without a tokenizer, the files hold ids written out as text.
    bytes_per_token = 1 if encoder.id_limit < 2048 else subword_bytes
    return text_bytes(files) // bytes_per_token * storage_type(encoder.id_limit).itemsize


def check_disk_space(encoder: ChunkEncoder, files: Sequence[InputFile], folder: Path, remedy: str) -> None:
    needed, free = token_bytes(encoder, files), shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"The tokens of {format_count(len(files), 'file')} need about {format_bytes(needed)}, and {folder} has "
            f"{format_bytes(free)} free. Make room, or {remedy}."
        )


class Converter:
    def __init__(self, encoder: ChunkEncoder, name: str, files: Sequence[InputFile]) -> None:
        """`files` are all the files that `convert` will be given, and `name` is what the user calls them."""
        self._encoder, self._total, self._done = encoder, sum(map(size_of, files)), 0
        self._title = f"Tokenising {name} ({format_count(len(files), 'file')}, {format_bytes(self._total)})"
        self._bar: tqdm | None = None
        useful = min(usable_cores(), text_bytes(files) // _BYTES_PER_WORKER)
        self._workers = Workers(encoder, encoder.config.workers or (useful if useful > 1 else 0))

    def close(self) -> None:
        self._workers.close()
        if self._bar is not None:
            self._bar.close()

    def convert(
        self,
        files: Sequence[InputFile | None],
        prefix: Path,
        job: str,
        whole: str | None = None,
        *,
        may_be_empty: bool = True,
    ) -> Sidecar:
        """Tokenise `files` into `prefix`, resuming an interrupted call. A file of None is the embedded corpus."""
        encoder = self._encoder
        fresh = Sidecar(job, encoder.tokenizer_record, encoder.options, whole)
        stamps = [file_stamp(file) if file else (embedded.NAME, 0, 0) for file in files]
        # `skip_bad` is left out, so that a user who sets it after an error keeps the work done so far.
        settings = json.dumps([VERSION, encoder.fingerprint, encoder.options | {"skip_bad": None}])
        with closing(PartialOutput(prefix, fresh, stamps, settings, encoder.id_limit)) as output:
            chunks = self._chunks(files, len(output.sidecar.sources), output.chunks_of_last_source)
            labelled = (((number, chunk.name, chunk.ignored), chunk) for number, chunk in chunks)
            for (number, name, ignored), encoded in self._workers.map(labelled):
                encoded.notes.ignore(ignored, name)
                output.append(number, encoded)
            if not (output.sidecar.documents or may_be_empty):
                reason = output.sidecar.firsts.get("skipped", "Check the inputs.")
                raise InputError(f"No document could be read from {format_count(len(files), 'file')}. {reason}")
            return output.finish()

    def _chunks(self, files: Sequence[InputFile | None], begun: int, done: int) -> Iterator[tuple[int, Chunk]]:
        """Yield (file number, chunk). To resume, skip the first `begun - 1` files and `done` chunks of the next."""
        encoder, advance = self._encoder, self._advance
        end_token = encoder.tokenizer_record.eod_token if encoder.tokenizer_record else None
        for number, file in enumerate(files):
            if number < begun - 1:
                advance(size_of(file) if file else 0)
                continue
            chunks = read_chunks(file, encoder.config, advance, end_token) if file else embedded.chunks(encoder.config)
            yield from ((number, chunk) for chunk in islice(chunks, done if number < begun else 0, None))

    def _advance(self, size: int) -> None:
        """Show a bar on a terminal, or else log each tenth. It appears only in the process that tokenises."""
        if self._bar is None:
            progress_logger.info(self._title)
            self._bar = tqdm(total=self._total, unit="B", unit_scale=True, leave=False, disable=None)
        self._bar.update(size)
        before, self._done = self._done, self._done + size
        is_under_way = self._bar.disable and self._done < self._total
        if is_under_way and 10 * self._done // self._total > 10 * before // self._total:
            progress_logger.info(f"  {self._done / self._total:.0%}")
