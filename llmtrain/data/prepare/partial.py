"""A binidx pair while it is written, with a progress file that records how much of it is safely on the disk."""

import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from llmtrain.data.binidx.sidecar import ENDING, SKIPPED_ENDING, Sidecar, SourceRecord
from llmtrain.data.binidx.writer import BinIdxWriter, open_to_append, with_ending
from llmtrain.data.prepare.encoders import Encoded
from llmtrain.data.readers.documents import IGNORED, MAX_IGNORED_FIELDS
from llmtrain.errors import InputError
from llmtrain.storage.files import checksum, read_json_object, temporary_name, write_atomically
from llmtrain.system.console import format_count, progress_logger

Stamp = tuple[str, int, int]


def progress_path(prefix: Path) -> Path:
    return temporary_name(with_ending(prefix, ".progress"))


class PartialOutput:
    def __init__(self, prefix: Path, fresh: Sidecar, stamps: Sequence[Stamp], settings: str, id_limit: int) -> None:
        """Resume earlier work with the same `settings` on the same files. If the last file changed, redo that one."""
        self._prefix, self._stamps, self._settings = prefix, stamps, settings
        self._progress_path, self._log_path = progress_path(prefix), temporary_name(with_ending(prefix, SKIPPED_ENDING))
        self.sidecar = fresh
        self.chunks_of_last_source = logged = 0
        self._before_last_source: dict[str, Any] = {}
        if self._progress_path.exists():
            with suppress(InputError, KeyError, IndexError):
                logged = self._restore(read_json_object(self._progress_path))
            if self.sidecar is fresh:
                self._progress_path.unlink()
        self._writer = BinIdxWriter(prefix, id_limit, self.sidecar.tokens, self.sidecar.documents)
        if not self._writer.is_resumed:
            self.sidecar, self.chunks_of_last_source, logged = fresh, 0, 0
        self._log = open_to_append(self._log_path, logged)
        self._next_save = time.monotonic() + 0.5
        if self.sidecar.documents:
            progress_logger.info(f"Resuming after the {format_count(self.sidecar.documents, 'document')} already done.")
        if self._progress_path.exists():
            self.save_progress()  # The files were just truncated, and the progress file must not claim more.

    def _restore(self, progress: dict[str, Any]) -> int:
        """Restore the state in a progress file, and return the length of the log of skipped records."""
        earlier = Sidecar.from_plain(progress, self._progress_path)
        *finished, last = earlier.sources
        is_reusable = self.sidecar.options["skip_bad"] or "skipped" not in earlier.counts
        if not (is_reusable and self._log_path.exists() and progress["finished"] == self._identity(len(finished))):
            progress_logger.info("The unfinished work was on other files or options, so tokenising starts again.")
            return 0
        earlier.job, earlier.options, earlier.whole = self.sidecar.job, self.sidecar.options, self.sidecar.whole
        self._before_last_source, chunks, logged = progress["before_last"], progress["chunks"], progress["logged"]
        if progress["begun"] != self._identity(len(earlier.sources)):
            earlier.documents, earlier.tokens = earlier.documents - last.documents, earlier.tokens - last.tokens
            earlier.sources[-1] = SourceRecord(self._stamps[len(finished)][0])
            before = self._before_last_source
            earlier.counts, earlier.firsts, logged, chunks = before["counts"], before["firsts"], before["logged"], 0
        self.sidecar, self.chunks_of_last_source = earlier, chunks
        return logged

    def _identity(self, sources: int) -> str:
        return checksum(json.dumps([self._settings, self._stamps[:sources]]).encode())

    def append(self, source_number: int, encoded: Encoded) -> None:
        sidecar, notes = self.sidecar, encoded.notes
        if source_number >= len(sidecar.sources):
            self._before_last_source = {"counts": sidecar.counts, "firsts": sidecar.firsts, "logged": self._log.tell()}
            self._begin_sources(source_number + 1)
            self.chunks_of_last_source = 0
        self._writer.append(encoded.ids, encoded.lengths)
        self._log.writelines(f"{line}\n".encode(errors="backslashreplace") for line in notes.skipped)
        self.chunks_of_last_source += 1
        source = sidecar.sources[-1]
        source.left_out += [source.documents + len(source.left_out) + number for number in notes.left_out]
        for total in (sidecar, source):
            total.documents += len(encoded.lengths)
            total.tokens += len(encoded.ids)
        # Records may use anything as a key, and the sidecar must stay small.
        is_full = len(sidecar.counts) >= MAX_IGNORED_FIELDS
        kept = [what for what in notes.counts if not (is_full and what.startswith(IGNORED))]
        sidecar.counts = sidecar.counts | {what: sidecar.counts.get(what, 0) + notes.counts[what] for what in kept}
        sidecar.firsts = {what: notes.firsts[what] for what in kept if what in notes.firsts} | sidecar.firsts
        if (start := time.monotonic()) > self._next_save:
            self.save_progress()
            self._next_save = start + max(30 * (time.monotonic() - start), 0.5)

    def _begin_sources(self, count: int) -> None:
        self.sidecar.sources += [SourceRecord(name) for name, *_ in self._stamps[len(self.sidecar.sources) : count]]

    def save_progress(self) -> None:
        self._writer.sync()
        self._log.flush()
        begun = len(self.sidecar.sources)
        progress = self.sidecar.to_bytes(
            finished=self._identity(begun - 1),
            begun=self._identity(begun),
            chunks=self.chunks_of_last_source,
            logged=os.fstat(self._log.fileno()).st_size,
            before_last=self._before_last_source,
        )
        write_atomically(self._progress_path, progress)

    def finish(self) -> Sidecar:
        self.save_progress()
        self._begin_sources(len(self._stamps))
        for stale in (ENDING, SKIPPED_ENDING):
            with_ending(self._prefix, stale).unlink(missing_ok=True)
        self._writer.finish()
        if "skipped" in self.sidecar.counts:
            self._log_path.replace(with_ending(self._prefix, SKIPPED_ENDING))
        write_atomically(with_ending(self._prefix, ENDING), self.sidecar.to_bytes())
        self._progress_path.unlink()
        return self.sidecar

    def close(self) -> None:
        with suppress(OSError), self._log:  # A failure to write has been raised already.
            self._writer.close()
        if not self._progress_path.exists():
            self._writer.discard()
            self._log_path.unlink(missing_ok=True)
