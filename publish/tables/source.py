"""Opens a table in any of its formats. The content decides the format, so a pipe or a file with any suffix is read."""

import dataclasses
import io
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa

from silvergrace.catalog.column_names import column_name
from silvergrace.catalog.reader.objects import read_json_lines, sheet_in_memory
from silvergrace.catalog.reader.table import ROW_BYTES, Column, Sheet, find_columns, folded_names, row_namer, sheet_of
from silvergrace.errors import InputError
from silvergrace.machine.memory import require_memory
from silvergrace.publish.tables.delimited import read_delimited
from silvergrace.publish.tables.folders import Part, list_parts, place_in_parts, shared_headers
from silvergrace.publish.tables.parquet import read_parquet
from silvergrace.text.charsets import to_utf8, unzipped

Source: TypeAlias = Any  # a path, an Arrow table or a DataFrame
log = logging.getLogger("silvergrace")

PARQUET, FEATHER, JSON_LINES, DELIMITED = "Parquet", "Feather", "JSON Lines", "delimited text"
_PARQUET_MAGIC, _FEATHER_MAGIC, _STREAM_MAGIC = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_FORMATS = "Save it as Parquet, JSON Lines or CSV."


def open_table(
    source: Source, kind: str, required: list[str], renames: Mapping[str, str] | None, marks: Mapping[str, str] = {}
) -> dict[str, Column]:
    """The columns of the `kind` table, by our folded names. `renames` maps those to the table's own."""
    sheet = open_sheet(source, kind, required, renames)
    return find_columns(sheet, kind, required, folded_names(renames), marks)


def open_sheet(source: Source, kind: str, required: list[str], renames: Mapping[str, str] | None) -> Sheet:
    """The table, whose columns are not found yet."""
    renames = folded_names(renames)
    keys = {*required, *(renames[name] for name in required if name in renames)}
    sheet = _open(source, kind, keys)
    if not sheet.rows:
        sheet.raise_problems()  # every row may have had one
        if not any(header.strip() for header in sheet.headers):
            raise InputError(f"{sheet.name} is empty. It needs a column {required[0]} and at least one row.")
    return sheet


def _open(source: Source, kind: str, keys: set[str]) -> Sheet:
    name = f"the {kind} table"
    if isinstance(source, str | os.PathLike):
        try:
            return read_path(Path(source), lambda header: column_name(header) in keys)
        except OSError as error:
            raise InputError(
                f"{error.filename or source}: {error.strerror or error}. Check the path of {name}."
            ) from None
    if (sheet := sheet_in_memory(source, name, row_namer(name))) is not None:
        return sheet
    raise InputError(f"{kind} must be a path, an Arrow table or a DataFrame, not {type(source).__name__}.")


def read_path(path: Path, is_key: Callable[[str], bool]) -> Sheet:
    """Reads a file or a folder. `is_key` knows the header of delimited text by one of its cells."""
    name = str(path)
    if path.is_dir():
        kind, parts = _of_one_format(name, [_load(part) for part in list_parts(path)], is_key)
    else:
        kind, part = _load(Part(path, {}))
        parts = [part]
    if kind == PARQUET:
        return read_parquet(name, parts)
    if kind == JSON_LINES:
        return _read_json(name, parts)
    read = _read_feather if kind == FEATHER else partial(read_delimited, is_key=is_key)
    sheets = [read(part.data or b"", str(part.path)) for part in parts]
    return _joined(name, parts, sheets) if path.is_dir() else sheets[0]


def _load(part: Part) -> tuple[str, Part]:
    """A part's format, and the part with its data. Text becomes UTF-8."""
    path, name = part.path, str(part.path)
    with path.open("rb") as file:
        if path.is_file() and file.peek(4).startswith(_PARQUET_MAGIC):
            return PARQUET, part
        data = _read_all(file, name)
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if data.startswith((_FEATHER_MAGIC, _STREAM_MAGIC)):
        return FEATHER, part._replace(data=data)
    if data.startswith(_PARQUET_MAGIC) or path.suffix.lower() == ".parquet" or (not data and ".parquet" in suffixes):
        return PARQUET, part._replace(data=data)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{name}: this is a workbook or a zip archive. {_FORMATS}")
    if data.startswith((b"ORC\n", b"ORC\0", b"Obj\x01", b"FEA1")):
        raise InputError(f"{name}: this is ORC, Avro or the first version of Feather. {_FORMATS}")
    data = to_utf8(data, name)
    if re.match(rb"\s*(\{|\[\s*\{)", data) or {".jsonl", ".ndjson"} & suffixes:
        return JSON_LINES, part._replace(data=data if b"\n" in data else data.replace(b"\r", b"\n"))
    if (nul := data.find(b"\0", 0, 4096)) >= 0:
        line = data.count(b"\n", 0, nul) + 1
        raise InputError(f"{name}, line {line}: this holds a NUL byte, so it is not a text table. {_FORMATS}")
    return DELIMITED, part._replace(data=data)


