"""A command's result as a Parquet file, which appears whole or not at all."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from silvergrace.artifact.scratch import partial_file
from silvergrace.errors import InputError
from silvergrace.machine.durable import put_in_place
from silvergrace.publish.output.destination import check_writable

GROUP_BYTES = 2**24  # the least of a row group, in memory
_OTHER_FORMATS = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".xlsx", ".pt"}


def check_out(out: Path, inputs: Iterable[Path | None]) -> None:
    """Refuses a place that cannot be written, and one that is among the `inputs` or in a folder of theirs."""
    if os.path.exists(out) and not out.is_file():
        raise InputError(f"{out} is not a regular file. Give a file's name, such as results.parquet.")
    places = [place for place in (out, *out.absolute().parents, *out.resolve().parents) if os.path.exists(place)]
    for path in inputs:
        if path is not None and os.path.exists(path) and any(place.samefile(path) for place in places):
            raise InputError(f"{out} is {'in ' if path.is_dir() else ''}one of the inputs. Write to another place.")
    if (_OTHER_FORMATS & {suffix.lower() for suffix in out.suffixes} and out.suffix.lower() != ".parquet") or str(
        out
    ) == "-":
        raise InputError(f"{out}: --out writes a Parquet file. Give a name that ends in .parquet.")
    check_writable(out, out.parent)


def write_parquet(out: Path, tables: Iterable[pa.Table]) -> None:
    """Writes one table or more, of one schema. A thread encodes each row group while the next is made."""
    with partial_file(out) as partial:
        file = _File(partial, out)
        try:
            with ThreadPoolExecutor(1) as thread:
                group, size, written = list[pa.Table](), 0, list[Future[None]]()
                for table in tables:
                    group, size = [*group, table], size + table.nbytes
                    if size >= GROUP_BYTES:
                        while written:
                            written.pop().result()
                        written, group, size = [thread.submit(file.write, group)], [], 0
            while written:
                written.pop().result()
            file.write(group, is_last=True)
        finally:
            file.abandon()


class _File:
    def __init__(self, partial: Path, out: Path) -> None:
        self._partial, self._out = partial, out
        self._sink: pa.OSFile | None = None
        self._writer: pq.ParquetWriter | None = None

    def write(self, tables: list[pa.Table], is_last: bool = False) -> None:
        try:
            if self._writer is None:
                self._sink = pa.OSFile(os.fsencode(self._partial), "wb")
                self._writer = pq.ParquetWriter(self._sink, tables[0].schema)
            if tables:
                self._writer.write_table(pa.concat_tables(tables))
            if is_last and self._sink is not None:
                self._writer.close()
                self._sink.close()
                put_in_place(self._partial, self._out)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise InputError(
                f"{self._out} cannot be written: {cause}. Make room, or write to another folder."
            ) from None

    def abandon(self) -> None:
        for one in (self._writer, self._sink):
            with suppress(OSError):  # again, on a full disk
                if one is not None:
                    one.close()
