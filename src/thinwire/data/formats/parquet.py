"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from typing import IO, Any

from thinwire.data.files import CHUNK, Location
from thinwire.data.tables.records import MAX_RECORD, TableRecord, cells_of, missing_extra, too_large
from thinwire.data.tables.shapes import Shapes
from thinwire.errors import InputError

_MAX_BATCH = 256
_MAX_RECORD_BYTES = 4 * MAX_RECORD


def read_parquet(path: Location, file: IO[bytes], shapes: Shapes) -> Iterator[TableRecord]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra(f"{path} is Parquet, which") from error
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=CHUNK, pre_buffer=False)
        yield from _records(path, table, shapes.select(str(path), table.schema_arrow.names))
    except (pyarrow.ArrowException, OSError, EOFError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a valid Parquet file: {' '.join(str(error).split())}") from error


def _records(path: Location, table: Any, names: list[str]) -> Iterator[TableRecord]:
    row = 1
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        chunks = map(group.column, range(group.num_columns))
        size = sum(c.total_uncompressed_size for c in chunks if c.path_in_schema.split(".")[0] in names)
        row_size = size // max(group.num_rows, 1) + 1
        if row_size > _MAX_RECORD_BYTES:
            raise too_large(f"{path}, rows {row} to {row + group.num_rows - 1}")
        batch_size = min(_MAX_BATCH, CHUNK // row_size + 1)
        for batch in table.iter_batches(batch_size, row_groups=[index], columns=names, use_threads=False):
            for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                yield TableRecord(
                    f"{path}, row {row}", cells_of(zip(batch.schema.names, values, strict=True))
                )
                row += 1
