"""Runs a page's examples as its reader would."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.serving.hosts import serving
from tests.serving.ranks import under_torchrun

# Installing and the demo have their own tests, benchmarks take minutes, and `make test` would run this test again.
NOT_RUN = ("pip install ", "silvergrace demo", "python -m benchmarks ", "make ")
PORTS = {"inference": 8080, "management": 8081, "metrics": 8082}
_COMMANDS = f"""
silvergrace() {{ {shlex.quote(sys.executable)} -m silvergrace "$@"; }}
torchrun() {{ {shlex.quote(sys.executable)} -m torch.distributed.run "$@"; }}
curl() {{ command curl --silent --show-error --fail-with-body --noproxy '*' --write-out '\\n' "$@"; }}
"""


class Reader(ExitStack):
    """Runs Python and shell examples in order. One that starts a host leaves it running, on free ports."""

    def __init__(self):
        super().__init__()
        self._addresses, self._names = {}, {"__name__": __name__}

    def python(self, code):
        script = Path(self.enter_context(TemporaryDirectory()), "example.py")  # TorchScript reads a module's source
        script.write_text(self._addressed(code), encoding="utf-8")
        exec(compile(script.read_bytes(), script, "exec"), self._names)

    def shell(self, code):
        """Runs a shell block, and returns the lines of JSON that it printed."""
        lines = [line for line in code.replace("\\\n", "").splitlines() if not line.startswith(NOT_RUN)]
        serves = shlex.split(lines.pop(), comments=True) if lines and "silvergrace serve " in lines[-1] else None
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", _COMMANDS + self._addressed("\n".join(lines))],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr
        if serves:
            self.host = self.enter_context(_host(serves))
            self._addresses = self.host.addresses
        return [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"')]

    def _addressed(self, code):
        for name, address in self._addresses.items():
            code = code.replace(f"127.0.0.1:{PORTS[name]}", address)
        assert not re.search(r"127\.0\.0\.1:808\d\b", code), "the page calls a host that it has not started"
        return code


def _host(words):
    match words:
        case ["silvergrace", "serve", path]:
            return serving(path)
        case ["torchrun", "--nproc-per-node", ranks, "--master-port", _, "-m", "silvergrace", "serve", path]:
            return under_torchrun(path, ranks)
    raise AssertionError(f"nothing starts {words}")
