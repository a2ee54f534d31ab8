"""The management port of a real host."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import quote

import pytest

from tests.artifact.damage import flip_a_bit_of_a_tensor, raise_the_format_version, truncate
from tests.serving.hosts import REQUEST, has_ended, wait_until


@contextmanager
def under_load(host):
    """Yields the list that the answers join. Any call that fails, fails the test."""
    calls, stop = [], threading.Event()

    def client():
        while not stop.is_set():
            calls.append(host.infer([REQUEST] * 3))

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client) for _ in range(4)]
        try:
            yield calls
        finally:
            stop.set()
            for one in clients:
                one.result()


def test_twenty_switches_under_load_lose_no_request_and_mix_no_versions(host, models):
    names = {version: model.manifest["model_version"] for version, model in models.items()}
    ids = {names[version]: model.retrieve([REQUEST])[0].ids for version, model in models.items()}
    with under_load(host) as calls:
        for version in ["10", "9"] * 10:
            assert host.promote(version).status == 200
            assert host.predict().json["model_version"] == names[version]
            wait_until(lambda enough=len(calls) + 8: len(calls) >= enough, 30)  # noqa: B008
    assert {call[0]["model_version"] for call in calls} == set(ids)
    for call in calls:
        assert [answer["ids"] for answer in call] == [ids[call[0]["model_version"]]] * 3


@pytest.mark.slow
def test_a_version_is_unloaded_and_loaded_under_load_and_a_later_rollback_wins(host, models):
    assert host.promote(10).status == 200
    worker = host.worker()
    with under_load(host) as calls:
        wait_until(lambda: calls)
        assert host.promote(9).status == 200
        wait_until(lambda: host.metric("queue_depth", version="10") == 0)
        worker.suspend()
        with ThreadPoolExecutor(2) as pool:
            held = pool.submit(host.predict, model="ads/10")
            wait_until(lambda: host.metric("queue_depth", version="10") == 1)
            unloading = pool.submit(host.manage, "DELETE", "/models/ads/10")
            wait_until(lambda: host.manage("GET", "/models/ads/10").status == 404)
            assert (host.promote(9).status, held.done(), unloading.done()) == (200, False, False)
            worker.resume()
            assert held.result().status == 200 or "waited too long" in held.result().json["message"]
            assert unloading.result().status == 200
        assert has_ended(worker)
        assert host.predict(model="ads/10").status == 404
        loads = host.log().count('"loading"')
        with ThreadPoolExecutor(1) as pool:
            overtaken = pool.submit(host.promote, 10)
            wait_until(lambda: host.log().count('"loading"') > loads)
            assert host.promote(9).status == 200
            assert overtaken.result().status == 409
    answers = [host.predict(model=model).json["model_version"] for model in ("ads", "ads/10")]
    assert answers == [models[version].manifest["model_version"] for version in ("9", "10")]


@pytest.mark.parametrize(
    ("damage", "word"),
    [(truncate, "truncated"), (flip_a_bit_of_a_tensor, "checksum"), (raise_the_format_version, "newer")],
)
def test_a_bad_file_is_refused_and_the_old_version_keeps_serving(host, store, damage, word):
    before, children = host.predict().json, host.children()
    damage(shutil.copy(store / "ads/9.pt", store / "ads/11.pt"))
    for reply in (host.manage("POST", "/models?url=ads/11.pt"), host.promote(11)):
        assert reply.status == 400
        assert word in reply.json["message"]
    assert (host.predict().json, host.children()) == (before, children)


def test_only_files_inside_the_store_load(host, store, files):
    (store / "ads/link.pt").symlink_to(files["10"])
    outside = ["../other", f"../{files['10'].parent.name}/second.pt", str(files["10"]), f"file://{files['10']}"]
    loads = host.log().count('"loading"')
    for url in [
        *outside,
        f"http://{host.addresses['metrics']}/ads/9.pt",
        "ads/../ads/9.pt",
        "ads/link.pt",
        "a/\0.pt",
        "",
    ]:
        assert host.manage("POST", f"/models?url={quote(url)}").status == 400, url
    assert host.manage("PUT", "/models/ads/..%2Fads%2F9/set-default").status == 400
    assert host.manage("POST", "/models?url=ads/12.pt").status == 404
    assert host.log().count('"loading"') == loads


def test_a_loaded_version_whose_file_has_changed(host, store, files):
    try:
        shutil.copy(files["9"], store / "ads/10.pt")
        assert host.manage("POST", "/models?url=ads/10.pt").status == host.promote(10).status == 409
        truncate(store / "ads/10.pt")
        assert host.promote(10).status == 200
    finally:
        shutil.copy(files["10"], store / "ads/10.pt")


def test_listing(host, store):
    shutil.copy(store / "ads/9.pt", store / "ads/8.pt")
    (listed,) = host.manage("GET", "/models").json["models"]
    assert {"8", "9", "10"} & set(listed.pop("available")) == {"8"}
    assert listed == {"modelName": "ads", "modelUrl": "ads/9.pt"}
    described = host.manage("GET", "/models/ads/all").json
    assert [(one["modelVersion"], one["default"]) for one in described] == [("9", True), ("10", False)]
    assert host.predict({"vector": [1] * described[0]["width"]}).status == 200
    assert host.manage("GET", "/models/ads").json + host.manage("GET", "/models/ads/10").json == described
    assert [host.manage("GET", path).status for path in ("/models/other", "/models/ads/3")] == [404, 404]
    assert host.manage("DELETE", "/models/ads/9").status == 400


def test_a_parameter_is_honoured_or_refused(host):
    register = "/models?url=ads/10.pt"
    usual = "model_name=ads&initial_workers=1&synchronous=True&batch_size=64&max_batch_delay=0"
    assert host.manage("POST", f"{register}&{usual}").status == 200
    assert host.manage("PUT", "/models/ads/10?min_worker=1&max_worker=1&synchronous=true").status == 200
    assert host.manage("GET", "/models?limit=1&next_page_token=0").json == host.manage("GET", "/models").json
    assert host.manage("GET", "/models?next_page_token=1").json == {"models": []}
    loading = "model_name=other initial_workers=2 synchronous=false batch_size=8 max_batch_delay=50 url=ads/9.pt"
    for method, path, parameters in [
        ("POST", f"{register}&", f"{loading} handler=h runtime=PYTHON response_timeout=5 s3_sse_kms=true"),
        ("PUT", "/models/ads?", "min_worker=0 max_worker=2 number_gpu=1 timeout=0"),
        ("GET", "/models?", "limit=0 limit=x next_page_token=-1"),
        ("GET", "/models/ads?", "customized=true"),
        ("PUT", "/models/ads/10/set-default?", "synchronous=false"),
        ("DELETE", "/models/ads/10?", "timeout=0"),
        ("GET", "/catalog/ads?", "version=10"),
    ]:
        for parameter in parameters.split():
            reply = host.manage(method, path + parameter)
            assert (reply.status, parameter.partition("=")[0] in reply.json["message"]) == (400, True), parameter
    assert "no body" in host.manage("POST", register, body={"model_name": "other"}).json["message"]
    assert [one["default"] for one in host.manage("GET", "/models/ads/all").json] == [True, False]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.example", "Origin": "http://other.example", "Sec-Fetch-Site": "same-origin"},
    ],
)
def test_another_sites_page_cannot_manage(host, headers):
    assert host.manage("PUT", "/models/ads/10/set-default", headers=headers).status == 403
    own = {"Origin": f"http://{host.addresses['management']}", "Sec-Fetch-Site": "same-origin"}
    assert host.manage("GET", "/models/ads", headers=own).json[0]["modelVersion"] == "9"
