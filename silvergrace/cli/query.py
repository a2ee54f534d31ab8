"""`silvergrace query` and `silvergrace explain`: one line of JSON out for each request in, in the same order."""

import io
import json
from pathlib import Path
from typing import Any

from silvergrace.cli.following import loaded
from silvergrace.cli.lines import available_lines, decode_line, located, opened
from silvergrace.errors import InputError
from silvergrace.explain.reasons import explain
from silvergrace.live.engine import LiveEngine
from silvergrace.request.parsing import parse_request
from silvergrace.request.values import read_id
from silvergrace.runtime.index import Prepared
from silvergrace.text.charsets import read_short_text
from silvergrace.text.json_lines import decode_object

BATCH = 64  # requests answered between two writes


def run_query(model: Path, requests: Path | None, device: str | None, state: str | None, name: str | None) -> None:
    # The requests first, as a wrong path should not wait for a large model.
    with opened(requests) as (stream, place), loaded(model, device, state, name) as engine:
        _answer_all(engine, stream, place)


def run_explain(model: Path, path: Path, item_id: str, device: str | None) -> None:
    with opened(path) as (file, name):
        text, item_id = read_short_text(file, name), read_id(item_id, "ITEM_ID")
    with located(name):  # first, as a mistake in it should not wait for a large model
        request = parse_request(decode_object(text, "Write one whole JSON object, and nothing else."))
    engine = LiveEngine(model, device, "auto")
    with located(name):
        print(json.dumps(explain(engine, request, item_id)))


def _answer_all(engine: LiveEngine, stream: io.BufferedReader, name: str) -> None:
    total = refused = 0
    first_error = ""
    for lines in available_lines(stream, name):
        for start in range(0, len(lines), BATCH):
            replies = _answer(engine, lines[start : start + BATCH], name)
            print("\n".join(map(json.dumps, replies)), flush=True)
            errors = [reply["error"] for reply in replies if "error" in reply]
            first_error = first_error or next(iter(errors), "")
            total += len(replies)
            refused += len(errors)
    if refused:
        raise InputError(f"{refused:,} of {total:,} requests could not be answered. The first: {first_error}")


def _answer(engine: LiveEngine, lines: list[tuple[int, bytes]], name: str) -> list[dict[str, Any]]:
    replies: dict[int, dict[str, Any]] = {}
    prepared = {}
    for number, line in lines:
        try:
            prepared[number] = _prepare(engine, line, f"{name}, line {number}")
        except InputError as error:
            replies[number] = {"error": str(error)}
    if prepared:
        responses = engine.answer(list(prepared.values()))
        replies |= {number: response.to_dict() for number, response in zip(prepared, responses, strict=True)}
    return [replies[number] for number, _ in lines]


def _prepare(engine: LiveEngine, line: bytes, place: str) -> Prepared:
    request = decode_line(line, place)
    with located(place):
        return engine.prepare(request)
