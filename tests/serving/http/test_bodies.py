"""Decoding the body of a call."""

import json
import random

from silvergrace.errors import InputError
from silvergrace.serving.http import bodies

KEYS = ['"a"', '"\\u0061"', '"b"', '"c"', '"d:"', '":"']
SCALARS = [
    *["1", "-0", "-0.0", "0.1", "1E2", "5e-324", "1e-999", "1e999", "9" * 19, "-" + "9" * 19, "9" * 30, "9" * 5000],
    *[
        "NaN",
        "-Infinity",
        "null",
        "true",
        "01",
        "1.",
        '"x"',
        '"12:00"',
        '"\\":"',
        '"é"',
        '"\\ud800"',
        '"\\u0000"',
        '"\t"',
    ],
]


def draw_object(draw, depth=0):
    def value():
        kind = draw.randrange(10)
        return (
            draw_object(draw, depth + 1)
            if kind < 2 - depth // 2
            else f"[{value()}]"
            if kind == 2
            else draw.choice(SCALARS)
        )

    pairs = [draw.choice(KEYS) + draw.choice([":", ": ", " :", "\n:"]) + value() for _ in range(draw.randrange(4))]
    return "{" + ",".join(pairs) + "}"


def outcome(decode, body):
    try:
        return repr(decode(body))
    except InputError as error:
        return str(error)


def test_a_request_decodes_as_any_other_body_does():
    draw = random.Random(0)
    odd = [
        b"",
        b"[]",
        b"{} {}",
        b'\xef\xbb\xbf{"k": 1}',
        b'{"a": "\xff"}',
        b'{"a": "\xed\xa0\x80"}',
        b'{"a":' + b"[" * 10**5,
    ]
    for body in [*odd, *(draw_object(draw).encode() for _ in range(5000))]:
        assert outcome(bodies.decode_request, body) == outcome(bodies.decode_body, body), body


def test_a_usual_request_is_decoded_once(monkeypatch):
    request = {"history": ["sku:4"], "user": {"age": 30}, "cap": {"brand": 2}, "time": "2026-03-01T12:00:00Z"}
    monkeypatch.delattr(bodies, "decode_body")
    assert bodies.decode_request(json.dumps(request).encode()) == request
