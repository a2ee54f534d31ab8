"""A real host under edits, pauses, publishes, folds, promotions, restarts and kills agrees with a plain model.

SILVERGRACE_STEPS makes the random part of each run that long, and SILVERGRACE_SEED draws other steps.
"""

import json
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime
from http.client import HTTPException
from types import SimpleNamespace
from urllib.parse import quote, urlencode

import pytest

from silvergrace.cli.folding import with_edits
from silvergrace.publish import build
from tests.histories import topic_texts
from tests.plain_catalog import Ad, random_ad, random_feed, random_names
from tests.random_rules import LISTS, POOLS, random_rule, verdict
from tests.serving.hosts import Host, has_ended, serving, wait_until
from tests.serving.plain_host import PlainHost, canonical
from tests.serving.ranks import ByHand, family
from tests.worlds import ODD_IDS, PARTIAL, assert_promises, names

IDS, TEXTS = ODD_IDS + names(30), topic_texts(50, 6)
EMPTY = dict.fromkeys(["targeting", "start", "end", "campaign_id", "advertiser_id", *POOLS])
# No step edits these. They give each shard an item, and each column that may hold several values an item that has.
FIXED = {f"fixed-{n}": EMPTY | {"text": TEXTS[n], "campaign_id": ["c0", "c4"]} | LISTS for n in range(6)}
MOST_LOADED = 3
QUICK = {"upsert": 5, "patch": 8, "revert": 2, "delete": 2, "pause": 2, "resume": 3, "change_source": 6, "switch": 2}
QUICK |= {"feed": 8}
SLOW = {"release": 8, "release_later": 2, "release_under_changes": 1, "restart": 1, "kill_host": 1, "kill_worker": 1}


def written(id, cells):
    row = Ad.of(cells).row(id, cells.get("text"))
    return {name: row[name] for name in ("item_id", *cells)}