def _read_all(file: io.BufferedReader, name: str) -> bytes:
    """Reads in pieces, as a small compressed file or a pipe may hold more than fits in memory."""
    data = io.BytesIO()
    is_text = None
    with unzipped(file, name) as stream:
        while piece := stream.read(ROW_BYTES):
            if is_text is None:
                is_text = not piece.startswith((_PARQUET_MAGIC, _FEATHER_MAGIC, _STREAM_MAGIC))
            if is_text and len(piece) == ROW_BYTES and b"\n" not in piece and b"\r" not in piece:
                raise InputError(f"{name}: a row is longer than {ROW_BYTES >> 20} MB. {_FORMATS}")
            if len(piece) >= ROW_BYTES // 32:  # its table takes as much again
                require_memory(data.tell() + len(piece), f"{name}: reading it")
            data.write(piece)
    return data.getvalue()


def _has_rows(text: bytes, is_key: Callable[[str], bool]) -> bool:
    """Whether its first line names a key column, as a header or as a key of JSON. A manifest or a schema does not."""
    line = text[:ROW_BYTES].lstrip().partition(b"\n")[0].decode(errors="replace")
    names = re.findall(r'"([^"]*)"\s*:', line) if line.startswith("{") else re.split(r'[,;\t|"]', line)
    return any(map(is_key, names))


def _of_one_format(name: str, loaded: list[tuple[str, Part]], is_key: Callable[[str], bool]) -> tuple[str, list[Part]]:
    """The parts' one format, and the parts less the empty text that Spark writes for a partition with no rows."""
    typed = any(kind in (PARQUET, FEATHER) for kind, _ in loaded)
    kept = []
    for kind, part in loaded:
        if kind in (PARQUET, FEATHER):
            kept.append((kind, part))
        elif typed and part.path.suffix.lower() in (".txt", ".json") and not _has_rows(part.data or b"", is_key):
            log.info("%s is a note among the parts, so it is skipped.", part.path)
        elif typed or (part.data and not part.data.isspace()):
            kept.append((kind, part))
    if not kept:
        raise InputError(f"{name}: this folder holds no parts of a table. Name a file, or the folder of its parts.")
    for kind, part in kept:
        if kind != kept[0][0]:
            raise InputError(
                f"{part.path}: this is {kind if part.data != b'' else 'empty'}, and {kept[0][1].path} is {kept[0][0]}. "
                "Give the parts one format, and move other files out of the folder."
            )
    return kept[0][0], [part for _, part in kept]


def _read_feather(data: bytes, name: str) -> Sheet:
    try:
        if data.startswith(_STREAM_MAGIC):
            batches = reader = pa.ipc.open_stream(data)
        else:
            reader = pa.ipc.open_file(data)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        kept = []
        for batch in batches:  # each may be compressed
            batch.validate(full=True)
            if batch.nbytes >= ROW_BYTES // 32:
                require_memory(2 * batch.nbytes, f"{name}: reading it")
            kept.append(batch)
        return sheet_of(pa.Table.from_batches(kept, reader.schema), name)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name}: this is not a whole Feather file. Write or copy it again. ({error})") from None


def _read_json(name: str, parts: list[Part]) -> Sheet:
    """Reads the parts as one text, since a part lacks the columns that are null in all its rows."""
    texts = [part.data or b"" for part in parts]
    for part, text in zip(parts, texts):
        if re.match(rb"\s*\[\s*\{", text):
            raise InputError(
                f"{part.path}: this is one JSON array. Write JSON Lines: one object on each line, no brackets."
            )
    lines = place_in_parts([row_namer(str(part.path), 1) for part in parts], [text.count(b"\n") + 1 for text in texts])
    sheet = read_json_lines(b"\n".join(texts), name, lines)
    if not any(part.partition for part in parts) or sheet.problems:
        return sheet
    headers = shared_headers(parts, [sheet.headers] * len(parts))
    rows = [sum(1 for _ in re.finditer(rb"(?m)^[ \t\r\f]*\S", text)) for text in texts]

    def chunks(position: int) -> Iterator[pa.Array]:
        if position < len(sheet.headers):
            return sheet.chunks(position)
        return (part.partition_column(headers[position], count) for part, count in zip(parts, rows))

    return dataclasses.replace(sheet, headers=headers, chunks=chunks)


def _joined(name: str, parts: list[Part], sheets: Sequence[Sheet]) -> Sheet:
    for part, sheet in zip(parts, sheets):
        sheet.raise_problems()
        if sheet.delimiter != sheets[0].delimiter:
            raise InputError(f"{part.path}: its delimiter differs from that of {parts[0].path}. Use one.")
    parts = [part._replace(data=None) for part in parts]
    headers = shared_headers(parts, [sheet.headers for sheet in sheets])

    def chunks(position: int, verbatim: bool = False) -> Iterator[pa.Array]:
        header = headers[position]
        for part, sheet in zip(parts, sheets):
            if header not in sheet.headers:
                yield part.partition_column(header, sheet.rows)
            else:
                at = position if sheet.headers == sheets[0].headers else sheet.headers.index(header)
                yield from ((verbatim and sheet.verbatim_chunks) or sheet.chunks)(at)

    rows, thousands = [sheet.rows for sheet in sheets], {sheet.thousands for sheet in sheets} - {None}
    return Sheet(
        name,
        headers,
        sum(rows),
        chunks,
        place_in_parts([sheet.place for sheet in sheets], rows),
        delimiter=sheets[0].delimiter,
        decimal_comma=any(sheet.decimal_comma for sheet in sheets),
        thousands=thousands.pop() if len(thousands) == 1 else None,
        verbatim_chunks=partial(chunks, verbatim=True),
    )
