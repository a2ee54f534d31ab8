"""The commands of docs/artifact.md, so that the tests run what a reader would."""

import json
import shlex
import sys
from pathlib import Path

from benchmarks.loopback import call
from tests.docs.pages import examples

_LINES = [shlex.split(line) for _, code in examples("docs/artifact.md", "Other hosts") for line in code.splitlines()]
TORCHSERVE_BODY, BARE_BODY = (words[-1].encode() for words in _LINES if words[0] == "curl")


def command(program):
    (words,) = (words for words in _LINES if words[0] == program)
    return [Path(sys.executable).with_name(program), *words[1:]]


def post(port, path, request):
    status, body = call(port, path, request if isinstance(request, bytes) else json.dumps(request).encode())
    return status, json.loads(body)
