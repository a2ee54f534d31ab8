"""`silvergrace explain`: one request in, and one JSON object out."""

import json
import sys
from pathlib import Path

from silvergrace.charsets import to_utf8
from silvergrace.engine import Engine
from silvergrace.errors import InputError
from silvergrace.fields import read_id
from silvergrace.json_lines import decode_object
from silvergrace.request import parse_request


def run_explain(model: Path, path: Path, item_id: str, device: str | None) -> None:
    name, data = ("standard input", sys.stdin.buffer.read()) if str(path) == "-" else (str(path), path.read_bytes())
    text, item_id = to_utf8(data, name), read_id(item_id, "ITEM_ID")
    try:
        raw = decode_object(text, "Write one whole JSON object, and nothing else.")
        request = parse_request(raw)  # first, as a mistake in it should not wait for a large model
    except InputError as error:
        raise _located(name, str(error)) from None
    engine = Engine(model, device, "auto")
    try:
        print(json.dumps(engine.explain(request, item_id)))
    except InputError as error:
        raise _located(name, str(error)) from None


def _located(name: str, message: str) -> InputError:
    return InputError(f"{name}{',' if message.startswith('field ') else ':'} {message}")
