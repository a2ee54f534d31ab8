"""Starting, stopping, dying and starting again."""

import asyncio
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import psutil
import pytest

from silvergrace.serving.experiments.store import ExperimentStore
from silvergrace.serving.storage.state import State
from silvergrace.serving.supervisor import upsert_body
from tests.released.models import state_path
from tests.serving.faults import change_every_file, experiments_of, remember
from tests.serving.hosts import FREE_PORTS, REQUEST, SYSTEM_ALLOCATOR, has_ended, has_role, running, serving, wait_until

TOKENS = {"SILVERGRACE_INFERENCE_TOKEN": "ask", "SILVERGRACE_MANAGEMENT_TOKEN": "rule"}
EXPERIMENT = {"arms": [{"name": "a", "weight": 1}, {"name": "b", "weight": 0, "mode": "ann"}]}


def test_a_dead_worker_makes_the_host_unready_and_is_restarted_from_the_file_that_it_had(host, store, files, request):
    worker, before, restarts = host.worker(), host.predict().json, host.metric("restarts_total", process="worker")
    kept = (store / "ads/9.pt").rename(store / "kept")
    request.addfinalizer(lambda: kept.rename(store / "ads/9.pt"))
    shutil.copy(files["10"], store / "ads/9.pt")
    worker.suspend()
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(host.predict)
        wait_until(lambda: host.metric("queue_depth") == 1)
        worker.kill()
        assert held.result().status == 503
    host.await_ping(503)
    probes = ("/ping", "/v2/health/ready", "/v2/models/ads/ready", "/v2/health/live")
    assert [host.call("GET", path).status for path in probes] == [503, 503, 503, 200]
    assert host.predict(model="ads/10").status == 200
    host.await_ping(200)
    assert host.predict().json == before
    assert host.metric("restarts_total", process="worker") == restarts + 1


def test_connections_wait_for_a_dead_front_end_to_be_restarted(host):
    front_ends = host.children("front_end")
    for one in front_ends:
        one.kill()
    wait_until(lambda: all(map(has_ended, front_ends)))
    assert host.predict().status == 200


def refuses_connections(host):
    try:
        host.call("GET", "/ping")
    except ConnectionError:
        return True
    return False


@pytest.mark.slow
def test_choices_and_experiments_outlive_a_kill_and_sigterm_drains(make_store, models):
    store = make_store()
    (store / "ads/11.pt").write_bytes(b"half a copy")
    (store / "other").mkdir()
    for name in ("other/1.pt", "other/my model.pt"):
        (store / name).write_bytes(b"half a copy")
    with closing(State(store / ".state")) as state:
        change_every_file(state, "0", "other")  # a model that is skipped keeps no other from starting
        with state.transaction("state.db") as writer:
            writer.execute("DELETE FROM defaults")
    with serving(store) as host:
        assert ('"model skipped"' in host.log(), "my model.pt" in host.log()) == (True, True)
        assert host.predict().json["model_version"] == models["10"].manifest["model_version"]
        assert host.promote(9).status == 200
        children = host.children()
        started = host.manage("PUT", "/experiments/ads/e", body=EXPERIMENT).json
        assert started.pop("behind") == []
        outcomes = {"outcomes": [{"user_id": "u", "metric": "clicks"}]}
        assert host.manage("POST", "/experiments/ads/e/outcomes", body=outcomes).status == 200
        front_ends = host.children("front_end")
        host.process.send_signal(signal.SIGSTOP)  # so that this exposure is not stored before the kill
        assert "arm" in host.predict(REQUEST | {"user_id": "killed"}).json
        for process in (*front_ends, host.process):
            process.kill()
        wait_until(lambda: all(map(has_ended, children)))
    with serving(store) as host, ThreadPoolExecutor(1) as pool:
        assert host.predict().json["model_version"] == models["9"].manifest["model_version"]
        assert host.manage("GET", "/experiments/ads").json == {"experiments": [started]}
        worker, children = host.worker(), host.children()
        worker.suspend()
        held = pool.submit(host.predict, REQUEST | {"user_id": "u"})
        wait_until(lambda: host.metric("queue_depth") == 1)
        slow = HTTPConnection(host.addresses["inference"], timeout=20)
        slow.request("POST", "/predictions/ads", headers={"Content-Length": "2", "Expect": "100-continue"})
        assert slow.sock.recv(1, socket.MSG_PEEK)  # the host has begun the call
        os.killpg(host.process.pid, signal.SIGTERM)
        wait_until(lambda: refuses_connections(host))
        worker.resume()
        slow.send(b"{}")
        with closing(slow):
            assert slow.getresponse().status == 200
        # The worker has the last word: on a slow machine, that the request has waited too long.
        assert held.result().status == 200 or "waited too long" in held.result().json["message"]
        assert host.process.wait(60) == 0
        assert all(map(has_ended, children))
    with closing(State(store / ".state")) as state:
        found = asyncio.run(ExperimentStore(state).analyse(experiments_of(state).find("ads", "e")))
    assert (sum(arm.users for arm in found.arms), sum(arm.requests for arm in found.arms)) == (2, 2)
    assert [(metric.name, metric.unexposed_users) for metric in found.metrics] == [("clicks", 0)]


