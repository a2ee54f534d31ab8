"""The requests of a batch job, a block of rows at a time. Parquet and JSON Lines are streamed."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from silvergrace.catalog.column_names import column_name
from silvergrace.catalog.reader.attributes import read_attribute
from silvergrace.catalog.reader.cells import TEXT
from silvergrace.catalog.reader.table import Column, Sheet, range_indexes, row_namer
from silvergrace.cli.lines import available_lines, decode_line, opened
from silvergrace.cli.request_cells import USER_PREFIX, field_values
from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.publish.tables.folders import Part, list_parts
from silvergrace.publish.tables.parquet import damaged, open_parquet
from silvergrace.publish.tables.source import read_path
from silvergrace.request.parsing import FIELDS
from silvergrace.request.values import read_id
from silvergrace.rules.kinds import has_spellings
from silvergrace.text.charsets import unzipped
from silvergrace.text.messages import shown, suggest

BLOCK_ROWS, _BLOCK_BYTES = 1024, 2**24
USER_ID, ERROR = "user_id", "error"  # the columns that are carried to the result
_UNNAMED = "__index_level_"  # how the name of a column that means nothing begins


class CarriedError(InputError):
    """What a row's own `error` column says. Such a row is not answered."""


class Block(NamedTuple):
    """Some rows in turn."""

    requests: list[dict[str, Any] | InputError]
    user_ids: pa.Array  # as the table has them
    place: Callable[[int], str]


class RequestTable:
    """A file of requests, or a folder of parts. Its columns are checked at once, before any model is loaded."""

    def __init__(self, path: Path | None) -> None:
        parts = list_parts(path) if path is not None and path.is_dir() else [Part(path or Path("-"), {})]
        if not parts:
            raise InputError(f"{path}: this folder holds no parts of a table. Name a file, or the folder of its parts.")
        if path is not None and path.is_file() and not path.stat().st_size:
            raise InputError(f"{path} is empty, as a failed export leaves it. Write it again.")
        self._parts = list(map(_open, parts))
        counts = [part.rows for part in self._parts]
        self.rows = None if None in counts else sum(filter(None, counts))
        kinds = {part.user_id_type for part in self._parts if part.rows != 0} or {self._parts[0].user_id_type}
        self.user_id_type = kinds.pop() if len(kinds) == 1 else TEXT

    def blocks(self, config: Config) -> Iterator[Block]:
        return (block for part in self._parts for block in part.blocks(config))

    def named_fields(self) -> list[str]:
        """The names in any row's `fields`, which the result's schema needs before its first row."""
        lists = (one for part in self._parts for one in part.values_of("fields") if isinstance(one, list))
        return list({name: None for names in lists for name in names if isinstance(name, str)})


def _open(part: Part) -> "_Lines | _Table":
    if str(part.path) == "-" or (part.path.exists() and not part.path.is_file()):
        return _Lines(part, is_pipe=True)
    with part.path.open("rb") as file:
        if file.peek(4).startswith(b"PAR1"):
            return _parquet(part)
        with unzipped(file, str(part.path)) as stream:
            start = stream.read(4096).lstrip(b"\0\xef\xbb\xbf\xfe\xff \t\r\n")
    suffixes = {suffix.lower() for suffix in part.path.suffixes}
    if start.startswith(b"{") or {".jsonl", ".ndjson"} & suffixes or not (start or ".parquet" in suffixes):
        return _Lines(part, is_pipe=False)
    return _whole(part, read_path(part.path, lambda header: _field_of(header) is not None))


def _field_of(header: str) -> str | None:
    name = column_name(header)
    return name if name in (*FIELDS, ERROR) or name.startswith(USER_PREFIX) else None


def _find_fields(name: str, headers: Sequence[str]) -> dict[str, int]:
    """The position of each field's column. Any other column is refused, as it may be a misspelt filter."""
    found: dict[str, int] = {}
    for position, header in enumerate(headers):
        if header.startswith(_UNNAMED) or not (position or header.strip()):  # pandas' index
            continue
        if (field := _field_of(header)) is None:
            raise InputError(
                f"{name}, header: the column {shown(header)} is no field of a request. {suggest(header, FIELDS)} "
                f"For an attribute of the user, name it {shown(USER_PREFIX + header.strip())}."
            )
        if found.setdefault(field, position) != position:
            raise InputError(f"{name}, header: two columns are named {shown(field)}, as names ignore case. Keep one.")
    return found


