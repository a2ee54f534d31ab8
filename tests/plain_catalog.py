"""A catalog under pauses and edits, as dicts and sets. It shares no code with the package."""

import math
import random
from typing import NamedTuple

from tests.histories import topic_texts
from tests.random_rules import POOLS, random_rule, random_user, verdict
from tests.worlds import NOON, World, iso

OWNERS = {"campaign_ids": "campaign_id", "advertiser_ids": "advertiser_id"}
NUMBERS = {"age": [*POOLS["age"], 17.5, 19, 1e30], "score": [*POOLS["score"], -8, 0.25]}
_TEXTS = topic_texts(50, 6)


class Ad(NamedTuple):
    rule: object
    start: int | None
    end: int | None
    attributes: dict

    @classmethod
    def of(cls, cells):
        attributes = {name: value for name, value in cells.items() if name not in ("targeting", "start", "end")}
        return cls(cells.get("targeting"), cells.get("start"), cells.get("end"), attributes)

    def cells(self):
        return {"targeting": self.rule, "start": self.start, "end": self.end} | self.attributes

    def row(self, id, text):
        flight = {"start": self.start and iso(self.start), "end": self.end and iso(self.end)}
        return {"item_id": id, "text": text, "targeting": self.rule and self.rule.text} | flight | self.attributes


def random_ad(rng):
    """Some are in two campaigns, and some in none."""
    campaign = rng.choice([None, "c0", "c1", "c2", "c3", ["c0", "c4"]])
    return Ad(
        random_rule(rng, rng.randint(0, 2)) if rng.random() < 0.6 else None,
        rng.choice([None, None, NOON - 60, NOON]),
        rng.choice([None, None, NOON + 1, NOON + 60]),
        random_user(rng) | {"campaign_id": campaign, "advertiser_id": rng.choice([None, 1, 2, 3, 4])},
    )


def rows_of(ads, rng):
    return [ad.row(id, rng.choice(_TEXTS)) for id, ad in ads.items()]


def random_patch(rng):
    """Some columns of a row, and the same for `PlainCatalog.patch`."""
    ad = random_ad(rng)
    cells = ad.cells()
    chosen = rng.sample(sorted(cells), rng.randint(1, 3))
    return {column: ad.row("", "")[column] for column in chosen}, {column: cells[column] for column in chosen}


def random_feed(rng, ids):
    """The same columns of numbers for each of the ids. Some of the numbers are in no table."""
    columns = rng.sample(sorted(NUMBERS), rng.choice([1, 1, 2]))
    return {id: {name: rng.choice([None, *NUMBERS[name]]) for name in columns} for id in ids}


def random_names(rng, ids):
    names = {"item_ids": rng.sample(ids, 6), "campaign_ids": [f"c{rng.randrange(6)}"]}
    names["advertiser_ids"] = [rng.choice([str, int])(rng.randrange(6))]
    return {field: names[field] for field in rng.sample(sorted(names), rng.randint(1, 2))}


class PlainCatalog(World):
    """`World.requests` draws requests for it."""

    def __init__(self, ads, ids):
        """`ids` are all that are ever used."""
        self.ads, self.ids, self.paused, self.deleted = dict(ads), ids, set(), {}

    def pause(self, **names):
        self.paused |= {(field, str(id)) for field, ids in names.items() for id in ids}

    def resume(self, **names):
        self.paused -= {(field, str(id)) for field, ids in names.items() for id in ids}

    def delete(self, item_ids):
        self.deleted |= {id: self.ads.pop(id) for id in item_ids if id in self.ads}

    def patch(self, id, cells):
        earlier = self.ads.get(id) or self.deleted.get(id)
        self.ads[id] = Ad.of((earlier.cells() if earlier else {}) | cells)

    def names_of(self, id):
        """The pauses that would stop it."""
        held = {field: self.ads[id].attributes.get(column) for field, column in OWNERS.items()} | {"item_ids": id}
        lists = {field: value if isinstance(value, list) else [value] for field, value in held.items()}
        return {(field, str(value)) for field, values in lists.items() for value in values}

    def is_paused(self, id):
        return bool(self.names_of(id) & self.paused)

    def covered(self, names):
        named = {(field, str(id)) for field, ids in names.items() for id in ids}
        return [id for id in self.ads if self.names_of(id) & named]

    def number_requests(self, rng):
        """Requests for all the items that pass a filter on the columns of feeds, and the ids that do."""
        filters = [random_rule(rng, rng.randint(0, 1), NUMBERS) for _ in range(2)]
        requests = [{"k": 200, "time": NOON, "user": random_user(rng), "filter": one.text} for one in filters]
        requests = [request | {"mode": mode} for request, mode in zip(requests, ("ann", "generative"))]
        return requests, list(map(self.eligible, requests, filters))

    def auction_requests(self, seed, count):
        """As `requests`, with candidates and spent campaigns and advertisers, alone and together."""
        rng, (requests, passing) = random.Random(seed), self.requests(seed, count)
        for request in requests:
            lists = {
                "candidates": rng.choices([*self.ids, "unknown"], k=rng.choice([0, 1, 30, 60, 300])),
                "exclude_campaigns": rng.choices(["c0", " c1", "c2", "c4", "c9"], k=rng.choice([0, 1, 2]))
                * rng.choice([1, 200]),
                "exclude_advertisers": [rng.choice([str, int])(rng.randrange(6)) for _ in range(rng.randint(1, 2))],
            }
            request |= {field: lists[field] for field in rng.sample(sorted(lists), rng.choice([0, 1, 2, 3, 3]))}
        return requests, [ids & self.eligible(request) for request, ids in zip(requests, passing)]

    def eligible(self, request, filter=None):
        listed = request.get("candidates")
        spent = {(field, str(id).strip()) for field in OWNERS for id in request.get(f"exclude_{field[:-4]}s", [])}
        return {
            id
            for id, (rule, start, end, attributes) in self.ads.items()
            if not self.is_paused(id)
            and (start or -math.inf) <= request["time"] < (end or math.inf)
            and (rule is None or verdict(rule, request.get("user", {})))
            and (filter is None or verdict(filter, attributes))
            and id not in request.get("exclude", [])
            and (listed is None or id in listed)
            and not self.names_of(id) & spent
        }
