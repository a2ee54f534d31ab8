"""Pages of a live catalog, against a plain one."""

import math
import random

import numpy as np
import pytest

import silvergrace
from silvergrace import InputError
from silvergrace.live import builder, listing
from silvergrace.live.item_pages import STATUSES, ItemPage, PageQuery
from silvergrace.live.listing import list_items
from tests.editing import upsert_leniently
from tests.plain_catalog import NUMBERS, PlainCatalog, random_ad, random_feed, random_names, random_patch, rows_of
from tests.random_rules import random_rule, verdict
from tests.worlds import NOON, ODD_IDS, names, vector_catalog

IDS = ODD_IDS + names(60)


@pytest.fixture(scope="module")
def path(publish):
    columns = {"bid": [1, 2, 3, 4, 5, None], "campaign_id": list("aabbcc"), "end": ["2020-01-01", *[None] * 5]}
    return publish(vector_catalog(np.eye(6), **columns))


def page(model, time=NOON, **parameters):
    query = PageQuery.of({name: str(value) for name, value in parameters.items()})
    query.time = time
    (found := list_items(model._engine.catalog, query)).check(query)
    return found


def ids(model, **parameters):
    found = page(model, **parameters)
    assert (found.count, found.more) == (len(found.items), False)
    return [id for id, _ in found.items]


def status_of(plain, id, time):
    if id not in plain.ads:
        return "deleted"
    in_flight = (plain.ads[id].start or -math.inf) <= time < (plain.ads[id].end or math.inf)
    return "paused" if plain.is_paused(id) else "serving" if in_flight else "out_of_flight"


def test_pages_agree_with_a_plain_catalog_under_random_changes(republish, device, monkeypatch):
    monkeypatch.setattr(builder, "TIERS", (3, 12))
    monkeypatch.setattr(listing, "_FIRST_BLOCK", 4)
    rng = random.Random(4)
    ads = {id: random_ad(rng) for id in IDS[:45]}
    model, plain = silvergrace.load(republish(rows_of(ads, rng)), device), PlainCatalog(ads, IDS)
    seen = set()
    for action in ["feed", "delete", "pause", "upsert", "patch", "delete", "resume"] * 3:
        if action == "upsert":
            new = {id: random_ad(rng) for id in rng.sample(IDS, rng.choice([2, 14]))}
            model.upsert(rows_of(new, rng))
            patches = {id: ad.cells() for id, ad in new.items()}
        elif action in ("patch", "feed"):
            some = rng.sample(sorted(plain.ads), 8)
            rows = {id: random_patch(rng) for id in some}
            rows = {id: (cells, cells) for id, cells in random_feed(rng, some).items()} if action == "feed" else rows
            model.upsert([{"item_id": id} | row for id, (row, _) in rows.items()])
            patches = {id: cells for id, (_, cells) in rows.items()}
        else:
            named = {"item_ids": rng.sample(sorted(plain.ads), 3)} if action == "delete" else random_names(rng, IDS)
            for one in (plain, model):
                getattr(one, action)(**named)
            patches = {}
        for id, cells in patches.items():
            plain.patch(id, cells)
        every = plain.deleted | plain.ads
        for turn in range(6):
            rule = random_rule(rng, rng.randint(0, 2), *[NUMBERS] * (turn % 2)) if turn else None
            wanted, time = rng.sample(STATUSES, rng.randint(1, 5)), NOON + rng.choice([-61, -1, 0, 1, 60])
            passing = (id for id, ad in every.items() if rule is None or verdict(rule, ad.attributes))
            expected = sorted(id for id in passing if status_of(plain, id, time) in wanted)
            seen |= {status_of(plain, id, time) for id in expected}
            after, limit = rng.choice(["", rng.choice(IDS), "item-3x"]), rng.choice([1, 5, 100])
            found = page(
                model, time, filter=rule.text if rule else "", status=",".join(wanted), after=after, limit=limit
            )
            later = [id for id in expected if id > after]
            assert (found.count, found.more) == (len(expected), len(later) > limit)
            assert [id for id, _ in found.items] == later[:limit]
    assert seen == set(STATUSES) - {"withheld"}