class Run(ExitStack):
    slow = SLOW

    def __init__(self, weights, folder, shards, seed):
        super().__init__()
        self.weights, self.folder, self.shards, self.rng = weights, folder, shards, random.Random(seed)
        self.plain, self.done, self.moments = PlainHost(IDS), Counter(), []
        self.source = {id: self.random_row() for id in self.rng.sample(IDS, 25)}  # what an export reads
        self.exports, self.state = [], folder / ".state"

    def begin(self):
        (self.folder / "ads").mkdir()
        self.plain.promote(self.publish("fresh"))
        self.start()
        self.promote("1")

    def start(self):
        self.close()
        if self.shards == 1:
            self.host, others = self.enter_context(serving(self.folder, front_ends=2)), []
        else:
            ranks = self.enter_context(ByHand(self.folder, self.shards))
            first, *others = (ranks.start(rank) for rank in range(self.shards))
            self.host = Host(*first)
        self.ranks = [self.host.process, *(process for process, _ in others)]

    def random_row(self):
        return EMPTY | random_ad(self.rng).cells() | {"text": self.rng.choice(TEXTS)}

    def random_cells(self, row=None):
        row = row or self.random_row()
        chosen = self.rng.sample(
            [*["targeting"] * 6, *["campaign_id", "end", "age", "age"] * 2, *row], self.rng.randint(1, 3)
        )
        return {name: row.get(name) for name in chosen}

    # Changes

    def send(self, changes, create=True):
        """Upserts the changes, less the rows that the host must refuse."""
        served = self.plain.rows()
        changes = {id: cells for id, cells in changes.items() if id in served or "text" in cells or not create}
        taken = {id: cells for id, cells in changes.items() if id in served or create}
        reply = self.host.change("upsert", items=[written(*change) for change in changes.items()], create=create)
        assert reply.status == 200, reply.body
        counts = len(taken.keys() - served), len(taken.keys() & served), len(changes) - len(taken)
        assert (reply.json["created"], reply.json["updated"], reply.json["skipped"]) == counts
        assert reply.json["withheld"] == {}
        for id, cells in taken.items():
            self.plain.upsert(id, cells)
            if self.rng.random() < 0.5 and (id in self.source or self.rng.random() < 0.5):  # the source hears of it
                self.source[id] = EMPTY | self.source.get(id, self.plain.rows()[id]) | cells

    def upsert(self):
        rows = {id: self.random_row() for id in self.rng.sample(IDS, self.rng.choice([1, 2, 8]))}
        self.send({id: row if self.rng.random() < 0.5 else {"text": row["text"]} for id, row in rows.items()})

    def patch(self):
        self.send({id: self.random_cells() for id in self.rng.sample(IDS, 4)}, self.rng.random() < 0.5)

    def feed(self):
        self.send(random_feed(self.rng, self.rng.sample(IDS, 12)), self.rng.random() < 0.5)

    def revert(self):
        """Sets cells to what some table has said, or may say again."""
        table = self.rng.choice(self.exports)
        self.send({id: self.random_cells(table[id]) for id in self.rng.sample(sorted(table), 3)})

    def delete(self):
        ids = self.rng.sample(IDS, 2)
        assert self.host.change("delete", item_ids=ids).status == 200
        for id in ids:
            self.plain.delete(id)

    def pause(self, exact=True):
        named, catalog = random_names(self.rng, IDS), self.plain.catalog()
        reply = self.host.change("pause", **named)
        assert reply.status == 200
        catalog.pause(**named)
        if exact:
            unmatched = {
                field: [str(id) for id in ids if not catalog.covered({field: [id]})] for field, ids in named.items()
            }
            assert reply.json["matched"] == len(catalog.covered(named))
            assert {field: reply.json["unmatched"][field] for field in named} == unmatched

    def resume(self, exact=True):
        named, catalog, before = random_names(self.rng, IDS), self.plain.catalog(), len(self.plain.paused)
        reply = self.host.change("resume", **named)
        catalog.resume(**named)
        assert (reply.status, reply.json["lifted"]) == (200, before - len(self.plain.paused))
        assert not exact or reply.json["still_paused"] == sum(map(catalog.is_paused, catalog.covered(named)))

    def change_source(self):
        """Changes what the next export reads, behind the host's back."""
        id, kind = self.rng.choice(IDS), self.rng.random()
        if id not in self.source:
            self.source[id] = self.random_row()
        elif kind < 0.2 and len(self.source) > 15:
            del self.source[id]
        else:
            self.source[id] = self.source[id] | self.random_cells()

    # Versions

    def publish(self, age=None, fold=None, as_of=None):
        rng, name = self.rng, str(len(self.plain.versions) + 1)
        if (age or rng.choice(["fresh", "fresh", "stale"])) == "fresh":
            self.exports.append(dict(self.source))
        table = rng.choice(self.exports[-3:]) if age != "fresh" and rng.random() < 0.3 else self.exports[-1]
        items, out = self.folder / "items.jsonl", self.folder / f"ads/{name}.pt"
        items.write_text("\n".join(json.dumps(written(*row)) for row in (table | FIXED).items()))
        earlier = self.weights if name == "1" else self.folder / f"ads/{self.plain.default}.pt"
        fold = name != "1" and (rng.random() < 0.4 if fold is None else fold)
        if fold:
            items = with_edits(items, self.state, earlier)
        given = bool(self.moments) and (rng.random() < 0.15 if as_of is None else as_of)
        step, moment = rng.choice(self.moments[-12:]) if given else (None, None)
        build(
            items, from_model=earlier, config=PARTIAL, catalog_as_of=moment, shards=self.shards, out=out, device="cpu"
        )
        self.plain.publish(name, table | FIXED, step, fold)
        return name

    def promote(self, name):
        reply = self.host.promote(name)
        assert reply.status == 200, reply.body
        self.plain.promote(name)
        self.tidy()

    def tidy(self):
        while len(self.plain.loaded) > MOST_LOADED:
            name = self.rng.choice(sorted(self.plain.loaded - {self.plain.default}))
            assert self.host.manage("DELETE", f"/models/ads/{name}").status == 200
            self.plain.loaded.remove(name)

    def switch(self):
        """A rollback, or the promotion of a version that has waited."""
        self.promote(self.rng.choice(sorted(self.plain.loaded)))

    def release(self, **options):
        name = self.publish(**options)
        self.wander(self.rng.randrange(4))
        self.promote(name)

    def release_later(self, **options):
        """Loads a new version, or one that was unloaded, and leaves the default."""
        name = (
            self.publish(**options)
            if options or self.rng.random() < 0.7
            else self.rng.choice(list(self.plain.versions))
        )
        assert self.host.manage("POST", f"/models?url=ads/{name}.pt").status == 200
        self.plain.loaded.add(name)
        self.tidy()

    def release_under_changes(self):
        """Loads a version while changes come, of kinds whose order against the load does not matter."""
        name = self.publish()
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(self.host.manage, "POST", f"/models?url=ads/{name}.pt")
            while not loading.done():
                self.rng.choice([self.pause, self.resume, self.resume, self.touch])()
                time.sleep(0.1)  # leaves a core to the load
        assert loading.result().status == 200
        self.promote(name)

    def touch(self):
        """Edits a column that no table has."""
        self.send({id: {"turn": self.plain.now} for id in self.rng.sample(IDS, 2)}, create=False)

    # Failures

    def restart(self):
        self.start()

    def kill_worker(self):
        worker, ids = self.host.worker(), self.rng.sample(IDS, 3)
        worker.suspend()
        with ThreadPoolExecutor(1) as pool:
            lost = pool.submit(self.host.change, "upsert", items=[written(id, self.random_row()) for id in ids])
            time.sleep(0.2)
            worker.kill()
            assert lost.result().status == 503
        self.host.await_ping(503)
        self.delete()
        while self.host.call("GET", "/ping").status != 200:
            self.rng.choice([self.pause, self.resume, self.resume])(exact=False)
            time.sleep(0.2)
        self.promote(self.plain.default)  # waits for the other front end too

    def kill_host(self):
        """Kills the host during upserts. The last batch has no answer, and the state has all of it or none."""
        sent, everyone = [], [one for process in self.ranks for one in family(process)]

        def upsert():
            while True:
                sent.append({id: self.random_row() | {"turn": -self.plain.now} for id in self.rng.sample(IDS, 8)})
                self.send(sent[-1])

        with ThreadPoolExecutor(1) as pool:
            upserting, delay = pool.submit(upsert), random.random() / 10
            wait_until(lambda: len(sent) > 1 or upserting.done())
            time.sleep(delay)
            os.killpg(self.host.process.pid, signal.SIGKILL)
            assert isinstance(upserting.exception(), OSError | HTTPException), upserting.exception()
        self.close()
        wait_until(lambda: all(map(has_ended, everyone)))
        self.start()
        kept = {self.item(id).json.get("item", {}).get("turn") == row["turn"] for id, row in sent[-1].items()}
        assert len(kept) == 1
        for id, row in sent[-1].items() if kept.pop() else ():
            self.plain.upsert(id, row)

    # Checks

    def item(self, id):
        return self.host.manage("GET", f"/catalog/ads/items/{quote(id)}")

    def check_answers(self, host, catalog, version=None):
        requests, eligible = catalog.requests(self.rng.random(), 3)
        requests = [request | {"vector": None} for request in requests]  # of another width
        filtered, passing = catalog.number_requests(self.rng)
        requests, eligible = requests + filtered[:1], eligible + passing[:1]
        wide = [{"mode": "ann", "k": 200, "time": one["time"], "user": one["user"]} for one in requests[:3]]
        answers = host.infer(requests + wide, version)
        for request, answer, wanted in zip(requests, answers, eligible):
            assert_promises(request, SimpleNamespace(**answer), wanted)
        for request, answer in zip(wide, answers[len(requests) :], strict=True):
            assert set(answer["ids"]) == catalog.eligible(request), version

    def check(self):
        for version in (None, *sorted(self.plain.loaded - {self.plain.default})):
            self.check_answers(self.host, self.plain.catalog(version), version)
        rows = self.plain.rows()
        for id in self.rng.sample(IDS, 4):
            reply = self.item(id)
            assert (reply.status == 200 and reply.json["status"] != "deleted") == (id in rows), id
            if id in rows:
                found, expected = reply.json["item"], written(id, EMPTY | rows[id])
                assert (found.pop("title"), found.pop("targeting")) == (
                    expected.pop("text"),
                    canonical(rows[id].get("targeting")),
                )
                for name in ("start", "end"):
                    assert (found[name] and datetime.fromisoformat(found.pop(name)).timestamp()) == rows[id].get(name)
                for name in (found.keys() | expected.keys()) - {"targeting", "start", "end"}:
                    assert canonical(found.get(name)) == canonical(expected.get(name)), (id, name)

    def check_listing(self):
        """A page of the items that pass a filter, and of those that are paused or deleted."""
        catalog, rule = self.plain.catalog(), random_rule(random.Random(self.plain.now), 1)
        ads = {id: Ad.of(row) for id, row in self.plain.rows().items()}
        passing = sorted(id for id, ad in ads.items() if verdict(rule, ad.attributes))
        query = urlencode({"filter": rule.text, "status": "serving,paused,out_of_flight", "limit": 4})
        page = self.host.manage("GET", f"/catalog/ads/items?{query}").json
        assert (page["count"], page["next"]) == (len(passing), passing[3] if passing[4:] else None)
        assert [one["item"]["item_id"] for one in page["items"]] == passing[:4]
        page = self.host.manage("GET", "/catalog/ads/items?status=paused,deleted").json
        deleted = (
            id for id, item in self.plain.items.items() if item.is_deleted(self.plain.versions[self.plain.default])
        )
        stopped = dict.fromkeys(filter(catalog.is_paused, ads), "paused") | dict.fromkeys(deleted, "deleted")
        assert {one["item"]["item_id"]: one["status"] for one in page["items"]}.items() >= stopped.items()
        assert page["count"] == len(page["items"])

    def step(self, action, **options):
        self.done[action] += 1
        getattr(self, action)(**options)
        self.check()
        if action not in QUICK or self.done.total() % 10 == 0:
            self.check_listing()
        self.moments.append((self.plain.tick(), time.time()))

    def wander(self, steps, slow_share=0.0):
        for _ in range(steps):
            actions = self.slow if self.rng.random() < slow_share else QUICK
            self.step(*self.rng.choices(list(actions), list(actions.values())))


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_a_random_sequence_agrees_with_a_plain_model(files, tmp_path, shards):
    with Run(files["9"], tmp_path, shards, int(os.environ.get("SILVERGRACE_SEED", 5)) + shards) as run:
        run.begin()
        events = [
            ("release", {"age": "stale", "fold": False, "as_of": False}),
            ("release", {"age": "fresh", "fold": True, "as_of": False}),
            ("kill_host", {}),
        ]
        if shards == 1:
            events += [("release_under_changes", {}), ("kill_worker", {}), ("release_later", {"as_of": True})]
        for action, options in events:
            run.wander(12)
            run.step(action, **options)
        run.wander(12)
        run.wander(int(os.environ.get("SILVERGRACE_STEPS", 0)), slow_share=0.04)
        print(f"{run.done.total():,} steps:", dict(run.done))
