"""Text files as editors, spreadsheets and gzip save them."""

import codecs
import gzip
import io
import json
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from silvergrace.errors import InputError
from silvergrace.limits import MAX_JSON_BYTES

log = logging.getLogger("silvergrace")

TOO_LONG = f"this is longer than the limit of {MAX_JSON_BYTES >> 20} MB."


@contextmanager
def unzipped(file: io.BufferedReader, name: str) -> Iterator[io.BufferedIOBase]:
    try:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{name}: this file is damaged or cut short. Write or copy it again.") from None


def read_short_text(file: io.BufferedReader, name: str) -> bytes:
    """A config or a request, as UTF-8."""
    with unzipped(file, name) as stream:
        data = stream.read(MAX_JSON_BYTES + 1)
    if len(data) > MAX_JSON_BYTES:
        raise InputError(f"{name}: {TOO_LONG} Check that it is the right file.")
    return to_utf8(data, name)


def to_utf8(data: bytes, name: str) -> bytes:
    """The text as valid UTF-8 with no byte-order mark. `name` says where it is from, for messages."""
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        try:
            return data.decode(encoding).encode()
        except UnicodeError:
            raise InputError(f"{name}: this is not valid {encoding.upper()} text. Save it as UTF-8.") from None
    data = data.removeprefix(codecs.BOM_UTF8)
    if data.isascii():
        return data
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return _from_windows(data, name, error.start)
    return data


def _from_windows(data: bytes, name: str, first_bad: int) -> bytes:
    # Reading a file that is partly UTF-8 as Windows-1252 would garble that part in silence.
    if data.decode(errors="ignore").isascii() and b"\0" not in data:
        try:
            text = data.decode("cp1252")
        except UnicodeDecodeError as error:
            first_bad = error.start
        else:
            log.warning("%s is not UTF-8, so it is read as Windows-1252.", name)
            return text.encode()
    line = data.count(b"\n", 0, first_bad) + 1
    place = f"{name}, line {line}" if b"\n" in data else name
    raise InputError(f"{place}: byte 0x{data[first_bad]:02x} is not valid text. Save the file as UTF-8.")
