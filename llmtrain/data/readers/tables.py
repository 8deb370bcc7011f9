"""The rows of a Parquet or Arrow file, a few at a time."""

from collections.abc import Callable, Iterator
from typing import Any

from llmtrain.data.readers.inputs import InputFile, size_of
from llmtrain.data.readers.json_records import Entry
from llmtrain.data.readers.lines import check_size, utf8_size
from llmtrain.errors import InputError, first_line

TABLE_ENDINGS = (".parquet", ".arrow", ".feather")
_BATCH_ROWS, _BATCH_BYTES = 128, 1 << 24


def read_rows(
    file: InputFile, choose: Callable[[list[str]], list[str]], advance: Callable[[int], object]
) -> Iterator[Entry]:
    """Yield each row as a dict of the columns that `choose` picks."""
    import pyarrow as pa
    from pyarrow import ipc, parquet

    try:
        with file.open("rb") as stream:
            start = stream.read(6)
            stream.seek(0)
            if start.startswith(b"PAR1"):
                table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                columns = choose(table.schema_arrow.names)
                batch_size = _batch_size(str(file), table.metadata, columns)
                batches = table.iter_batches(batch_size, columns=columns, use_threads=False)
            elif start == b"ARROW1":
                table = ipc.open_file(stream)
                columns, batches = choose(table.schema.names), map(table.get_batch, range(table.num_record_batches))
            else:
                batches = ipc.open_stream(stream)
                columns = choose(batches.schema.names)
            done = number = 0
            for batch in batches:
                for first in range(0, batch.num_rows, _BATCH_ROWS):
                    rows = batch.slice(first, _BATCH_ROWS).select(columns)
                    if rows.nbytes > _BATCH_BYTES:
                        for row in range(rows.num_rows):
                            check_size(rows.slice(row, 1).nbytes, str(file), number + row + 1, "row")
                    for record in rows.to_pylist():
                        row_fields = {name: _without_padding(value) for name, value in record.items()}
                        yield (number := number + 1), row_fields, sum(map(_size, record.values()))
                advance(read := max(stream.tell() - done, 0))
                done += read
            advance(size_of(file) - done)
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(f"{file} is not a whole Parquet or Arrow file: {first_line(error)}. Copy it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {file}: {first_line(error)}.") from None


def _without_padding(value: Any) -> Any:
    """Drop null members. Arrow pads each object in a column with the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_padding(one) for key, one in value.items() if one is not None}
    is_nested = isinstance(value, list) and value and not isinstance(value[0], int | str)
    return list(map(_without_padding, value)) if is_nested else value


def _size(value: Any) -> int:
    is_numbers = isinstance(value, list) and value and isinstance(value[0], int)
    return 4 * len(value) if is_numbers else utf8_size(str(value))


def _batch_size(name: str, metadata: Any, columns: list[str]) -> int:
    """Choose a batch size from the average row size in the metadata, and refuse huge rows before decompressing."""
    largest, first = 1, 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        parts = map(group.column, range(group.num_columns))
        size = sum(part.total_uncompressed_size for part in parts if part.path_in_schema.split(".")[0] in columns)
        check_size(average := size // max(group.num_rows, 1), name, first, "the row group from row")
        largest, first = max(largest, average), first + group.num_rows
    return min(max(_BATCH_BYTES // largest, 1), _BATCH_ROWS)
