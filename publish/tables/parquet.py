"""Parquet files, whose columns are read when they are needed."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from silvergrace.catalog.reader.table import BATCH_ROWS, Sheet, range_indexes, row_namer
from silvergrace.errors import InputError
from silvergrace.machine.parallel import in_threads
from silvergrace.publish.tables.folders import Part, place_in_parts, shared_headers

_BYTES_AHEAD, _MOST_THREADS = 2**31, 8  # threads decode whole row groups; very large ones are streamed instead
_BATCH_VALUES = 2**23  # so that a batch of very long lists is small too


def read_parquet(name: str, parts: list[Part]) -> Sheet:
    stored, footers, indexes = [], [], []
    for part in parts:
        try:
            with open_parquet(part) as file:
                footers.append(file.metadata)
                indexes.append(range_indexes(file.schema_arrow, file.metadata.num_rows))
                stored.append([*file.schema_arrow.names, *indexes[-1]])
        except (pa.ArrowException, OSError) as error:
            raise damaged(part.path, error) from None
    headers = shared_headers(parts, stored)

    def batches(header: str, index: int, group: int) -> Iterator[pa.Array]:
        part, footer = parts[index], footers[index]
        if header in indexes[index]:
            yield from [indexes[index][header]] * (group == 0)
            return
        if header not in stored[index]:
            yield part.partition_column(header, footer.row_group(group).num_rows)
            return
        try:
            # Without a buffer size, Arrow holds a row group's whole column while it is being copied.
            with open_parquet(part, metadata=footer, buffer_size=1 << 20, pre_buffer=False) as file:
                rows = _batch_rows(footer.row_group(group), header)
                for batch in file.iter_batches(rows, [group], [header], use_threads=False):
                    yield batch.column(header)
        except (pa.ArrowException, OSError) as error:
            raise damaged(part.path, error) from None

    groups = [(index, group) for index, footer in enumerate(footers) for group in range(footer.num_row_groups)]
    sizes = [footers[index].row_group(group).total_byte_size for index, group in groups]
    threads = min(_BYTES_AHEAD // max([1, *sizes]), _MOST_THREADS, len(groups))

    def chunks(position: int) -> Iterator[pa.Array]:
        streams = (batches(headers[position], *group) for group in groups)
        yield from next(streams, ())  # nothing is read ahead for a caller that wants only the first cells
        yield from chain.from_iterable(in_threads(list, streams, threads) if threads > 1 else streams)

    rows = [footer.num_rows for footer in footers]
    place = place_in_parts([row_namer(str(part.path)) for part in parts], rows)
    return Sheet(name, headers, sum(rows), chunks, place)


def open_parquet(part: Part, **options: Any) -> pq.ParquetFile:
    source = part.path if part.data is None else pa.BufferReader(part.data)
    # Spark's timestamps are INT96. In Arrow's default unit, 9999-12-31 would wrap round to 1816.
    return pq.ParquetFile(source, coerce_int96_timestamp_unit="us", **options)


def _batch_rows(group: pq.RowGroupMetaData, header: str) -> int:
    leaves = map(group.column, range(group.num_columns))
    values = sum(leaf.num_values for leaf in leaves if leaf.path_in_schema.startswith(f"{header}."))
    return max(1, min(BATCH_ROWS, _BATCH_VALUES * group.num_rows // max(values, 1)))


def damaged(part: Path, error: Exception) -> InputError:
    return InputError(f"{part}: this is not a whole Parquet file. Write or copy it again. ({str(error).strip()})")
