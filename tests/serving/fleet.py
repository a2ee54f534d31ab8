"""Real replicas on one database. Each has its own copy of the store, its own clock, and a proxy that can fail it."""

import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from tests.postgres import Proxy
from tests.serving.hosts import REQUEST, serving, wait_until

MAX_STALE = 5
_FIRST = """
import time
time.time, time.time_ns = lambda now=time.time: now() + {0}, lambda now=time.time_ns: now() + {0} * 10**9
from silvergrace.serving import limits
from silvergrace.serving.storage import edit_log, pause_log
limits.BEHIND_SECONDS, pause_log.KEPT = 1, 3
edit_log._FEW *= {0} <= 0  # so that one replica reads even a few numbers by column
"""


class Replica(ExitStack):
    def __init__(self, fleet, skew):
        super().__init__()
        self.store = Path(self.enter_context(tempfile.TemporaryDirectory(dir=fleet.store.parent)))
        self.proxy = self.enter_context(closing(Proxy(fleet.postgres.port)))
        self._fleet, self._skew = fleet, skew
        self.copy_store()

    def start(self):
        options = "--state", self.proxy.url(self._fleet.url), "--max-stale", MAX_STALE
        self.host = self.enter_context(serving(self.store, *options, first=_FIRST.format(self._skew)))
        self.id = next(one["id"] for one in self.roster() if one["this"])
        return self

    def copy_store(self):
        (self.store / "ads").mkdir(exist_ok=True)
        for file in self._fleet.store.glob("ads/*.pt"):
            with suppress(FileExistsError):
                os.link(file, self.store / "ads" / file.name)

    def roster(self):
        return self.host.manage("GET", "/replicas").json.get("replicas", [])

    def is_current(self):
        return any(one["this"] and one["ready"] and not one["lag"] for one in self.roster())

    def answers(self):
        return self.host.predict(REQUEST | {"mode": "ann"}).status == 200

    def default(self):
        return self.host.manage("GET", "/models/ads").json[0]["modelVersion"]

    def warm(self):
        return sorted(self.host.manage("GET", "/catalog/ads").json["versions"])

    def kill(self):
        os.killpg(self.host.process.pid, signal.SIGKILL)
        self.host.process.wait()


class Fleet(ExitStack):
    """It takes a `Host`'s calls of management, and gives each to one of the replicas that are in touch."""

    def __init__(self, postgres, store, rng):
        super().__init__()
        self.postgres, self.store, self._rng = postgres, store, rng
        self.url, self.replicas, self._started = postgres.url(postgres.make_database()), [], 0
        self.cut_off = None  # a replica that cannot reach the database
        self.behind = set()  # as replies have listed them

    def add(self, count=1):
        skews = [(0, 3600, -3600)[number % 3] for number in range(self._started, self._started + count)]
        self._started += count
        with ThreadPoolExecutor(count) as pool:
            self.replicas += pool.map(Replica.start, [self.enter_context(Replica(self, skew)) for skew in skews])

    def remove(self, replica):
        self.replicas.remove(replica)
        replica.close()

    def in_touch(self):
        return [one for one in self.replicas if one is not self.cut_off]

    def any(self):
        return self._rng.choice(self.in_touch())

    def manage(self, method, path, through=None, **options):
        for replica in self.replicas:
            replica.copy_store()
        for _ in range(5):  # a connection may have been cut under it
            reply = (through or self.any()).host.manage(method, path, **options)
            if reply.status != 503 or "Nothing has changed" not in reply.json["message"]:
                break
        if reply.status == 200 and method != "GET":
            self.behind |= set(reply.json["behind"])
            if self.cut_off:
                assert self.cut_off.id in reply.json["behind"] or not self.cut_off.answers()
        return reply

    def promote(self, version, **options):
        return self.manage("PUT", f"/models/ads/{version}/set-default", **options)

    def change(self, action, through=None, **body):
        return self.manage("POST", f"/catalog/ads/{action}", through, body=body)

    def catch_up(self):
        """Waits for those that a reply has listed. All others must have every change already."""
        for replica in self.in_touch():
            if replica.id in self.behind:
                wait_until(replica.is_current)
        self.behind.clear()


class Patient:
    """A replica's `Host`, whose requests are sent again while it is unready. Whatever it answers must be right."""

    def __init__(self, host):
        self._host, self.manage = host, host.manage

    def call(self, *arguments):
        replies = []
        wait_until(lambda: replies.append(self._host.call(*arguments)) or replies[-1].status != 503)
        return replies[-1]

    def infer(self, requests, version=None):
        return type(self._host).infer(self, requests, version)

    def log(self):
        return self._host.log()
