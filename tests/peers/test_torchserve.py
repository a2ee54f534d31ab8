"""Real TorchServe, started by the manual's commands, with the package's handler as `ads` and the example as `bare`."""

import asyncio
import ipaddress
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from benchmarks.loopback import call, free_ports, serving
from silvergrace.live.pauses import Names
from silvergrace.serving.storage import models
from silvergrace.serving.storage.pause_log import PauseLog
from silvergrace.serving.storage.state import State
from tests.peers.manual import ACTIVATED, BAD, GOOD, assert_answers, body_of, lines, post, shell
from tests.released.models import NOON
from tests.serving.hosts import wait_until

INSTALLED = shutil.which("java") and shutil.which("torchserve", path=ACTIVATED["PATH"])
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not INSTALLED, reason="needs Java and the torchserve extra")]
each_handler = pytest.mark.parametrize("route", ["/predictions/ads", "/predictions/bare"])


@pytest.fixture(scope="module")
def state(clone):
    with closing(State(clone / "torchserve.state")) as state:
        models.note_served(state, "ads")
        yield state


@pytest.fixture(scope="module")
def server(clone, state):
    """Its inference port, its management port and its process."""
    _, *archiving, start, curl = lines("TorchServe")  # the extra has installed what the first line does
    shell([lines("With only torch")[0].replace("path store", "path .")], clone)
    with (clone / "examples/torchserve/model-config.yaml").open("a") as file:
        file.write(f"handler: {{state: {state.location}, name: ads}}\n")
    shell([*archiving, "mv bare.mar store"], clone)
    worker_port, *ports = free_ports(6)
    config, unused = clone / "examples/torchserve/config.properties", iter(ports)
    settings = re.sub(r"\b[78]0\d\d$", lambda _: str(next(unused)), config.read_text(), flags=re.MULTILINE)
    # Its workers' sockets need a short path, and it looks for a running TorchServe in TMPDIR.
    with tempfile.TemporaryDirectory() as scratch:
        hosts = Path(scratch, "hosts")  # so that Java asks no name server
        hosts.write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
        config.write_text(f"{settings}initial_worker_port={worker_port}\nvmargs=-Djdk.net.hosts.file={hosts}\n")
        environment = os.environ | ACTIVATED | {"TEMP": scratch, "TMPDIR": scratch}
        environment.pop("TS_CONFIG_FILE", None)
        route = "/predictions/ads"
        with serving(shlex.split(start), ports[0], route, body_of(curl), cwd=clone, env=environment) as pid:
            yield ports[0], ports[1], psutil.Process(pid)


@each_handler
def test_it_answers_as_load_does_among_bad_requests(server, model, route):
    mixed = [*BAD, *((request, None) for request in GOOD)]
    order = sorted(range(len(mixed)), key=lambda index: index % 5)
    with ThreadPoolExecutor(16) as pool:
        replies = dict(zip(order, pool.map(lambda index: post(server[0], route, mixed[index][0]), order)))
    for index, (request, word) in enumerate(mixed):
        status, found = replies[index]
        assert (status, found.get("code", 200)) == (200 if word is None else 400,) * 2, (request, found)
        assert word is None or word in found["message"]
    assert_answers([replies[index][1] for index in range(len(BAD), len(mixed))], model.retrieve(GOOD))


@pytest.mark.parametrize("time", [NOON * 1000, "1710101012345", 20260301])  # the second also reads as a day of 1710
def test_the_example_refuses_a_count_that_is_not_seconds(server, time):
    status, error = post(server[0], "/predictions/bare", {"time": time})
    assert (status, "field time" in error["message"]) == (400, True)


@each_handler
def test_the_forms_of_a_call(server, model, route, tmp_path):
    def curl(*options):
        command = ["curl", "-sS", "--noproxy", "*", f"http://127.0.0.1:{server[0]}{route}", *options]
        return json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)

    (tmp_path / "r.json").write_text(json.dumps(GOOD[0]))
    assert_answers([curl("-T", "r.json"), curl("-F", "data=@r.json")], model.retrieve(GOOD[:1] * 2))
    assert curl("-F", "data=@r.json", "-F", "filter=FALSE")["code"] == 400
    assert "Content-Type" in curl("-d", "{}")["message"]  # which TorchServe reads as a form


def test_it_batches_and_only_the_packages_handler_loads_the_package(server):
    for name in ("ads", "bare"):
        assert post(server[0], f"/predictions/{name}", {})[0] == 200
        (described,) = json.loads(call(server[1], f"/models/{name}")[1])
        mapped = psutil.Process(described["workers"][0]["pid"]).memory_maps()
        assert (described["batchSize"], any("llvmlite" in part.path for part in mapped)) == (64, name == "ads")


def test_every_socket_is_on_loopback(server):
    sockets = [one for process in server[2].children(recursive=True) for one in process.net_connections()]
    assert sum(one.status == psutil.CONN_LISTEN for one in sockets) >= 5
    for end in (end for one in sockets for end in (one.laddr, one.raddr) if end):
        assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback


def test_it_follows_the_state_and_answers_503_once_it_cannot(server, state):
    def ask():
        return post(server[0], "/predictions/ads", GOOD[0])

    first = ask()[1]["ids"][0]
    asyncio.run(PauseLog(state, "ads").pause(Names([first], [], [])))
    wait_until(lambda: first not in ask()[1]["ids"])
    models.drop(state, "ads")
    wait_until(lambda: ask()[0] == 503)
