"""The rows of a Parquet or Arrow file, a few at a time."""

from collections.abc import Callable, Iterator
from typing import Any

from llmtrain.data.readers.inputs import InputFile, size_of, unreadable
from llmtrain.errors import InputError, first_line

TABLE_ENDINGS = (".parquet", ".arrow", ".feather")
_ROWS_AT_ONCE = 128


def read_rows(
    file: InputFile, choose: Callable[[list[str]], list[str]], advance: Callable[[int], object]
) -> Iterator[dict[str, Any]]:
    """Each row, with the columns that `choose` picks."""
    import pyarrow as pa
    from pyarrow import ipc, parquet

    try:
        with file.open("rb") as stream:
            start = stream.read(6)
            stream.seek(0)
            if start.startswith(b"PAR1"):
                table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                columns = choose(table.schema_arrow.names)
                batches = table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
            elif start == b"ARROW1":
                table = ipc.open_file(stream)
                columns, batches = choose(table.schema.names), map(table.get_batch, range(table.num_record_batches))
            else:
                batches = ipc.open_stream(stream)
                columns = choose(batches.schema.names)
            done = 0
            for batch in batches:
                for first in range(0, batch.num_rows, _ROWS_AT_ONCE):
                    yield from batch.slice(first, _ROWS_AT_ONCE).select(columns).to_pylist()
                advance(read := max(stream.tell() - done, 0))
                done += read
            advance(size_of(file) - done)
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(f"{file} is no whole Parquet or Arrow file: {first_line(error)}. Copy it again.") from None
    except OSError as error:
        raise unreadable(file, error) from None