def test_an_item_is_found_by_its_id_whatever_became_of_it(path, device):
    model = silvergrace.load(path, device)
    model.upsert([{"item_id": id, "embedding": [1] * 6, "tier": id} for id in ("007", "7", "cafe\u0301", "gone")])
    upsert_leniently(model._engine, [{"item_id": "item-5", "embedding": [1]}])
    model.delete(["gone", "item-2", "never"])
    model.pause(["item-1"])
    by_status = {status: ids(model, status=status, filter="item_id IS NOT NULL") for status in STATUSES}
    assert by_status == {
        "serving": ["007", "7", "cafe\u0301", "item-3", "item-4"],
        "out_of_flight": ["item-0"],
        "paused": ["item-1"],
        "withheld": ["item-5"],
        "deleted": ["gone", "item-2", "never"],
    }
    for id in (id for some in by_status.values() for id in some):
        assert ids(model, filter=f"item_id = '{id}'") == ids(model, id=id) == [id]
    assert ids(model, id="item-1", status="serving") == ids(model, id="unknown") == []
    assert ids(model, filter="item_id IN (7, 'x') OR campaign_id = 'c'") == ["7", "item-4", "item-5"]
    assert ids(model, filter="NOT item_id = 'item-3' AND campaign_id = 'b'") == ["item-2"]
    model.delete(["007", "7", "cafe\u0301"])
    assert "tier" not in model._engine.catalog.columns()
    assert ids(model, filter="tier = 'gone'") == ["gone"]
    model.upsert([{"item_id": id, "embedding": [1] * 6} for id in ("item-2", "item-5")])
    assert ids(model, status="deleted,withheld", filter="n >= 0") == []


def test_no_edit_between_pages_repeats_or_skips_an_item(path):
    model = silvergrace.load(path, "cpu")
    first = page(model, limit=3)
    model.upsert([{"item_id": id, "embedding": [1] * 6} for id in ("item-0", "item-4", "a", "z")])
    model.delete(["item-2"])
    rest = page(model, after=first.items[-1][0])
    assert [id for id, _ in first.items + rest.items] == [*names(6), "z"]
    assert (first.count, first.more, rest.count, rest.more) == (6, True, 8, False)
    assert page(model, limit=0) == ItemPage(8, [], False, first.columns)


@pytest.mark.parametrize("feeds", [1, 2])
def test_a_feed_that_renumbers_the_cells_under_a_filter_does_not_mislead_it(path, monkeypatch, feeds):
    model, bids = silvergrace.load(path, "cpu"), [-2, -1][:feeds]

    class Interrupted:
        def __init__(self, bloom):
            self.planes, self._bloom = bloom.planes, bloom

        def __call__(self, *arguments):
            if bids:
                model.upsert([{"item_id": f"item-{len(bids) + 2}", "bid": bids.pop()}])
            return self._bloom(*arguments)

    passing = listing._passing
    monkeypatch.setattr(listing, "_passing", lambda filters, bloom, rule: passing(filters, Interrupted(bloom), rule))
    assert ids(model, filter="bid NOT IN (2, 3)") == ["item-0", "item-3", "item-4"]
    bids += [-4, -3][:feeds]
    assert ids(model, filter="bid BETWEEN 2 AND 3") == ["item-1", "item-2"]
    assert not bids


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"filter": "bdi > 1"}, "parameter filter: the catalog has no column 'bdi'. Did you mean 'bid'?"),
        ({"filter": "bid >"}, "parameter filter: "),
        ({"filter": "item_id > 4"}, "ids are text"),
        ({"status": "paused,active"}, "'active' is not a status"),
        *(({"limit": limit}, "from 0 to 1,000") for limit in ("-1", "1001", "2.5", "²", "9" * 5000)),
        ({"after": "\udcff"}, "not UTF-8"),
    ],
)
def test_a_bad_parameter_is_refused(path, parameters, message):
    with pytest.raises(InputError, match=message):
        page(silvergrace.load(path, "cpu"), **parameters)
