"""Real Triton Inference Server, installed and started by the manual's commands, and called by its own client."""

import json
import os
import platform
import shlex
import sys
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import psutil
import pytest

from benchmarks.loopback import free_ports, serving
from silvergrace.cli import main
from tests.docs.pages import examples
from tests.peers.manual import BAD, GOOD, assert_answers, encoded, lines, shell
from tests.serving import hosts

triton = pytest.importorskip("tritonclient.http")
HAS_WHEELS = (platform.system(), platform.machine()) == ("Linux", "x86_64") and sys.version_info < (3, 13)
# The tests' own installer, aimed at the new environment. uv keeps what it has unpacked.
_INSTALLER = 'uv pip "$@" --python "$VIRTUAL_ENV"' if find_spec("uv") else 'pip --python "$VIRTUAL_ENV" "$@"'
PIP = f"pip() {{ {shlex.quote(sys.executable)} -m {_INSTALLER}; }}"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HAS_WHEELS, reason="the server or NumPy 1 has no wheel")]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """An activated virtual environment that has this one's packages behind its own, so the recipe changes no other."""
    venv.create(folder := tmp_path_factory.mktemp("venv"), symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "tests.pth").write_text("\n".join(map(os.path.abspath, sys.path)))
    path = os.pathsep.join([str(folder / "bin"), os.environ["PATH"]])
    return {"VIRTUAL_ENV": str(folder), "PATH": path, "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}


@pytest.fixture(scope="module")
def host(clone):
    """Our own host, whose state the server follows."""
    with hosts.serving(clone / "demo/model.pt", "--state", clone / "triton.state") as host:
        yield host


@pytest.fixture(scope="module")
def server(clone, environment, host):
    """Its address and its process."""
    (port,) = free_ports(1)
    *making, install, name, copy, start = (
        line.replace("3.11", sysconfig.get_python_version()) for line in lines("Triton Inference Server")
    )
    settings = {"warmup_k": 100, "state": clone / "triton.state", "name": "model"}
    config = "".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{one}" }} }}\n' for key, one in settings.items()
    )
    setting = f"echo {shlex.quote(config)} >> models/ads/config.pbtxt"
    shell([*making, setting, PIP, install, name, copy], clone, environment)
    command = ["bash", "-c", f"{name}; exec {start.replace('8080', str(port))}"]
    with serving(command, port, "/v2/models/ads/ready", cwd=clone, env=os.environ | environment) as pid:
        yield f"127.0.0.1:{port}", psutil.Process(pid)


def infer(server, requests):
    tensor = triton.InferInput("request", [len(requests), 1], "BYTES")
    tensor.set_data_from_numpy(np.array([[encoded(request)] for request in requests], object))
    with triton.InferenceServerClient(server[0], network_timeout=240) as client:
        return [json.loads(text) for (text,) in client.infer("ads", [tensor]).as_numpy("response")]


def test_the_manuals_client(server, capsys):
    (code,) = (code for _, code in examples("docs/serving.md", "Inference"))
    exec(code.replace("127.0.0.1:8080", server[0]), {})
    assert capsys.readouterr().out.count("sku-") == 3


def test_a_bad_request_among_others_has_an_error_in_its_place(server, model):
    good = (GOOD * 256)[: 256 - len(BAD)]
    found = infer(server, [*good[:3], *(request for request, _ in BAD), *good[3:]])
    for error, (_, word) in zip(found[3:], BAD):
        assert word in error["error"]
    assert_answers(found[:3] + found[3 + len(BAD) :], model.retrieve(good))


def test_calls_share_batches_and_a_bad_one_gets_400_alone(server, model):
    def attempt(request):
        try:
            return infer(server, [request])[0]
        except triton.InferenceServerException as error:
            return error.status(), error.message()

    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(attempt, [one for request in GOOD for one in (request, {"k": 0})]))
    assert_answers(found[::2], model.retrieve(GOOD))
    assert {(status, message[:7]) for status, message in found[1::2]} == {("400", "field k")}
    with triton.InferenceServerClient(server[0]) as client:
        assert "dynamic_batching" in client.get_model_config("ads")


def test_every_socket_is_on_loopback(server):
    sockets = [one for process in (server[1], *server[1].children(recursive=True)) for one in process.net_connections()]
    assert {end.ip for one in sockets for end in (one.laddr, one.raddr) if end} == {"127.0.0.1"}


def test_a_hosts_pause_takes_effect_and_a_call_gets_503_once_the_state_lacks_the_model(server, host, clone):
    def status():
        try:
            infer(server, GOOD[:2])
        except triton.InferenceServerException as error:
            return error.status()

    first = infer(server, GOOD[:1])[0]["ids"][0]
    assert host.manage("POST", "/catalog/model/pause", body={"item_ids": [first]}).status == 200
    hosts.wait_until(lambda: first not in infer(server, GOOD[:1])[0]["ids"])
    host.process.terminate()
    host.process.wait(120)
    with pytest.raises(SystemExit, match="0"):
        main(["state", "drop", str(clone / "triton.state"), "model"])
    hosts.wait_until(lambda: status() == "503")
