"""Requests from a file or a pipe. Lines are handed on as soon as they arrive."""

import codecs
import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from silvergrace.errors import InputError
from silvergrace.limits import MAX_JSON_BYTES
from silvergrace.text.charsets import TOO_LONG, to_utf8, unzipped
from silvergrace.text.json_lines import decode_object

READ_BYTES = 1 << 20
_ENDLESS = 8 * MAX_JSON_BYTES  # the end of a line is not waited for beyond this
_NOT_TEXT = (b"PAR1", b"PK\x03\x04")


@contextmanager
def opened(path: Path | None) -> Iterator[tuple[io.BufferedReader, str]]:
    """The file, and its name for messages."""
    if path is None or str(path) == "-":
        yield cast(io.BufferedReader, sys.stdin.buffer), "standard input"
    elif path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, or for `query` on a table in parts give --out.")
    else:
        with path.open("rb") as file:
            yield file, str(path)


@contextmanager
def located(place: str) -> Iterator[None]:
    """Says where the request is that a mistake is in."""
    try:
        yield
    except InputError as error:
        raise InputError(locate(place, error)) from None


def locate(place: str, error: InputError) -> str:
    return f"{place}{',' if str(error).startswith('field ') else ':'} {error}"


def decode_line(line: bytes, place: str) -> dict[str, Any]:
    if len(line) > MAX_JSON_BYTES:
        raise InputError(f"{place}: {TOO_LONG} Send less in one request.")
    text = to_utf8(line, place)
    with located(place):
        return decode_object(text)


def available_lines(file: io.BufferedReader, name: str) -> Iterator[list[tuple[int, bytes]]]:
    """Yields the numbered lines that each read completes, so a person who types a line is not kept waiting.

    Blank lines are left out, and a line over `MAX_JSON_BYTES` is cut soon after that. UTF-16 is turned into UTF-8;
    other bytes pass as they are, to be judged line by line.
    """
    count = size = 0
    unfinished: list[bytes] = []
    for text in _text(file, name):
        first, *lines = text.encode(errors="surrogateescape").split(b"\n")
        if size <= MAX_JSON_BYTES:
            unfinished.append(first)
        size += len(first)
        if size > _ENDLESS:
            raise InputError(f"{name}, line {count + 1}: {TOO_LONG} Write one JSON object on each line.")
        if lines:
            *lines, rest = b"".join(unfinished), *lines
            numbered = enumerate(lines, count + 1)
            yield [(number, line) for number, line in numbered if line.strip() or len(line) > MAX_JSON_BYTES]
            count, size, unfinished = count + len(lines), len(rest), [rest]


def _text(file: io.BufferedReader, name: str) -> Iterator[str]:
    with unzipped(file, name) as stream:
        data = stream.read1(READ_BYTES)
        if data.startswith(_NOT_TEXT):  # each of its lines would get an error
            raise InputError(
                f"{name}: this is a Parquet or zip file. Give requests as text, one JSON object a line, or name a "
                "Parquet file of them and give --out."
            )
        encoding = json.detect_encoding(data)
        characters = codecs.getincrementaldecoder(encoding)("surrogateescape" if "-8" in encoding else "strict")
        decoder = io.IncrementalNewlineDecoder(characters, translate=True)
        try:
            while data:
                yield decoder.decode(data)
                data = stream.read1(READ_BYTES)
            yield decoder.decode(b"", final=True) + "\n"
        except UnicodeError:
            raise InputError(f"{name}: this is not valid {encoding.upper()} text. Save it as UTF-8.") from None
