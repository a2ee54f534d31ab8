"""The real host, in processes of its own on free ports of loopback."""

import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
FREE_PORTS = ("--port", "0", "--management-port", "0", "--metrics-port", "0")
REQUEST = {"history": ["sku-4"], "user": {"country": "US", "age": 31}, "k": 5, "time": 1772366400}
SYSTEM_ALLOCATOR = {"LD_PRELOAD": "", "PYTHONMALLOC": "pymalloc"}  # which CI replaces, for speed
_HOST = """
from silvergrace.cli import main
from silvergrace.serving.supervisor import process as supervisor
supervisor._count_front_ends = lambda: {}  # whatever the machine's cores
main()
"""


class Reply(NamedTuple):
    status: int
    body: bytes
    headers: http.client.HTTPMessage

    @property
    def json(self):
        return json.loads(self.body)


def tensor(requests):
    data = [json.dumps(request) for request in requests]
    return {"inputs": [{"name": "request", "datatype": "BYTES", "shape": [len(data)], "data": data}]}


def wait_until(holds, seconds=120):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def has_role(process, role):
    return f"{role.replace('_', '')}.process" in process.cmdline()


@contextmanager
def running(*args, **variables):
    """Runs Python with these arguments. It yields the process, and a function that reads its standard error."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_TOKEN")}
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        path = os.pathsep.join([str(Path(__file__).with_name("lean")), *sys.path])
        environment |= {"PYTHONPATH": path, "TMPDIR": scratch, "OMP_NUM_THREADS": "1"} | variables
        command = [sys.executable, *map(str, args)]
        pipes = {"stdout": subprocess.PIPE, "stderr": log, "text": True}
        with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
            try:
                yield process, Path(log.name).read_text
            finally:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(60)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, 9)


@contextmanager
def serving(path, *options, device="cpu", first="", front_ends=1, **variables):
    """Starts a host. `first` is Python that the supervisor runs before it starts."""
    code = first + _HOST.format(front_ends)
    with running("-c", code, "serve", path, *FREE_PORTS, "--device", device, *options, **variables) as started:
        yield Host(*started)


class Host:
    def __init__(self, process, log):
        self.process, self.log = process, log
        line = process.stdout.readline()
        assert line, log()
        self.addresses = {port: urlsplit(url).netloc for port, url in json.loads(line).items()}

    def call(self, method, path, body=None, headers=(), port="inference"):
        with closing(http.client.HTTPConnection(self.addresses[port], timeout=240)) as connection:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, dict(headers))
            response = connection.getresponse()
            return Reply(response.status, response.read(), response.headers)

    def predict(self, request=REQUEST, model="ads", **options):
        return self.call("POST", f"/predictions/{model}", request, **options)

    def infer(self, requests, version=None):
        reply = self.call("POST", f"/v2/models/ads{f'/versions/{version}' if version else ''}/infer", tensor(requests))
        assert reply.status == 200, f"{reply.body} {self.log()[-3000:]}"
        return [json.loads(text) for text in reply.json["outputs"][0]["data"]]

    def manage(self, method, path, **options):
        return self.call(method, path, port="management", **options)

    def promote(self, version):
        return self.manage("PUT", f"/models/ads/{version}/set-default")

    def change(self, action, **body):
        return self.manage("POST", f"/catalog/ads/{action}", body=body)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.call("GET", "/metrics", port="metrics").body.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == f"silvergrace_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def await_ping(self, status):
        """Waits until every front end gives this status. Each connection reaches one of them at random."""
        wait_until(lambda: all(self.call("GET", "/ping").status == status for _ in range(20)))

    def children(self, role=""):
        return [one for one in psutil.Process(self.process.pid).children() if not role or has_role(one, role)]

    def worker(self):
        """The process of the default version."""
        return psutil.Process(self.manage("GET", "/models/ads").json[0]["workers"][0]["pid"])