class _Lines:
    """JSON Lines, from a file or a pipe."""

    rows, user_id_type = None, TEXT

    def __init__(self, part: Part, is_pipe: bool) -> None:
        if part.partition:
            raise InputError(f"{part.path}: a folder such as name=value gives a column only to Parquet and CSV parts.")
        self._read = functools.partial(self._blocks, part.path)
        if is_pipe:  # which is read once, so its first rows stand for all of them
            rest = self._read()
            self._first, self._rest = list(islice(rest, 1)), rest
        self._is_pipe = is_pipe

    def blocks(self, config: Config) -> Iterator[Block]:
        for blocks in (self._first, self._rest) if self._is_pipe else [self._read()]:
            yield from blocks

    def values_of(self, field: str) -> Iterator[Any]:
        blocks = self._first if self._is_pipe else self._read(field.encode())
        return (one.get(field) for block in blocks for one in block.requests if isinstance(one, dict))

    def _blocks(self, path: Path, having: bytes = b"") -> Iterator[Block]:
        with opened(path) as (stream, name):
            waiting, size = list[tuple[int, bytes]](), 0
            for line in (line for lines in available_lines(stream, name) for line in lines if having in line[1]):
                waiting.append(line)
                if (size := size + len(line[1])) > _BLOCK_BYTES or len(waiting) == BLOCK_ROWS:
                    yield _decoded(waiting, name)
                    waiting, size = [], 0
            if waiting:
                yield _decoded(waiting, name)


def _decoded(lines: list[tuple[int, bytes]], name: str) -> Block:
    requests, users = list[dict[str, Any] | InputError](), list[str | None]([None] * len(lines))
    for row, (number, line) in enumerate(lines):
        try:
            request = decode_line(line, f"{name}, line {number}")
        except InputError as error:
            requests.append(CarriedError(str(error)))
        else:
            carried = request.pop(ERROR, None)
            requests.append(request if carried in (None, "") else CarriedError(str(carried)))
            with contextlib.suppress(InputError):
                users[row] = read_id(request.get(USER_ID), USER_ID)
    numbers = [number for number, _ in lines]
    return Block(requests, pa.array(users, TEXT), lambda row: f"{name}, line {numbers[row]}")


class _Table:
    """A file with columns. `read` gives those at some positions, a block at a time."""

    def __init__(
        self, part: Part, schema: pa.Schema, rows: int, read: Callable[[list[int]], Iterator[list[pa.Array]]]
    ) -> None:
        self.rows, self._part, self._read, self._stored = rows, part, read, len(schema)
        self._headers = [*schema.names, *(name for name in part.partition if name not in schema.names)]
        self._fields = _find_fields(str(part.path), self._headers)
        self.sheet: Sheet | None = None  # all of it, in a format that is not streamed
        kind = schema.types[at] if (at := self._fields.get(USER_ID, len(schema))) < len(schema) else TEXT
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        self.user_id_type = TEXT if pa.types.is_null(kind) else kind

    def blocks(self, config: Config) -> Iterator[Block]:
        typed = self._typed_attributes(config)
        for first, sheet in self._sheets([name for name in self._fields if name not in typed]):
            columns = {name: Column(sheet, position) for position, name in enumerate(sheet.headers)}
            values = {name: field_values(name, column) for name, column in columns.items()}
            values |= {name: cells[first : first + sheet.rows] for name, cells in typed.items()}
            users = next(sheet.chunks(columns[USER_ID].position)) if USER_ID in columns else pa.nulls(sheet.rows, TEXT)
            yield Block(_requests(values, sheet.rows), users, sheet.place)

    def values_of(self, field: str) -> Iterator[Any]:
        for _, sheet in self._sheets([field]) if field in self._fields else ():
            yield from field_values(field, Column(sheet, 0))

    def _sheets(self, fields: list[str]) -> Iterator[tuple[int, Sheet]]:
        """Each block's first row, and its columns under these fields' names."""
        name, first, positions = str(self._part.path), 0, [self._fields[field] for field in fields]
        stored = [position for position in positions if position < self._stored] or [0]
        for arrays in self._read(stored) if self.rows else ():
            cells, count = dict(zip(stored, arrays)), len(arrays[0])
            columns = [
                cells[at] if at in cells else self._part.partition_column(self._headers[at], count) for at in positions
            ]
            place = row_namer(name, first + 2) if self.sheet is None else _from(self.sheet.place, first)
            yield first, Sheet(name, fields, count, lambda at, held=columns: iter([held[at]]), place)  # type: ignore[misc]
            first += count

    def _typed_attributes(self, config: Config) -> dict[str, list[Any]]:
        """The user's attributes in delimited text, whose types are inferred as those of the users table are."""
        if (sheet := self.sheet) is None or not sheet.delimiter:
            return {}
        typed, marks = {}, config.columns.marks({})
        for field, position in self._fields.items():
            if (name := field.removeprefix(USER_PREFIX)) != field and position < self._stored:
                kind = config.user_type(name)  # which each request is held to by itself, so that a bad row fails alone
                kind = "text" if has_spellings(kind) else kind and "any"
                attribute = read_attribute(name, Column(sheet, position, marks.get(name)), kind)
                keys = attribute.values.to_numpy(zero_copy_only=False)[attribute.codes].tolist()
                bounds = zip(pairwise(attribute.offsets.tolist()), attribute.present.tolist())
                typed[field] = [keys[start:end] if present else None for (start, end), present in bounds]
        sheet.raise_problems()
        return typed


