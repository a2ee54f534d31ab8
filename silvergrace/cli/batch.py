"""`silvergrace query --out`: a table of requests in, and a Parquet file of their responses out, row for row.

The device works on one block of rows while the host prepares the next and finishes the last.
"""

import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import pyarrow as pa

from silvergrace.cli.following import loaded
from silvergrace.cli.lines import locate
from silvergrace.cli.parquet_file import check_out, write_parquet
from silvergrace.cli.request_tables import BLOCK_ROWS, Block, CarriedError, RequestTable
from silvergrace.cli.result_tables import ResultTables
from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.live.engine import LiveEngine
from silvergrace.machine.progress import track
from silvergrace.runtime.engine import Pending
from silvergrace.runtime.executor import MOST_REQUESTS
from silvergrace.runtime.index import Prepared
from silvergrace.text.messages import shown

log = logging.getLogger("silvergrace")

MOST_RESULTS = 2**20  # that are asked for at once, give or take a batch
LOG_SECONDS = 30


class _Submitted(NamedTuple):
    """The arguments of `ResultTables.table`."""

    user_ids: pa.Array
    errors: list[str | None]
    pending: Pending
    order: list[int]


def run_batch(
    model: Path, requests: Path | None, out: Path, device: str | None, state: str | None, name: str | None
) -> None:
    source = Path("/dev/stdin") if requests is None or str(requests) == "-" else requests
    check_out(out, [model, source, Path(state) if state else None])
    table = RequestTable(requests)  # first, as a wrong column should not wait for a large model
    with loaded(model, device, state, name) as engine:
        job = _Job(engine, table)
        write_parquet(out, job.tables())
    if job.refused:
        raise InputError(
            f"{job.refused:,} of {job.done:,} requests could not be answered. {out} has their errors, and the others' "
            f"responses. The first: {job.first_error}"
        )
    print(f"Wrote {out}: {job.done:,} responses.")


class _Job:
    """Answers a table's rows in order, and counts them."""

    def __init__(self, engine: LiveEngine, table: RequestTable) -> None:
        self._engine, self._table = engine, table
        self._results = ResultTables(engine, table.user_id_type, table.named_fields())
        self.done, self.refused, self.first_error = 0, 0, ""

    def tables(self) -> Iterator[pa.Table]:
        rows, earlier, due = self._table.rows, None, time.monotonic() + LOG_SECONDS
        yield self._results.schema.empty_table()
        blocks = self._table.blocks(msgspec.convert(self._engine.manifest["config"], Config))
        for block in track(blocks, "Answering", rows and -(-rows // BLOCK_ROWS)):
            for submitted in self._submit(block):
                if earlier is not None:
                    yield self._finish(earlier)
                earlier = submitted
            if time.monotonic() >= due:
                log.info("Answered %s%s requests.", f"{self.done:,}", f" of {rows:,}" if rows else "")
                due = time.monotonic() + LOG_SECONDS
        if earlier is not None:
            yield self._finish(earlier)

    def _submit(self, block: Block) -> Iterator[_Submitted]:
        """Submits the block's rows, in several parts if they ask for many results."""
        prepared, errors, first, results = list[Prepared](), list[str | None](), 0, 0
        for row, request in enumerate(block.requests):
            try:
                prepared.append(self._prepare(request))
                errors.append(None)
                results += prepared[-1].request.k
            except InputError as error:
                errors.append(str(error) if isinstance(error, CarriedError) else locate(block.place(row), error))
            if row + 1 == len(block.requests) or (results >= MOST_RESULTS and len(prepared) % MOST_REQUESTS == 0):
                # A pass runs every stage that any of its requests needs, so like ones go together.
                kinds = [(one.encoded.decode, one.encoded.search, one.encoded.rank) for one in prepared]
                places = sorted(range(len(prepared)), key=kinds.__getitem__)
                pending = self._engine.submit([prepared[at] for at in places])
                order = sorted(range(len(places)), key=places.__getitem__)
                yield _Submitted(block.user_ids[first : row + 1], errors, pending, order)
                prepared, errors, first, results = [], [], row + 1, 0

    def _prepare(self, request: dict[str, object] | InputError) -> Prepared:
        if isinstance(request, InputError):
            raise request.with_traceback(None)
        prepared = self._engine.prepare(request)
        for name in prepared.request.fields or ():
            if name not in self._results.fields:
                raise InputError(
                    f"field fields: the result has no column for {shown(name)}, which the first rows of a pipe did not "
                    "name, or an upsert has brought since. Run this again on a file."
                )
        return prepared

    def _finish(self, submitted: _Submitted) -> pa.Table:
        errors = [error for error in submitted.errors if error is not None]
        self.done, self.refused = self.done + len(submitted.errors), self.refused + len(errors)
        self.first_error = self.first_error or next(iter(errors), "")
        return self._results.table(*submitted)
