"""Experiments on a real host."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from types import SimpleNamespace

import pytest

from silvergrace.serving import limits
from silvergrace.serving.experiments.assignment import assign, user_key
from silvergrace.serving.experiments.schemas import Arm
from silvergrace.serving.experiments.store import ExperimentStore
from silvergrace.serving.storage.model_repository import ModelRepository
from silvergrace.serving.storage.state import State
from silvergrace.serving.supervisor.versions import Versions
from tests.serving.faults import experiments_of, put_experiment
from tests.serving.hosts import REQUEST, tensor, wait_until

ARMS = [{"name": "old", "weight": 50}, {"name": "new", "weight": 50, "mode": "ann", "version": "10"}]


class Trial:
    def __init__(self, host, name):
        self.host, self.name, self.path = host, name, f"/experiments/ads/{name}"

    def put(self, arms=ARMS, **more):
        return self.host.manage("PUT", self.path, body={"arms": arms, **more})

    def post(self, *outcomes):
        return self.host.manage("POST", f"{self.path}/outcomes", body={"outcomes": outcomes})

    def stop(self):
        return self.host.manage("POST", f"{self.path}/stop")

    def analysis(self, requests=0):
        """Once that many requests have been logged."""

        def read():
            return self.host.manage("GET", self.path).json["analysis"]

        wait_until(lambda: sum(arm["requests"] for arm in read()["arms"]) == requests, 30)
        return read()

    def users(self, arm, count, weights=(50, 50)):
        return [user for user in map(str, range(999)) if assign(user_key(f"ads/{self.name}", user), weights) == arm][
            :count
        ]


@pytest.fixture
def trial(host, request):
    trial = Trial(host, request.node.originalname)
    assert trial.put().json["status"] == "running"
    yield trial
    assert trial.stop().json["status"] == "stopped"


def of(*users):
    return [REQUEST | {"user_id": user} for user in users]


def test_each_request_is_answered_by_its_users_arm(host, trial):
    old, new = requests = of(*trial.users(0, 1), *trial.users(1, 1))
    expected = [
        host.predict(old, "ads/9").json | {"experiment": trial.name, "arm": "old"},
        host.predict(new | {"mode": "ann"}, "ads/10").json | {"experiment": trial.name, "arm": "new"},
    ]
    assert [host.predict(request).json for request in requests] == host.infer(requests) == expected
    calls = [host.call("POST", "/v2/models/ads/infer", tensor(some)).json for some in ([old], [new], requests, [])]
    assert [call.get("model_version") for call in calls] == ["9", "10", None, "9"]
    for request in requests:
        for change in ({"user_id": None}, {"user_id": ""}, {"mode": "hybrid"}, {"mode": "ann", "rank": False}):
            assert host.predict(request | change).json.keys() == expected[0].keys() - {"experiment", "arm"}
        assert host.predict(request | {"rank": False}).status == 400
    assert host.promote(10).status == 200
    assert host.predict(old).json["model_version"] == expected[1]["model_version"]
    assert [(arm["users"], arm["requests"]) for arm in trial.analysis(9)["arms"]] == [(1, 5), (1, 4)]


def test_from_outcomes_to_a_winner_that_outlives_the_stop(host, trial):
    old, new = trial.users(0, 40), trial.users(1, 40)
    soon = time.time() + 600  # so that they count, though they come first
    clicks = [{"user_id": int(user), "metric": "<b>é", "id": 1, "time": soon} for user in old[:2] + new[:32]]
    assert trial.post(*clicks).json == {"recorded": 34, "duplicates": 0}
    (early,) = trial.analysis()["metrics"]
    assert (early["verdict"], early["unexposed_users"]) == ("inconclusive", 34)
    answers = host.infer(of(*old, *new, *old))
    assert host.predict(of(new[0])[0] | {"filter": "price <"}).status == 400
    assert trial.stop().status == 200
    assert "arm" not in host.predict(*of(new[0])).json
    late = [{"user_id": old[0], "metric": "<b>é", "value": 2}] * 2
    assert trial.post(*clicks, *late).json == {"recorded": 2, "duplicates": 34}

    found = trial.analysis(121)
    sources = [source for answer in answers if answer["arm"] == "old" for source in answer["sources"]]
    assert [(arm["users"], arm["error_share"], arm["fallback_share"]) for arm in found["arms"]] == [
        (40, 0, sources.count("ann") / len(sources)),
        (40, 1 / 41, None),
    ]
    assert all(0 < arm["latency_p50_ms"] <= arm["latency_p99_ms"] for arm in found["arms"])
    (metric,) = found["metrics"]
    assert (metric["name"], metric["winner"], metric["unexposed_users"]) == ("<b>é", "new", 0)
    assert [arm["mean"] for arm in metric["arms"]] == pytest.approx([6 / 40, 32 / 40])
    newest = host.manage("GET", "/experiments/ads").json["experiments"][0]
    assert newest | {"analysis": found} == host.manage("GET", trial.path).json
    assert (newest["status"], trial.put().status) == ("stopped", 409)


def test_ratios_caps_and_a_primary_metric_are_fixed_at_the_start(host):
    trial = Trial(host, "metrics")
    metrics = {"ratios": {"ctr": ["clicks", "views"]}, "caps": {"views": 0.5}, "primary": "ctr"}
    for bad, word in [
        ({"ratios": {"ctr": ["clicks"]}}, "ratios"),
        ({"ratios": {"ctr": ["clicks", "clicks"]}}, "two different"),
        ({"ratios": {"ctr": ["ctr", "views"]}}, "not ratios"),
        ({"caps": {"views": 99}}, "<= 1"),
        ({"caps": {"ctr": 0.9}}, "is a ratio"),
    ]:
        reply = trial.put(**metrics | bad)
        assert (reply.status, word in reply.json["message"]) == (400, True), reply.json
    try:
        for given in (metrics, {}, metrics):
            assert metrics.items() <= trial.put(**given).json.items()
        assert [trial.put(**other).status for other in ({"primary": "views"}, {"caps": {}}, {"ratios": {}})] == [
            409
        ] * 3
        users = trial.users(0, 3)
        assert trial.post({"user_id": users[0], "metric": "clicks", "value": 100}).status == 200
        host.infer(of(*users))
        views = [{"user_id": user, "metric": "views", "value": value} for user, value in zip(users, (1, 2, 90))]
        assert trial.post(*views, {"user_id": users[0], "metric": "clicks"}).status == 200
        assert "is a ratio" in trial.post({"user_id": "u", "metric": "ctr"}).json["message"]
        found = [
            (one["name"], one["secondary"], one["cap"], one["early_outcomes"], one["arms"][0]["mean"])
            for one in trial.analysis(3)["metrics"]
        ]
        assert found == [
            ("ctr", False, None, 1, pytest.approx(1 / 5)),
            ("clicks", True, None, 1, pytest.approx(1 / 3)),
            ("views", True, 2, 0, pytest.approx(5 / 3)),
        ]
    finally:
        trial.stop()


def test_raising_a_share_keeps_its_users(host, trial):
    requests = of(*trial.users(0, 20), *trial.users(1, 20))
    host.infer(requests)
    raised = [ARMS[0] | {"weight": 20}, ARMS[1] | {"weight": 80}]
    for _ in range(2):
        assert [period["weights"] for period in trial.put(raised).json["periods"]] == [[50, 50], [20, 80]]
    arms = [answer["arm"] for answer in host.infer(requests)]
    assert (set(arms[:20]), set(arms[20:])) == ({"old", "new"}, {"new"})
    found = trial.analysis(80)
    assert [(arm["users"], arm["moved_users"]) for arm in found["arms"]] == [(20, arms[:20].count("new")), (20, 0)]
    assert found["sample_ratio"] == {"flagged": False, "p_value": 1, "expected_users": [20, 20]}


def test_a_closed_arm_keeps_its_results(host, trial):
    old, new = trial.users(0, 40), trial.users(1, 40)
    host.infer(of(*old, *new))
    assert trial.post(*({"user_id": user, "metric": "clicks"} for user in old[:2] + new[:32])).status == 200
    (before,) = trial.analysis(80)["metrics"]
    assert trial.put([ARMS[0] | {"weight": 0}, ARMS[1]]).status == 200
    assert trial.post(*({"user_id": user, "metric": "clicks"} for user in old)).status == 200
    assert (before["winner"], trial.analysis(80)["metrics"]) == ("new", [before])


def test_a_shed_request_is_exposed(host, trial):
    worker = host.worker()
    worker.suspend()
    try:
        body = json.dumps(tensor(of(*trial.users(0, 1)) * limits.REQUESTS_IN_CALL))
        calls = limits.HELD_REQUESTS // limits.REQUESTS_IN_CALL * len(host.children("front_end")) + 1
        with ThreadPoolExecutor(calls) as pool:
            replies = [pool.submit(host.call, "POST", "/v2/models/ads/infer", body) for _ in range(calls)]
            assert next(as_completed(replies)).result().status == 503
            worker.resume()
    finally:
        worker.resume()
    old, _ = trial.analysis(calls * limits.REQUESTS_IN_CALL)["arms"]
    assert (old["users"], old["error_share"]) == (1, [one.result().status for one in replies].count(503) / calls)


def test_what_a_running_experiment_refuses(host, trial):
    assert trial.put([ARMS[0], ARMS[1] | {"mode": "hybrid"}]).status == 409
    assert [trial.put(ARMS[::-1]).status, trial.put(salt="other").status, Trial(host, "b").put().status] == [409] * 3
    assert "Stop the experiment" in host.manage("DELETE", "/models/ads/10").json["message"]
    assert host.manage("POST", f"{trial.path}/stop", headers={"Origin": "https://other.example"}).status == 403
    good = {"user_id": "u", "metric": "click"}
    for bad in ({"value": "1"}, {"value": 1e300}, {"user_id": ""}, {"metric": "\ud800"}, {"vaule": 2}, {"time": "x"}):
        assert trial.post(good, good | bad).status == 400, bad
    assert trial.post(*(good | {"metric": f"m{index}"} for index in range(101))).status == 400
    assert host.manage("POST", f"{trial.path}/outcomes", body=iter([b" " * (limits.BODY_BYTES + 1)])).status == 413
    assert trial.analysis()["metrics"] == []


def test_bad_definitions(host):
    trial = Trial(host, "bad")
    for change, word in [
        ({"version": "11"}, "not loaded"),
        ({"mode": "anm"}, "no mode 'anm'"),
        ({"name": "old"}, "same name"),
        ({"weight": -1}, "arms[1].weight"),
        ({"wieght": 1}, "unknown field `wieght`"),
    ]:
        reply = trial.put([ARMS[0], ARMS[1] | change])
        assert (reply.status, word in reply.json["message"]) == (400, True), reply.json
    assert [trial.put(arms).status for arms in (ARMS[:1], [arm | {"weight": 0} for arm in ARMS])] == [400, 400]
    twice = '{"arms": %s, "salt": "a", "salt": "b"}' % json.dumps(ARMS)  # noqa: UP031
    assert [host.manage("PUT", trial.path, body=body).status for body in (b"", b"\xff", twice)] == [400] * 3
    assert Trial(host, "a%20b").put().status == 400
    missing = [host.manage("GET", path) for path in (trial.path, "/experiments/other")]
    assert {reply.status for reply in (*missing, trial.stop(), trial.post())} == {404}


def test_the_description_has_every_schema(host):
    reply = host.manage("GET", "/api-description")
    assert set(re.findall(r'"#/components/schemas/(\w+)"', reply.body.decode())) == set(
        reply.json["components"]["schemas"]
    )
    assert "requestBody" in reply.json["paths"]["/experiments/{name}/{experiment}"]["put"]


@pytest.fixture
def parts(tmp_path):
    """In this process, with an experiment whose second arm needs a decoder."""
    with closing(State(tmp_path)) as state:
        experiment = put_experiment(state, "test", Arm("a", 1), Arm("b", 1, "generative"))
        yield SimpleNamespace(state=state, store=ExperimentStore(state), experiment=experiment)


def test_nobody_is_enrolled_while_the_default_lacks_an_arms_mode(parts, tmp_path):
    versions = Versions(ModelRepository(tmp_path), parts.state, [], None)
    versions.experiments = experiments_of(parts.state)
    versions.coordinators["ads"] = SimpleNamespace(pauses=SimpleNamespace(unpausable=lambda *_, **__: {}))
    for modes, served in ((["ann"], None), (["ann", "generative"], parts.experiment)):
        versions.workers["ads"] = {"1": SimpleNamespace(loaded=SimpleNamespace(modes=modes))}
        assert versions._experiment("ads") == served
