"""From text files to one binidx pair and its sidecar: on every core, in constant memory, and resumable.

Both `llmtrain prepare` and training's token cache are this.
"""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from llmtrain.console import counted, format_bytes, write
from llmtrain.data import embedded
from llmtrain.data.binidx_writer import BinIdxWriter, beside, reopened, storage_type
from llmtrain.data.chunks import Chunk, read_chunks
from llmtrain.data.encoders import Encoded, Encoder
from llmtrain.data.inputs import InputFile, ending, size_of, stamp_of
from llmtrain.data.sidecar import ENDING, Sidecar, SourceRecord, TokenizerRecord
from llmtrain.data.workers import Workers
from llmtrain.errors import InputError
from llmtrain.files import checksum, read_json_object, temporary_name, write_atomically
from llmtrain.machine import usable_cores

SKIPPED_ENDING = ".skipped.log"
# Raise this when the same text and tokenizer come to give other ids, or other chunks.
_VERSION = 2
_BYTES_A_WORKER = 1 << 21  # Less is tokenised before another process has started.


def job_checksum(encoder: Encoder, inputs: object) -> str:
    return checksum(json.dumps([_VERSION, encoder.tokenizer.fingerprint, encoder.options, inputs]).encode())


def text_bytes(files: Sequence[InputFile]) -> int:
    """A low estimate of how much text the files hold."""
    is_packed = (not file.name.lower().endswith(ending(file)) or ending(file) == ".parquet" for file in files)
    return sum(size_of(file) * (2 if packed else 1) for file, packed in zip(files, is_packed, strict=True))


def refuse_without_room(encoder: Encoder, files: Sequence[InputFile], folder: Path, remedy: str) -> None:
    tokens = text_bytes(files) // (1 if encoder.tokenizer.vocab_size < 1024 else 4)
    needed, free = tokens * storage_type(encoder.id_limit).itemsize, shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"The tokens of {counted(len(files), 'file')} need about {format_bytes(needed)}, and {folder} has "
            f"{format_bytes(free)} free. Make room, or {remedy}."
        )