def test_tokens_and_a_single_file(files, tmp_path):
    (tmp_path / "other.pt").touch()
    with closing(State(tmp_path / "other.pt.state")) as state:
        change_every_file(state, "sku-1", "other")  # which this file lacks, so it starts
    with serving(shutil.copy(files["10"], tmp_path), **TOKENS) as host:
        for port, method, path, expected in [
            ("inference", "POST", "/predictions/second", [401, 401, 200, 401]),
            ("inference", "GET", "/v2/models/second/versions/1", [401, 401, 200, 401]),
            ("inference", "GET", "/ping", [200] * 4),
            ("inference", "GET", "/v2/health/ready", [200] * 4),
            ("management", "GET", "/models", [401, 401, 401, 200]),
            ("management", "POST", "/models?url=ads/9.pt", [401, 401, 401, 400]),
            ("management", "PUT", "/models/second/1/set-default", [401, 401, 401, 200]),
            ("management", "PUT", "/experiments/second/e", [401, 401, 401, 400]),
            ("metrics", "GET", "/metrics", [401, 401, 200, 200]),
        ]:
            headers = [{}, *({"Authorization": f"Bearer {token}"} for token in ("askÿ", "ask", "rule"))]
            assert [host.call(method, path, {}, one, port).status for one in headers] == expected, path
        assert sorted(os.listdir(tmp_path)) == ["other.pt", "other.pt.state", "second.pt"]
        assert host.manage("PUT", "/experiments/second/e", body=EXPERIMENT, headers=headers[-1]).status == 200
        assert (tmp_path / "second.pt.state/state.db").exists()


@pytest.mark.slow
def test_mistakes_at_the_start(host, store, files, tmp_path):
    (tmp_path / "copies/of").mkdir(parents=True)
    for name in ("ads.pt", "copy.pt"):
        shutil.copy(files["9"], tmp_path / "copies/of" / name)
    shutil.copytree(state_path(1), tmp_path / "copies/of/ads.pt.state")
    (tmp_path / "bad.pt").write_bytes(b"text")
    (tmp_path / "chosen/ads").mkdir(parents=True)
    shutil.copy(files["9"], tmp_path / "chosen/ads/2.pt")
    with closing(State(tmp_path / "chosen/.state")) as state:
        remember(state, "ads", "1", as_default=True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for args, word in [
            ([tmp_path / "missing"], "does not exist"),
            ([tmp_path], "holds no model"),
            ([tmp_path / "bad.pt"], "not a silvergrace artifact"),
            ([tmp_path / "chosen"], "copy the version that should serve to ads/1.pt"),
            ([tmp_path / "copies/of/copy.pt"], "ads.pt.state holds pauses or edits that may be its own"),
            ([store], "no other host uses"),
            ([files["9"], "--port", host.addresses["inference"].split(":")[1]], "--port"),
            ([files["9"], "--metrics-port", taken.getsockname()[1]], "--metrics-port"),
        ]:
            with running("-m", "silvergrace", "serve", *FREE_PORTS, *args) as (process, log):
                assert process.wait(120) == 2, log()
                assert word in log().splitlines()[-1]
                assert "Traceback" not in log()


@pytest.mark.slow
def test_the_host_needs_nothing_in_its_temporary_folder(make_store, tmp_path):
    (temporary := tmp_path / ("t" * 120)).mkdir()  # too long for a socket's path
    with serving(make_store(), TMPDIR=str(temporary)) as host:
        assert host.predict().status == host.manage("PUT", "/experiments/ads/e", body=EXPERIMENT).status == 200
        assert list(temporary.glob("silvergrace*")) == []
        shutil.rmtree(temporary)
        temporary.touch()  # nothing can be made there now, as on a full disk
        children = host.children()
        for child in children:
            child.kill()
        wait_until(lambda: all(map(has_ended, children)))
        wait_until(lambda: host.predict(REQUEST | {"user_id": "u"}).status == 200)
        assert host.promote(9).status == host.predict().status == 200
        body = json.dumps({"items": [{"item_id": "sku-1", "end": None}]}).ljust(upsert_body.THREAD_BYTES + 1)
        assert host.manage("POST", "/catalog/ads/upsert", body=body).json["updated"] == 1
        assert host.change("delete", item_ids=["sku-2"]).status == 200
        assert host.metric("http_responses_total", status="200") == 3
        assert host.manage("GET", "/traffic").json["responses"]["200"] == 3
        wait_until(lambda: host.manage("GET", "/experiments/ads/e").json["analysis"]["arms"][0]["users"] == 1)
        host.process.terminate()
        assert host.process.wait(60) == 0, host.log()


def test_ctrl_c_during_the_start(files):
    with running("-m", "silvergrace", "serve", *FREE_PORTS, files["9"], **SYSTEM_ALLOCATOR) as (process, log):
        children = psutil.Process(process.pid).children
        wait_until(
            lambda: any(child.memory_info().rss > 12 * 2**20 and has_role(child, "front_end") for child in children())
        )
        os.killpg(process.pid, signal.SIGINT)
        assert (process.wait(120), "Traceback" in log()) == (0, False), log()


SMALL_DEMO = """
import sys
from silvergrace.cli import demo, hosting, main
from silvergrace.publish.demo import generate_world
demo.generate_world = lambda: generate_world(users=20)
hosting.DEMO_PORTS = (0, 0, 0)
main(sys.argv[1:])
"""


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.slow
def test_the_demos_curl_line_works(tmp_path):
    with running("-c", SMALL_DEMO, "demo", "--serve", "--out", tmp_path, "--device", "cpu") as (process, log):
        line = next((line for line in process.stdout if line.startswith("  curl ")), None)
        assert line, log()
        answer = subprocess.run([*shlex.split(line), "--noproxy", "*"], capture_output=True, check=True).stdout
        assert len(json.loads(answer)["ids"]) == 3
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
