"""A real host under changes, promotions and kills agrees with a plain model of each version's catalog."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPException
from types import SimpleNamespace

from silvergrace.publish import build
from silvergrace.serving.catalog.record import read_edits
from tests.end_to_end.plain_catalog import Ad, PlainCatalog, random_ad, random_names, rows_of
from tests.end_to_end.worlds import ODD_IDS, PARTIAL, assert_promises, names
from tests.serving.hosts import has_ended, serving, wait_until

IDS = ODD_IDS + names(70)
EVERYONE = Ad(None, None, None, {})


class Run:
    def __init__(self, weights, folder, stack):
        self.weights, self.folder, self.stack, self.rng = weights, folder, stack, random.Random(5)
        self.plain, self.default = {}, "1"
        (folder / "ads").mkdir()
        self.publish("1")
        self.host = stack.enter_context(serving(folder))

    def publish(self, version, **ads):
        ads = {id: random_ad(self.rng) for id in self.rng.sample(IDS, 50)} | {"held": EVERYONE} | ads
        items = self.folder / "items.jsonl"
        items.write_text("\n".join(map(json.dumps, rows_of(ads, self.rng))))
        build(items, from_model=self.weights, config=PARTIAL, out=self.folder / f"ads/{version}.pt", device="cpu")
        self.plain[version] = PlainCatalog(ads, IDS)
        self.plain[version].paused = set(self.plain["1"].paused)

    def random_change(self, actions=("pause", "resume", "resume", "upsert", "upsert", "delete")):
        rng = self.rng
        if (action := rng.choice(actions)) == "upsert":
            return action, {id: random_ad(rng) for id in rng.sample(IDS, rng.choice([1, 5, 20]))}
        return action, {"item_ids": rng.sample(IDS, 5)} if action == "delete" else random_names(rng, IDS)

    def send(self, action, what):
        return self.host.change(action, **{"items": rows_of(what, self.rng)} if action == "upsert" else what).status

    def note(self, action, what):
        for plain in self.plain.values():
            plain.ads.update(what) if action == "upsert" else getattr(plain, action)(**what)

    def change(self, action, what):
        assert self.send(action, what) == 200
        self.note(action, what)

    def promote(self, version):
        assert self.host.promote(version).status == 200
        self.default = version

    def check(self):
        for version in (None, *self.plain):
            plain = self.plain[version or self.default]
            requests, eligible = plain.requests(self.rng.random(), 6)
            requests = [request | {"vector": None} for request in requests]  # of another width
            for request, answer, wanted in zip(requests, self.host.infer(requests, version), eligible, strict=True):
                assert_promises(request, SimpleNamespace(**answer), wanted)
            everything = {"mode": "ann", "k": 200, "time": requests[0]["time"], "user": requests[0]["user"]}
            assert set(self.host.infer([everything], version)[0]["ids"]) == plain.eligible(everything)

    def wander(self, steps):
        for _ in range(steps):
            if self.rng.random() < 0.2:
                self.promote(self.rng.choice(sorted(self.plain)))
            else:
                self.change(*self.random_change())
            self.check()

    def change_until(self, done, actions):
        while not done():
            self.change(*self.random_change(actions))
            time.sleep(0.1)  # leaves a core to the load

    def republish_under_changes(self):
        """The new catalog narrows an ad that was upserted, and meets changes at every stage of its load."""
        self.change("upsert", {"narrowed": EVERYONE})
        self.publish("2", narrowed=EVERYONE._replace(end=1000))
        with ThreadPoolExecutor(1) as pool:
            promoting = pool.submit(self.promote, "2")
            self.change_until(promoting.done, ["pause", "resume", "resume", "upsert", "delete"])
            promoting.result()

    def kill_the_default_worker_during_an_upsert(self):
        worker, host = self.host.worker(), self.host
        worker.suspend()
        with ThreadPoolExecutor(1) as pool:
            lost = pool.submit(self.send, *self.random_change(["upsert"]))
            wait_until(lambda: list(host.scratch().glob("batch-*")))
            worker.kill()
            assert lost.result() == 503
        self.change_until(lambda: host.call("GET", "/ping").status == 200, ["pause", "resume", "resume", "delete"])
        self.promote(self.default)  # waits for the other front end too

    def kill_the_host_during_upserts(self):
        """The last batch has no answer, and the state has all of it or none."""
        sent = []

        def upsert():
            while True:
                ads = {id: random_ad(self.rng) for id in self.rng.sample(IDS, 20)}
                sent.append({id: ad._replace(attributes=ad.attributes | {"turn": len(sent)}) for id, ad in ads.items()})
                self.change("upsert", sent[-1])

        children = self.host.children()
        with ThreadPoolExecutor(1) as pool:
            upserting = pool.submit(upsert)
            wait_until(lambda: len(sent) > 2 and list(self.host.scratch().glob("batch-*")))
            self.host.process.kill()
            assert isinstance(upserting.exception(), OSError | HTTPException)
        wait_until(lambda: all(map(has_ended, children)))
        turns = [edit.row and edit.row.attributes.get("turn") for edit in read_edits(self.folder / ".state")["ads"]]
        kept = turns.count((str(len(sent) - 1),))
        assert kept in (0, 20)
        if kept:
            self.note("upsert", sent[-1])
        self.host = self.stack.enter_context(serving(self.folder))


def test_a_random_sequence_agrees_with_a_plain_catalog_and_loses_nothing(files, tmp_path):
    with ExitStack() as stack:
        run = Run(files["9"], tmp_path, stack)
        run.change("pause", {"item_ids": ["held"]})  # which every version has, and no step resumes
        run.wander(8)
        for event in (
            run.republish_under_changes,
            run.kill_the_default_worker_during_an_upsert,
            run.kill_the_host_during_upserts,
            lambda: run.promote("1"),
        ):
            event()
            run.check()
            run.wander(8)
        everything = {"k": 200, "mode": "ann"}
        older, newer = (run.host.infer([everything], version)[0]["ids"] for version in "12")
        assert ("narrowed" in older, "narrowed" in newer, "held" in older + newer) == (True, False, False)
