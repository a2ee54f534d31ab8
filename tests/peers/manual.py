"""The commands of docs/hosts.md, so that the tests run what a reader would."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.loopback import call
from tests.docs.pages import examples
from tests.released.models import NOON, REQUESTS
from tests.worlds import assert_alike

JSON_VARIANTS = [
    {"user": {"Country": "US", "age": 31.0, "member": True, "interests": None}, "k": 48, "user_id": 7},
    {"user": {"age": 36}, "k": 48, "time": "2026-03-01T12:59:59+01:00", "history": [7, "sku-3"]},
    {"user": {"interests": []}, "k": None, "time": "2026-03-01T12:00:00", "filter": None},
    {"mode": "ann", "rank": False},
    {"cap": {"brand": 1}},
    {"filter": "FALSE"},
    {"k": 300},
]
_IN_MODES = [request | {"mode": mode} for request in REQUESTS for mode in ("hybrid", "ann", "generative")]
GOOD = [{"k": 4, "time": NOON} | request for request in _IN_MODES + JSON_VARIANTS]
BAD = [  # each with a word of its message
    (b"{", "Expecting"),
    (b'{"filter": "price < 20", "filter": ""}', "twice"),
    (b"[" * 100_000, ""),
    (b'{"filter": "\xff"}', ""),
    ([], "JSON object"),
    ({"filtre": "price < 20"}, "filtre"),
    ({"filter": "colour = 'red'"}, "colour"),
    ({"k": 0}, "field k"),
    ({"mode": "best"}, "field mode"),
    ({"exclude": "sku-1"}, "field exclude"),
    ({"user": {"age": {"years": 31}}}, "years"),
    ({"user": {"age": "old"}}, "age is declared a number"),
    ({"time": True}, "field time"),
    ({"vector": [1.0]}, "field vector"),
    ({"vector": [float("nan")] * 8}, "field vector"),
    ({"cap": 2}, "cap"),
]
ACTIVATED = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}


def lines(heading):
    return [line for _, code in examples("docs/hosts.md", heading) for line in code.splitlines()]


def shell(commands, folder, variables=ACTIVATED):
    script = "\n".join(commands)
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=os.environ | variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def body_of(curl):
    return shlex.split(curl)[-1].encode()


def encoded(request):
    return request if isinstance(request, bytes) else json.dumps(request).encode()


def post(port, path, request):
    status, body = call(port, path, encoded(request))
    return status, json.loads(body)


def assert_answers(found, responses):
    for one, response in zip(found, responses, strict=True):
        assert one.keys() == response.to_dict().keys(), one
        assert (one["mode"], one["model_version"]) == (response.mode, response.model_version)
        assert_alike(one, response.to_dict())
        assert sorted(one["sources"]) == sorted(response.sources)