def _from(place: Callable[[int], str], first: int) -> Callable[[int], str]:
    return lambda row: place(first + row)


def _requests(values: dict[str, list[Any]], rows: int) -> list[dict[str, Any] | InputError]:
    carried = values.pop(ERROR, ())
    flat = {name.removeprefix(USER_PREFIX): values.pop(name) for name in list(values) if name.startswith(USER_PREFIX)}
    if flat:
        attributes = [dict(zip(flat, row)) for row in zip(*flat.values())]
        values["user"] = list(map(_joined, values.get("user", [None] * rows), attributes))
    requests: list[dict[str, Any] | InputError] = [dict(zip(values, row)) for row in zip(*values.values())]
    requests = requests or [{}] * rows
    for cells in (cells for cells in values.values() if InputError in set(map(type, cells))):
        requests = [cell if isinstance(cell, InputError) else request for cell, request in zip(cells, requests)]
    for row, text in enumerate(carried):
        if text is not None:
            requests[row] = CarriedError(str(text))
    return requests


def _joined(user: Any, attributes: dict[str, Any]) -> Any:
    if not isinstance(user, dict):
        return attributes if user is None else user
    if twice := [name for name, value in attributes.items() if value is not None and user.get(name) is not None]:
        return InputError(f"field user: {shown(twice[0])} is also a column of its own. Keep one.")
    return user | {name: value for name, value in attributes.items() if value is not None}


def _parquet(part: Part) -> _Table:
    try:
        with open_parquet(part) as file:
            footer, schema = file.metadata, file.schema_arrow
    except (pa.ArrowException, OSError) as error:
        raise damaged(part.path, error) from None
    names, indexes = schema.names, range_indexes(schema, footer.num_rows)
    size = sum(footer.row_group(group).total_byte_size for group in range(footer.num_row_groups))
    rows = max(1, min(BLOCK_ROWS, _BLOCK_BYTES * footer.num_rows // max(size, 1)))

    def read(positions: list[int]) -> Iterator[list[pa.Array]]:
        wanted, first = [[*names, *indexes][position] for position in positions], 0
        try:
            # Without a buffer size, Arrow holds each of a row group's columns whole.
            with open_parquet(part, metadata=footer, buffer_size=1 << 20, pre_buffer=False) as file:
                for batch in file.iter_batches(rows, None, [one for one in wanted if one in names], use_threads=False):
                    batch.validate(full=True)
                    yield [batch[one] if one in names else indexes[one].slice(first, len(batch)) for one in wanted]
                    first += len(batch)
        except (pa.ArrowException, OSError) as error:
            raise damaged(part.path, error) from None

    columns = pa.schema([*schema, *(pa.field(name, pa.int64()) for name in indexes)])
    return _Table(part, columns, footer.num_rows, read)


def _whole(part: Part, sheet: Sheet) -> _Table:
    """A table of a format that is read into memory."""
    sheet.raise_problems()
    columns = [Column(sheet, position) for position in range(len(sheet.headers))]
    headers = [one.header or (_UNNAMED if not sheet.rows or one.is_empty() else "") for one in columns]
    columns = [one.verbatim() if _field_of(one.header) == USER_ID else one for one in columns]
    arrays = [one.read() if sheet.rows else pa.array([], TEXT) for one in columns]

    def read(positions: list[int]) -> Iterator[list[pa.Array]]:
        return ([arrays[at].slice(first, BLOCK_ROWS) for at in positions] for first in range(0, sheet.rows, BLOCK_ROWS))

    table = _Table(part, pa.schema(zip(headers, (one.type for one in arrays))), sheet.rows, read)
    table.sheet = sheet
    return table
