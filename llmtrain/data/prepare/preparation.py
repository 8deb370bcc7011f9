"""Prepares a corpus ahead of training: which files each task takes, and which outputs it may replace."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import accumulate
from pathlib import Path

from filelock import FileLock, Timeout

from llmtrain.data.binidx.sidecar import ENDING, Sidecar
from llmtrain.data.binidx.writer import with_ending
from llmtrain.data.prepare.converter import VERSION, Converter, check_disk_space, job_checksum
from llmtrain.data.prepare.encoders import ChunkEncoder
from llmtrain.data.prepare.partial import progress_path
from llmtrain.data.readers.inputs import InputFile, file_stamp, size_of
from llmtrain.errors import Failure, InputError, first_line
from llmtrain.storage.files import temporary_name
from llmtrain.system.console import logger


def _files_of_task(files: Sequence[InputFile], task: int, tasks: int) -> list[InputFile]:
    """Return a task's consecutive files, about an equal share of the bytes. The tasks' outputs join up in order."""
    sizes = [size_of(file) + 1 for file in files]
    total = sum(sizes)
    middles = (2 * end - size for end, size in zip(accumulate(sizes), sizes, strict=True))
    return [file for file, middle in zip(files, middles, strict=True) if middle * tasks // (2 * total) == task]


def prepare(
    encoder: ChunkEncoder,
    name: str,
    files: Sequence[InputFile],
    prefix: Path,
    shard: tuple[int, int] | None,
    *,
    overwrite: bool,
) -> tuple[Sidecar, bool]:
    """Tokenise `files` into `prefix`. Return the pair's sidecar, and whether there was any work to do."""
    listing = [(file.name, size_of(file)) for file in files]
    files = _files_of_task(files, *shard) if shard else files
    stamps = [file_stamp(file) for file in files]

    def checksums(version: int) -> tuple[str, str | None]:
        whole = job_checksum(encoder, listing, version) if shard else None
        return job_checksum(encoder, [stamps, whole], version), whole

    (job, whole), lock = checksums(VERSION), temporary_name(with_ending(prefix, ".lock"))
    with ExitStack() as stack:
        try:
            prefix.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(lock, timeout=3))
            stack.callback(lock.unlink, missing_ok=True)
        except Timeout:
            raise InputError(f"Another process is preparing {prefix}. Wait for it, or use another --output.") from None
        except OSError as error:
            raise InputError(f"Cannot write to --output {prefix}: {first_line(error)}. Choose another.") from None

        earlier = Sidecar.if_usable(with_ending(prefix, ".bin"))
        if earlier and not overwrite and earlier.job in (checksums(older)[0] for older in range(VERSION + 1)):
            if earlier.job != job:  # A run may be training on it, so it must keep its ids.
                logger.warning(
                    f"An earlier release prepared {prefix} from these files. It is kept, unless you add --overwrite."
                )
            return earlier, False
        is_begun = progress_path(prefix).exists()
        is_rebuild = earlier is not None and _is_rebuild_of(earlier, encoder, {name for name, *_ in stamps})
        in_the_way = [path for ending in (".bin", ".idx", ENDING) if (path := with_ending(prefix, ending)).exists()]
        if in_the_way and not (overwrite or is_rebuild or (is_begun and not with_ending(prefix, ENDING).exists())):
            raise InputError(
                f"{in_the_way[0]} was made from other inputs or options. Use another --output, or --overwrite."
            )
        if not is_begun:
            check_disk_space(encoder, files, prefix.parent, "choose an --output on a larger disk")
        try:
            converter = stack.enter_context(closing(Converter(encoder, name, files)))
            return converter.convert(files, prefix, job, whole, may_be_empty=bool(shard)), True
        except OSError as error:
            raise Failure(f"Cannot write {prefix}.bin: {first_line(error)}. Run the command again to resume.") from None


def _is_rebuild_of(earlier: Sidecar, encoder: ChunkEncoder, names: set[str]) -> bool:
    old, new = earlier.tokenizer, encoder.tokenizer
    has_same_ids = bool(old and new and old.agrees_with(new) and old.eod_id == new.eod_id)
    return has_same_ids and earlier.options == encoder.options and {source.file for source in earlier.sources} <= names
