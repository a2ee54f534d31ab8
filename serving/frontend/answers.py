"""A worker's arrays as the JSON of a response. No id or score becomes a Python object on the way."""

from collections.abc import Sequence

import msgspec
import numpy as np

from silvergrace.request.response import source_names
from silvergrace.runtime.encoding.parts import read_only
from silvergrace.serving.frontend import json_arrays
from silvergrace.serving.worker.commands import InferResult

_CODES = [(name, code) for code, name in enumerate(source_names()) if name]
_NAME_OFFSETS = read_only(np.cumsum([0, *map(len, source_names())], dtype=np.int32))
_SOURCES = [(0, np.frombuffer("".join(source_names()).encode(), np.uint8), _NAME_OFFSETS)]


def count_sources(answer: InferResult) -> dict[str, int]:
    if answer.mode != "hybrid":
        return {answer.mode: len(answer.sources)}
    return {name: answer.sources.count(code) for name, code in _CODES}


def to_json(answer: InferResult, model_version: str, tables: Sequence[json_arrays.Table] = (), **more: str) -> bytes:
    """The JSON of `Response.to_dict`, with the keys `more` too. An answer with rows needs the `id_tables`."""
    count = len(answer.sources)
    ids: bytes | memoryview = b""
    if isinstance(answer.ids, list):
        ids = json_arrays.inside(answer.ids)
    elif answer.are_rows:
        ids = json_arrays.strings(tables, np.frombuffer(answer.ids, np.int32))
    elif count:
        ids = json_arrays.slots(np.frombuffer(answer.ids, np.int64).reshape(count, -1))
    if answer.mode == "hybrid":
        sources = json_arrays.strings(_SOURCES, read_only(np.frombuffer(answer.sources, np.int8).astype(np.int32)))
    else:
        sources = (b'"%b",' % answer.mode.encode() * count)[:-1]
    scores = json_arrays.numbers(answer.scores)
    rest = msgspec.json.encode({"mode": answer.mode, "model_version": model_version, **more})
    rest = b'%b,"fields":%b}' % (rest[:-1], answer.fields) if answer.fields else rest
    return b"".join([b'{"ids":[', ids, b'],"scores":[', scores, b'],"sources":[', sources, b"],", rest[1:]])


def warm_up() -> None:
    """Loads the compiled loops, which the first response would otherwise wait for."""
    to_json(InferResult("hybrid", bytes(4), b"\1", bytes(8)), "")
