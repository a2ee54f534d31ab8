"""The inference and metrics ports of a real host."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import silvergrace
from silvergrace.serving import limits
from tests.released.models import REQUESTS
from tests.serving.hosts import REQUEST, has_role, serving, tensor, wait_until

FIELDS = ["price", "brand", "start", "item_id"]
MIXED = [
    REQUEST | request | {"mode": mode, "k": k}
    for request in [*REQUESTS, {"cap": {"brand": 1}}, {"candidates": ["sku-5", "sku-10", 'né"w-5'], "fields": FIELDS}]
    for mode, k in (("hybrid", 5), ("ann", 300), ("generative", 2))
]


def assert_same(answers, model, requests):
    for answer, response in zip(answers, model.retrieve(requests), strict=True):
        assert answer == response.to_dict() | {"scores": pytest.approx(response.scores.tolist(), abs=1e-4)}


@pytest.mark.parametrize("version", ["9", "10"])
def test_answers_are_those_of_retrieve(host, models, version):
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda request: host.predict(request, f"ads/{version}").json, MIXED))
    assert_same(answers, models[version], MIXED)


def test_different_requests_share_a_batch(host, models):
    batches, requests = host.metric("batch_size_count"), host.metric("batch_size_sum")
    assert_same(host.infer(MIXED), models["9"], MIXED)
    assert host.metric("batch_size_sum") - requests == len(MIXED)
    assert host.metric("batch_size_count") - batches < len(MIXED) / 2


def test_a_malformed_filter_fails_alone(host):
    requests = [REQUEST, REQUEST | {"filter": "price <"}, REQUEST]
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(host.predict, requests))
    assert [reply.status for reply in replies] == [200, 400, 200]
    first, error, last = host.infer(requests)
    assert first["ids"] == last["ids"] == replies[0].json["ids"]
    assert error["error"].startswith("field filter")
    assert replies[1].json == {"code": 400, "type": "BadRequestException", "message": error["error"]}


def test_tritonclient_at_its_defaults(host, models):
    triton = pytest.importorskip("tritonclient.http")
    with triton.InferenceServerClient(host.addresses["inference"]) as client:
        assert (client.is_server_live(), client.is_server_ready()) == (True, True)
        assert [client.is_model_ready("ads", version) for version in ("", "10", "11")] == [True, True, False]
        assert client.get_server_metadata()["name"] == "silvergrace"
        assert client.get_model_metadata("ads")["versions"] == ["9", "10"]
        requests = triton.InferInput("request", [len(MIXED)], "BYTES")
        requests.set_data_from_numpy(np.array([json.dumps(one).encode() for one in MIXED], dtype=object))
        for options in (
            {},
            {"model_version": "10", "outputs": [triton.InferRequestedOutput("response")]},
            {"outputs": [triton.InferRequestedOutput("response", binary_data=False)]},
            {"request_compression_algorithm": "gzip", "request_id": "r1"},
        ):
            result, version = client.infer("ads", [requests], **options), options.get("model_version", "9")
            assert result.get_response()["model_version"] == version
            assert result.get_response().get("id") == options.get("request_id")
            assert_same(map(json.loads, result.as_numpy("response")), models[version], MIXED)
        with pytest.raises(triton.InferenceServerException, match="no model 'other'"):
            client.infer("other", [requests])


@pytest.mark.parametrize(
    ("body", "word"),
    [
        (b"", "not valid JSON"),
        (b"[]", "expected an object"),
        (b'{"filter": "\xff"}', "UTF-8"),
        (b'{"k": 1, "k": 2}', "twice"),
        (b'{"vector": [NaN]}', "finite"),
        ({"vector": [1]}, "field vector"),
        ({"histroy": []}, "Did you mean 'history'"),
        ({"history": ["a"] * (limits.HISTORY + 1)}, "field history"),
        ({"history": [None] * (limits.HISTORY + 1)}, "the host's limit"),
        ({"filter": "(" * (limits.FILTER + 1)}, "characters are more than"),
        ({"exclude": ["a"] * (limits.EXCLUDE + 1)}, "field exclude"),
        *(
            ({field: [None] * (limits.EXCLUDE + 1)}, "the host's limit")
            for field in ("candidates", "exclude_campaigns")
        ),
        ({"exclude_advertisers": ["a"]}, "no column advertiser_id"),
        ({"k": 4096, "fields": ["title", "price"]}, "266,240 values"),
        ({"user": {"a": ["b"] * limits.USER_VALUES, "c": 1}}, "field user"),
    ],
)
def test_bad_requests(host, body, word):
    reply = host.predict(body)
    assert reply.status == 400
    assert word in reply.json["message"]


def test_requests_at_the_limits_are_answered(host):
    large = {"history": ["a"] * limits.HISTORY, "exclude": ["a"] * limits.EXCLUDE}
    large["user"] = {"a": ["b"] * limits.USER_VALUES}
    large["filter"] = f"price IN {tuple(range(10_000))}".ljust(limits.FILTER)
    assert host.predict(json.dumps(large).ljust(limits.BODY_BYTES)).status == 200
    assert len(host.infer([REQUEST] * limits.REQUESTS_IN_CALL)) == limits.REQUESTS_IN_CALL
    assert host.infer([]) == []


def test_a_body_over_the_limit_however_it_is_sent(host):
    body = b"{}".ljust(limits.BODY_BYTES + 1)
    assert host.predict(body).status == 413
    assert host.predict(iter([body])).status == 413  # in chunks, with no length
    assert host.predict(gzip.compress(body), headers={"Content-Encoding": "gzip"}).status == 413


def test_errors_take_the_form_of_their_protocol(host):
    for reply in (host.predict(model="other"), host.predict(model="ads/3"), host.call("GET", "/nothing")):
        assert (reply.status, reply.json["code"], set(reply.json)) == (404, 404, {"code", "type", "message"})
    for status, reply in [
        (404, host.call("GET", "/v2/models/other")),
        (405, host.call("GET", "/v2/models/ads/infer")),
        (400, host.call("POST", "/v2/models/ads/infer", REQUEST)),
        (400, host.call("POST", "/v2/models/ads/infer", tensor([{}] * (limits.REQUESTS_IN_CALL + 1)))),
        (400, host.call("POST", "/v2/models/ads/infer", tensor([{"filter": "TRUE".ljust(limits.FILTER)}] * 6))),
    ]:
        assert (reply.status, set(reply.json)) == (status, {"error"})
    assert host.call("GET", "/predictions/ads").headers["Allow"] == "POST,PUT"


def test_an_open_probe_names_no_model_or_version(host):
    for model in ("other", "ads/versions/3"):
        reply = host.call("GET", f"/v2/models/{model}/ready")
        assert (reply.status, reply.json) == (404, {"error": "Not Found"})


def test_a_corrupt_gzip_body_is_only_the_clients_mistake(host):
    assert host.predict(b"not gzip at all", headers={"Content-Encoding": "gzip"}).status == 400
    assert host.predict().status == 200
    assert "Unhandled" not in host.log()


def test_the_log_has_request_ids_and_nothing_of_the_user(host):
    private = {"user_id": "private", "user": {"private": [{"private": 1}]}}
    reply = host.predict(private, headers={"X-Request-ID": "trace-7"})
    assert (reply.status, reply.headers["X-Request-ID"]) == (400, "trace-7")
    assert host.predict().headers["X-Request-ID"] != host.predict().headers["X-Request-ID"]
    lines = [json.loads(line) for line in host.log().splitlines()]
    assert [line["status"] for line in lines if line.get("request_id") == "trace-7"] == [400]
    assert "private" in reply.json["message"]
    assert "private" not in host.log()


def test_metrics(host):
    def read():
        stages = ("parse", "encode", "queue", "model", "respond")
        return np.array(
            [
                host.metric("results_wanted_total", mode="hybrid"),
                host.metric("results_total", mode="hybrid"),
                host.metric("results_total", mode="hybrid", source="ann"),
                host.metric("user_attributes_total", known="true"),
                host.metric("user_attributes_total", known="false"),
                host.metric("http_responses_total", route="/predictions/{name}", status="200"),
                *(host.metric("stage_seconds_bucket", stage=stage, le="+Inf") for stage in stages),
            ]
        )

    before, batches = read(), host.metric("stage_seconds_count", stage="model")
    user = {"country": "US", "Interests": "golf", "age": 3, "contry": "US"}
    sources = host.predict(REQUEST | {"k": 100, "user": user}).json["sources"]
    wait_until(lambda: host.metric("stage_seconds_count", stage="model") > batches)  # a worker replies, and then counts
    assert (read() - before).tolist() == [100, len(sources), sources.count("ann"), 3, 1, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("port", "path"), [("inference", "/v2/models/{name}/infer"), ("management", "/models"), ("metrics", "/metrics")]
)
def test_each_port_describes_itself(host, port, path):
    paths = host.call("GET", "/api-description", port=port).json["paths"]
    assert path in paths
    assert all(operation["summary"] for operations in paths.values() for operation in operations.values())


def test_front_ends_map_each_workers_tables_until_its_version_goes(host):
    def tables(process):
        lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "silvergrace-codec" in line}  # their inodes

    assert host.predict(model="ads/10").status == host.predict().status == 200
    kept, every = tables(host.worker()), set().union(*map(tables, host.children("worker")))
    assert set() < kept < every
    assert [tables(one) >= every for one in host.children("front_end")] == [True, True]
    assert host.manage("DELETE", "/models/ads/10").status == 200
    wait_until(lambda: not any(tables(one) & (every - kept) for one in host.children("front_end")))


def test_only_workers_import_torch(host):
    for child in [psutil.Process(host.process.pid), *host.children()]:
        assert any("libtorch" in part.path for part in child.memory_maps()) == has_role(child, "worker")


@pytest.mark.gpu
def test_on_a_gpu(files):
    model = silvergrace.load(files["9"], "cuda")
    with serving(files["9"], device="cuda") as host, ThreadPoolExecutor(16) as pool:
        requests = [request for request in MIXED if "cap" not in request] * 8
        replies = list(pool.map(lambda request: host.predict(request, "format-1"), requests))
    assert {reply.status for reply in replies} == {200}
    for reply, response in zip(replies, model.retrieve(requests)):
        assert reply.json["scores"] == pytest.approx(response.scores.tolist(), abs=0.05)