class Converter:
    def __init__(self, encoder: Encoder, name: str, files: Sequence[InputFile]) -> None:
        """`files` are all that it will be asked for, and `name` is what the user calls them."""
        self._encoder, self._progress = encoder, _Progress(name, files)
        useful = min(usable_cores(), text_bytes(files) // _BYTES_A_WORKER)
        self._workers = Workers(encoder, encoder.config.workers or (useful if useful > 1 else 0))

    def close(self) -> None:
        self._workers.close()
        self._progress.close()

    def convert(
        self, files: Sequence[InputFile | None], prefix: Path, job: str, *, may_be_empty: bool = True
    ) -> Sidecar:
        """None stands for the embedded corpus. An interrupted call with the same `job` is taken up where it was."""
        fresh = Sidecar(job, self._tokenizer_record, self._encoder.options)
        with closing(_Output(prefix, fresh, self._encoder.id_limit)) as output:
            if output.sidecar.documents:
                write(f"Going on after the {counted(output.sidecar.documents, 'document')} already done.", sys.stderr)
            names = [stamp_of(file)[0] if file else embedded.NAME for file in files]
            chunks = self._chunks(files, len(output.sidecar.sources), output.chunks_of_last_source)
            for number, encoded in self._workers.map(chunks):
                output.append(names[: number + 1] if number >= len(output.sidecar.sources) else [], encoded)
            if not (output.sidecar.documents or may_be_empty):
                reason = output.sidecar.firsts.get("skipped", "Check the inputs.")
                raise InputError(f"No document could be read from {counted(len(files), 'file')}. {reason}")
            return output.finish(names)

    @cached_property
    def _tokenizer_record(self) -> TokenizerRecord:
        return TokenizerRecord.of(self._encoder.tokenizer, self._encoder.config.tokenizer or "")

    def _chunks(self, files: Sequence[InputFile | None], begun: int, done: int) -> Iterator[tuple[int, Chunk]]:
        """Each with its file's number. Of the `begun` files, all are finished but the last, which has `done` chunks."""
        encoder = self._encoder
        for number, file in enumerate(files):
            if number < begun - 1:
                self._progress.advance(size_of(file) if file else 0)
                continue
            chunks = read_chunks(file, encoder.config, self._progress.advance) if file else encoder.embedded_chunks()
            yield from ((number, chunk) for chunk in islice(chunks, done if number < begun else 0, None))


class _Output:
    """The pair as it grows, and a note of how far it has surely reached the disk."""

    def __init__(self, prefix: Path, fresh: Sidecar, id_limit: int) -> None:
        self._prefix, self._note = prefix, temporary_name(beside(prefix, ".progress"))
        self._log_path = temporary_name(beside(prefix, SKIPPED_ENDING))
        self.sidecar, self.chunks_of_last_source, logged = fresh, 0, 0
        with suppress(InputError, KeyError):
            if (note := read_json_object(self._note))["job"] == fresh.job and self._log_path.exists():
                earlier = Sidecar.from_plain(note, self._note)
                self.sidecar, self.chunks_of_last_source, logged = earlier, note["chunks"], note["logged"]
        if self.sidecar is fresh:
            self._note.unlink(missing_ok=True)
        self._writer = BinIdxWriter(prefix, id_limit, self.sidecar.tokens, self.sidecar.documents)
        if not self._writer.goes_on:
            self._note.unlink(missing_ok=True)
            self.sidecar, self.chunks_of_last_source, logged = fresh, 0, 0
        self._log = reopened(self._log_path, logged)
        self._next_note = time.monotonic() + 0.5

    def append(self, names: list[str], encoded: Encoded) -> None:
        """`names` are the sources so far, where this chunk begins a new one."""
        sidecar = self.sidecar
        self._writer.append(encoded.ids, encoded.lengths)
        self._log.writelines(f"{line}\n".encode(errors="backslashreplace") for line in encoded.notes.skipped)
        sidecar.sources += map(SourceRecord, names[len(sidecar.sources) :])
        self.chunks_of_last_source = 1 if names else self.chunks_of_last_source + 1
        for total in (sidecar, sidecar.sources[-1]):
            total.documents += len(encoded.lengths)
            total.tokens += len(encoded.ids)
        sidecar.counts |= {what: sidecar.counts.get(what, 0) + count for what, count in encoded.notes.counts.items()}
        sidecar.firsts = encoded.notes.firsts | sidecar.firsts
        if (start := time.monotonic()) > self._next_note:
            self._note_progress()
            self._next_note = start + max(30 * (time.monotonic() - start), 0.5)

    def _note_progress(self) -> None:
        self._writer.sync()
        self._log.flush()
        logged = os.fstat(self._log.fileno()).st_size
        write_atomically(self._note, self.sidecar.to_bytes(chunks=self.chunks_of_last_source, logged=logged))

    def finish(self, names: list[str]) -> Sidecar:
        self._note_progress()
        self.sidecar.sources += map(SourceRecord, names[len(self.sidecar.sources) :])
        for stale in (ENDING, SKIPPED_ENDING):
            beside(self._prefix, stale).unlink(missing_ok=True)
        self._writer.finish()
        if "skipped" in self.sidecar.counts:
            self._log_path.replace(beside(self._prefix, SKIPPED_ENDING))
        write_atomically(beside(self._prefix, ENDING), self.sidecar.to_bytes())
        self._note.unlink()
        return self.sidecar

    def close(self) -> None:
        with ExitStack() as stack, suppress(OSError):  # A failure to write has been raised already.
            stack.callback(self._discard_unless_noted)
            with self._log:
                self._writer.close()

    def _discard_unless_noted(self) -> None:
        if not self._note.exists():
            self._writer.discard()
            self._log_path.unlink(missing_ok=True)


class _Progress:
    """A bar on a terminal, else a line at each tenth. It appears only in the process that does the work."""

    def __init__(self, name: str, files: Sequence[InputFile]) -> None:
        self._total = sum(map(size_of, files))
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
