"""The soak's clients: some that ask, and one that changes the catalog."""

import json
import random
import threading
from collections import Counter
from http.client import HTTPException
from typing import Any

from benchmarks.http.host import Host
from benchmarks.loopback import call
from benchmarks.report import WrongAnswerError
from benchmarks.soak.ads import ADS, CAMPAIGNS, COUNTRIES, Ads, Query, judge

NAME = "ads"

_BAD = [b"{", b'{"k": 0}', b'{"filter": "price <"}', b'{"filter": "zzz = 1"}', b'{"mode": "zzz"}', b'{"vector": [1]}']
_CHANGE_SECONDS = 0.05  # between two


class _State:
    """The catalog after a change, and after the next once that has been sent. Only clients keep earlier ones alive."""

    def __init__(self, ads: Ads) -> None:
        self.ads = ads
        self.next: _State | None = None

    def onwards(self) -> list[Ads]:
        found, state = [self.ads], self
        while state.next is not None:
            found.append((state := state.next).ads)
        return found


class Traffic:
    """Loads a host until `stop` is set. A wrong answer raises `WrongAnswerError`."""

    def __init__(self, host: Host, ads: Ads) -> None:
        self.host, self._acknowledged = host, _State(ads)
        self.stop, self.counts = threading.Event(), Counter[str]()
        self.kills = 0  # odd from a front end's kill until its end is seen

    def ask(self, seed: int) -> None:
        draw = random.Random(seed)
        while not self.stop.is_set():
            if draw.random() < 0.1:
                self._refused(draw.choice(_BAD))
            else:
                self._judged([Query.draw(draw) for _ in range(draw.choices([1, 8], [9, 1])[0])])

    def change(self) -> None:
        draw = random.Random(0)
        while not self.stop.wait(_CHANGE_SECONDS):
            state, places = self._acknowledged, draw.sample(range(ADS), draw.choices([1, 10, 300], [20, 10, 1])[0])
            action, body, ads = _draw_change(draw, state.ads, places)
            state.next = _State(ads)
            status, reply = call(self.host.management_port, f"/catalog/{NAME}/{action}", json.dumps(body).encode())
            if status != 200:
                raise WrongAnswerError(f"the host answered {status} to {action}: {reply!r}")
            self._acknowledged = state.next
            self.counts[f"{action}s"] += 1
            self._judged([Query.probe(draw, places[0] % CAMPAIGNS)])

    def check_every_ad(self) -> None:
        """Probes each campaign with a user whom nothing bars but the country, and with two others."""
        draw = random.Random(1)
        for campaign in range(CAMPAIGNS):
            probes = [Query.probe(draw, campaign) for _ in range(4)]
            probes[:2] = [one._replace(age=99, country=at, most_cents=10**6) for at, one in enumerate(probes[:2])]
            if not any(self._judged(probes) for _ in range(10)):
                raise WrongAnswerError("the host does not answer")

    def _judged(self, queries: list[Query]) -> bool:
        """Sends one call, and says whether it was answered."""
        before, texts = self._acknowledged, [json.dumps(query.request()) for query in queries]
        if len(texts) == 1:
            reply = self._post(f"/predictions/{NAME}", texts[0].encode(), 200)
        else:
            tensor = {"name": "request", "datatype": "BYTES", "shape": [len(texts)], "data": texts}
            reply = self._post(f"/v2/models/{NAME}/infer", json.dumps({"inputs": [tensor]}).encode(), 200)
        if reply is None:
            return False
        answers = [reply] if len(texts) == 1 else list(map(json.loads, reply["outputs"][0]["data"]))
        for query, answer in zip(queries, answers, strict=True):
            if answer.get("mode") != query.mode:
                raise WrongAnswerError(f"{answer} came for {query}")
            judge(query, answer["ids"], before.onwards())
            self.counts.update({f"{query.mode}_requests": 1, "ads_checked": len(answer["ids"])})
        return True

    def _refused(self, body: bytes) -> None:
        self.counts["bad_requests"] += self._post(f"/predictions/{NAME}", body, 400) is not None

    def _post(self, path: str, body: bytes, expected: int) -> Any:
        """The reply, or None if the host shed the call, or its front end was killed under it."""
        kills = self.kills
        try:
            status, reply = call(self.host.port, path, body)
        except (OSError, HTTPException) as error:
            if kills == self.kills and kills % 2 == 0:
                raise WrongAnswerError(f"a connection failed while no front end was killed: {error!r}") from None
            self.counts["cut_by_the_kill"] += 1
            return None
        if status == 503 and b"overloaded" in reply:
            self.counts["shed"] += 1
            return None
        if status != expected:
            raise WrongAnswerError(f"the host answered {status} to {body[:300]!r}: {reply[:300]!r}")
        return json.loads(reply)


def _draw_change(draw: random.Random, ads: Ads, places: list[int]) -> tuple[str, dict[str, Any], Ads]:
    """A management route, its body, and the ads after it."""
    kind, ids = (
        draw.choices(["rows", "prices", "delete", "items", "campaign"], [4, 3, 1, 2, 2])[0],
        list(map(str, places)),
    )
    cents, stops = [draw.randrange(1, 10_000) for _ in places], draw.random() < 0.25
    if kind == "rows":
        rules = {"least_age": draw.randint(13, 50), "barred": draw.randrange(len(COUNTRIES))}
        ads = ads.changed(places, exists=True, cents=cents, **rules)
        return "upsert", {"items": list(map(ads.row, places))}, ads
    if kind == "prices":  # of which a missing ad's is never read, as only a whole row brings the ad back
        items = [{"item_id": one, "price": price / 100} for one, price in zip(ids, cents)]
        return "upsert", {"items": items, "create": False}, ads.changed(places, cents=cents)
    if kind == "delete":
        return "delete", {"item_ids": ids}, ads.changed(places, exists=False)
    action, campaigns = "pause" if stops else "resume", sorted({place % CAMPAIGNS for place in places[:10]})
    if kind == "items":
        return action, {"item_ids": ids}, ads.changed(places, paused=stops)
    return action, {"campaign_ids": list(map(str, campaigns))}, ads.changed(campaigns, campaign_paused=stops)
