"""Three real replicas agree with a plain model, while they die, join and lose their database.

SILVERGRACE_STEPS makes the random part of the run that long, and SILVERGRACE_SEED draws other steps. The tests share
the replicas, and the last one destroys their database.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.serving.console.other_hosts import check_on_replicas
from tests.serving.fleet import Fleet, Patient
from tests.serving.hosts import FREE_PORTS, REQUEST, Host, running, wait_until
from tests.serving.ranks import free_port, serve_command, variables
from tests.serving.test_catalog_sequence import IDS, Run, written

pytestmark = pytest.mark.slow

RELEASES = {"release": 4, "release_later": 1, "join_during_release": 1, "refuse_promotion": 1}
FAULTS = {"cut_connections": 6, "lose_commit": 6, "edit_at_once": 6, "cut_off": 3, "restart_database": 3, "freeze": 2}
FAULTS |= {"kill_replica": 2, "kill_promoter": 1}


class ReplicatedRun(Run):
    slow = RELEASES | FAULTS

    def __init__(self, weights, folder, seed, postgres):
        super().__init__(weights, folder, 1, seed)
        self.host = self.fleet = self.enter_context(Fleet(postgres, folder, self.rng))
        self.state = self.fleet.url

    def start(self):
        self.fleet.add(3)

    def check(self):
        self.fleet.catch_up()
        for replica in self.fleet.in_touch():
            self.check_on(replica)

    def check_on(self, replica):
        self.host = Patient(replica.host)
        try:
            super().check()
            assert replica.default() == self.plain.default
        finally:
            self.host = self.fleet

    def stop_an_ad(self):
        self.rng.choice([self.pause, self.delete])()

    # The network and the database

    def cut_connections(self):
        for replica in self.rng.sample(self.fleet.replicas, 2):
            replica.proxy.cut()
        self.wander(1)

    def lose_commit(self):
        """Cuts the next change at its commit. It is sent again only if it was refused, and the counts must be right."""
        for when in ("before", "after"):
            for replica in (replicas := self.fleet.replicas):
                replica.proxy.at_commit = when
                replica.proxy.on_cut = lambda: [setattr(one.proxy, "at_commit", None) for one in replicas]
            self.rng.choice([self.upsert, self.resume, self.pause])()
            assert not replicas[0].proxy.at_commit
            self.check()

    def cut_off(self, hangs=None):
        """One replica loses the database for longer than the log of pauses reaches back."""
        fleet, hangs = self.fleet, self.rng.random() < 0.5 if hangs is None else hangs
        fleet.cut_off = replica = fleet.any()
        replica.proxy.flowing.clear() if hangs else (setattr(replica.proxy, "refusing", True), replica.proxy.cut())
        self.stop_an_ad()
        wait_until(lambda: not any(one["live"] for one in fleet.any().roster() if one["id"] == replica.id))
        assert (replica.answers(), replica.host.call("GET", "/ping").status) == (False, 503)
        for action in ("resume", "pause", "resume", "feed", "patch", "resume", "switch", "feed", "delete"):
            getattr(self, action)()
        fleet.cut_off, replica.proxy.refusing = None, False
        replica.proxy.flowing.set()
        self.check_on(replica)  # from its first answer

    def freeze(self):
        """Its front ends stop by their own clock, before the others stop waiting for it."""
        fleet = self.fleet
        fleet.cut_off = replica = fleet.any()
        (supervisor := psutil.Process(replica.host.process.pid)).suspend()
        try:
            wait_until(lambda: not any(one["live"] for one in fleet.any().roster() if one["id"] == replica.id))
            assert not any(replica.answers() for _ in range(8))
            self.stop_an_ad()
        finally:
            supervisor.resume()
        fleet.cut_off = None
        self.check_on(replica)

    def restart_database(self):
        fleet, row = self.fleet, written(self.rng.choice(IDS), self.random_row())
        fleet.postgres.stop()
        try:
            host = fleet.any().host
            changes = {"pause": {"item_ids": IDS}, "delete": {"item_ids": IDS}, "upsert": {"items": [row]}}
            replies = [*(host.change(action, **body) for action, body in changes.items()), host.promote("1")]
            assert [reply.status for reply in replies] == [503] * 4
            assert not any(fleet.postgres.password.encode() in reply.body for reply in replies)
        finally:
            fleet.postgres.start()

    def edit_at_once(self):
        """Each replica changes another column of the same ads."""
        ids, names = self.rng.sample(sorted(self.plain.rows().keys() & set(IDS)), 3), ("turn", "left", "right")

        def upsert(replica, name):
            for id in ids:
                assert self.fleet.change("upsert", replica, items=[{"item_id": id, name: self.plain.now}]).status == 200

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(upsert, self.fleet.replicas, names))
        cells = dict.fromkeys(names, self.plain.now)
        self.fleet.catch_up()
        for id in ids:
            self.plain.upsert(id, cells)
            assert cells.items() <= self.item(id).json["item"].items()

    # The replicas

    def kill_replica(self):
        (replica := self.fleet.any()).kill()
        self.fleet.remove(replica)
        self.stop_an_ad()
        self.wander(2)
        self.fleet.add()

    def refuse_promotion(self):
        """One replica has a damaged copy of the file."""
        name, (first, *_, last) = self.publish(), self.fleet.replicas
        (copy := last.store / f"ads/{name}.pt").write_bytes(b"half a copy")
        reply = self.fleet.promote(name, through=first)
        assert (reply.status, last.id in reply.json["message"]) == (409, True), reply.body
        copy.unlink()
        self.assert_not_loaded(name)

    def kill_promoter(self, replace=True):
        """It dies when it has the version warm, and the others are loading it."""
        name, (promoter, slow, _) = self.publish(), self.fleet.replicas
        before = set(slow.host.children())
        with ThreadPoolExecutor(1) as pool:
            promoting = pool.submit(self.fleet.promote, name, through=promoter)
            wait_until(lambda: set(slow.host.children()) - before)
            (loading,) = set(slow.host.children()) - before
            loading.suspend()
            promoter.kill()
            loading.resume()
            assert promoting.exception()
        self.fleet.remove(promoter)
        wait_until(lambda: not loading.is_running())
        self.assert_not_loaded(name)
        if replace:
            self.fleet.add()

    def join_during_release(self):
        if len(self.fleet.replicas) == 3:
            self.fleet.remove(left := self.fleet.any())
            assert left.id not in [one["id"] for one in self.fleet.any().roster()]
        name = self.publish()
        with ThreadPoolExecutor(1) as pool:
            joining = pool.submit(self.fleet.add)
            self.promote(name)
            joining.result()

    def assert_not_loaded(self, name):
        wait_until(lambda: all(name not in replica.warm() for replica in self.fleet.replicas))
        assert {replica.default() for replica in self.fleet.replicas} == {self.plain.default}


@pytest.fixture(scope="module")
def run(files, postgres, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("replicas") / "store").mkdir()
    with ReplicatedRun(files["9"], folder, int(os.environ.get("SILVERGRACE_SEED", 5)), postgres) as run:
        run.begin()
        yield run
        for replica in run.fleet.replicas:
            print(*(line for line in replica.host.log().splitlines() if '"error"' in line), sep="\n")


def test_a_random_sequence_agrees_with_a_plain_model(run):
    for action, options in [
        ("edit_at_once", {}),
        ("lose_commit", {}),
        ("restart_database", {}),
        ("kill_promoter", {"replace": False}),
        ("join_during_release", {}),
        ("cut_connections", {}),
        ("cut_off", {"hangs": False}),
        ("freeze", {}),
        ("refuse_promotion", {}),
    ]:
        run.wander(4)
        run.step(action, **options)
    run.wander(int(os.environ.get("SILVERGRACE_STEPS", 0)), slow_share=0.1)
    print(f"{run.done.total():,} steps:", dict(run.done))


def test_the_replicas_are_listed_and_the_password_is_nowhere(run):
    fleet, began = run.fleet, time.time()
    wait_until(lambda: sum(one["ready"] and not one["lag"] for one in fleet.any().roster()) == 3)
    listed = {one.pop("id"): one for one in fleet.any().roster() if one["live"]}
    assert listed.keys() == {replica.id for replica in fleet.replicas}
    for replica in fleet.replicas:
        versions = {"default": run.plain.default, "warm": sorted(run.plain.loaded, key=int)}
        assert listed[replica.id]["versions"] == {"ads": versions}
        assert listed[replica.id]["last_contact"] > time.strftime("%FT%T", time.gmtime(began - 60))
        texts = [replica.host.log(), replica.host.call("GET", "/metrics", port="metrics").body.decode()]
        texts += [f"{child.cmdline()} {child.environ()}" for child in replica.host.children()]
        assert not any(fleet.postgres.password in text for text in texts)


def test_the_console_shows_a_replica_that_is_behind(run):
    check_on_replicas(*run.fleet.replicas[:2], "not in the catalog")


def test_an_experiment_over_three_replicas_has_the_analysis_of_one_host(run, host):
    path, users = "/experiments/ads/spread", [f"user-{number}" for number in range(300)]

    def conduct(manager, hosts):
        def spread(items):
            return zip(hosts, (items[at :: len(hosts)] for at in range(len(hosts))))

        for weight, seen in ((50, users[:200] + users[:50]), (70, users[101:])):  # some meet two replicas
            arms = [{"name": "a", "weight": 50, "mode": "ann"}, {"name": "b", "weight": weight, "mode": "ann"}]
            assert manager.manage("PUT", path, body={"arms": arms}).status == 200
            run.fleet.catch_up()
            for one, some in spread(seen):
                wait_until(lambda one=one: one.call("GET", "/ping").status == 200)
                assert all("arm" in answer for answer in one.infer([REQUEST | {"user_id": user} for user in some]))
        clicks = [{"user_id": user, "metric": "clicks", "id": 1} for user in users[::2] + users[:100:4]]
        sales = [{"user_id": user, "metric": "sales", "value": at % 7} for at, user in enumerate([*users, "unseen"])]
        for one, some in spread(clicks + sales):
            assert one.manage("POST", f"{path}/outcomes", body={"outcomes": some}).status == 200
        assert manager.manage("POST", f"{path}/stop").status == 200

        def analysis(one):
            found = one.manage("GET", path).json["analysis"]
            return found | {"arms": [arm | {"latency_p50_ms": 0, "latency_p99_ms": 0} for arm in found["arms"]]}

        wait_until(lambda: sum(arm["requests"] for arm in analysis(hosts[0])["arms"]) == 449)
        return [analysis(one) for one in hosts]

    (alone,) = conduct(host, [host])
    assert (sum(arm["users"] for arm in alone["arms"]), len(alone["metrics"])) == (300, 2)
    assert conduct(run.fleet, [replica.host for replica in run.fleet.replicas]) == [alone] * 3


def test_a_sharded_host_is_one_replica(run, tmp_path):
    """It serves a later set alone, as in a rolling update, while the others take the changes."""
    fleet, port, run.shards = run.fleet, free_port(), 2
    name = run.publish("fresh", fold=False, as_of=False)
    path = (run.folder / f"ads/{name}.pt").rename(tmp_path / "ads.pt")
    with ExitStack() as stack:
        command = *serve_command(path), "--state", fleet.url
        first, _ = (stack.enter_context(running(*command, **variables(rank, 2, port))) for rank in range(2))
        host = Host(*first)
        assert sum(one["live"] for one in fleet.any().roster()) == 4
        for action in ("feed", "pause", "upsert", "feed", "delete", "resume", "patch"):
            getattr(run, action)()
            if fleet.behind:
                wait_until(lambda: not any(one["lag"] for one in fleet.any().roster() if one["live"]))
            run.check_answers(host, run.plain.catalog(name))


def test_a_database_that_is_emptied_is_not_taken_for_one_with_no_pauses(run):
    fleet = run.fleet
    fleet.postgres.execute("DROP SCHEMA silvergrace CASCADE", fleet.url)
    refused = fleet.any().host.change("resume", item_ids=IDS)
    assert (refused.status, "emptied, replaced or restored" in refused.json["message"]) == (503, True)
    with running("-m", "silvergrace", "serve", fleet.store, *FREE_PORTS, "--state", fleet.url) as (process, log):
        assert (process.wait(120), "stop every host" in log()) == (2, True), log()
    for replica in fleet.replicas:
        replica.host.await_ping(503)
