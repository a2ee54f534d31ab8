"""Eligibility as a whole, held to an independent evaluator on every back end and in script."""

import itertools
import json
import math
import random

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from silvergrace.config import Config, FilterConfig
from silvergrace.errors import InputError
from silvergrace.kernels.runtime.backend import running_on
from silvergrace.publish.tables import read_items
from tests.catalogs import Catalog, make_items, pad, set_bits
from tests.random_rules import POOLS, TYPED, TYPES, Node, kilometres, random_rule, random_user, verdict
from tests.rule_cases import CASES

SETTINGS = {
    "exact planes": FilterConfig(),
    "bloom": FilterConfig(exact_planes=0),
    "mixed": FilterConfig(bloom_bits=4, bloom_hashes=2, exact_planes=2),
    "one plane": FilterConfig(bloom_bits=1, bloom_hashes=1, exact_planes=0),
}

also_scripted = pytest.mark.parametrize("way", ["torch", "triton", "numba", "script"], indirect=True)


@pytest.fixture(params=["torch", "triton", "numba"])
def way(request, device):
    if request.param == "triton":
        pytest.importorskip("triton")
    if request.param == "numba" and device.type != "cpu":
        pytest.skip("the tests' tensors are on the GPU")
    with running_on("torch" if request.param == "script" else request.param):
        yield request.param


@pytest.fixture
def build(way, device):
    def build(settings=None, types=None, **columns):
        config = Config(filter=settings or FilterConfig(), user_attributes=types or {}, item_attributes=types or {})
        return Catalog(make_items(**columns), device, config, way == "script")

    return build


def passing(node, rows):
    return [i for i, row in enumerate(rows) if verdict(node, row) is True]


def joined(kind, *parts):
    return Node("(" + f" {kind} ".join(part.text for part in parts) + ")", kind, parts)


def equals(name, value):
    return Node(f"{name} = {value}", "in", (value,), name)


@pytest.mark.parametrize(
    ("way", "settings", "typed"),
    [
        *itertools.product(["torch", "triton", "numba"], SETTINGS, [False]),
        *itertools.product(["torch", "numba"], ["exact planes", "one plane"], [True]),
        ("triton", "mixed", True),
        *[("script", "mixed", typed) for typed in (False, True)],
    ],
    indirect=["way"],
)
def test_random_catalogs_and_requests(build, way, device, settings, typed):
    rng, pools = random.Random(settings), TYPED if typed else POOLS
    count = 200
    rules = rng.choices([random_rule(rng, pools=pools) for _ in range(120)] + [None] * 30, k=count)
    rows = [dict.fromkeys(pools) | random_user(rng, pools) for _ in range(count)]
    flights = [(rng.choice([-math.inf, -math.inf, 1, 2]), rng.choice([3, 4, math.inf])) for _ in range(count)]
    texts = [rule and rule.text for rule in rules]
    catalog = build(SETTINGS[settings], TYPES if typed else None, rules=texts, rows=rows, flights=flights)
    requests, expected = [], []
    for _ in range(4 if way == "triton" and device.type == "cpu" else 70):
        user, node, time = random_user(rng, pools), random_rule(rng, pools=pools), rng.randint(0, 4)
        exclude = rng.choices(range(count), k=rng.randint(0, 20))
        requests.append({"user": user, "filter": node.text, "time": time, "exclude": exclude})
        expected.append(
            [
                i
                for i in passing(node, rows)
                if (rules[i] is None or verdict(rules[i], user) is True)
                and flights[i][0] <= time < flights[i][1]
                and i not in exclude
            ]
        )
    assert any(expected)
    assert catalog.eligible(requests, spare=3) == expected


def somewhere_from(rng, centre, km):
    """The place that far from `centre`, in a random direction."""
    north, angle, bearing = math.radians(centre[0]), km / 6371.0088, rng.uniform(0, 2 * math.pi)
    up, along = math.cos(angle), math.sin(angle) * math.cos(bearing)
    x, y = up * math.cos(north) - along * math.sin(north), math.sin(angle) * math.sin(bearing)
    z = up * math.sin(north) + along * math.cos(north)
    east = (centre[1] + math.degrees(math.atan2(y, x)) + 180) % 360 - 180
    return [round(math.degrees(math.atan2(z, math.hypot(x, y))), 9), round(east, 9)]


def test_circles_of_every_size_are_right_to_a_metre(build, way, device):
    rng = random.Random(0)
    count = 3 if way == "triton" and device.type == "cpu" else 150
    special = [[90, 0], [0, 180], [0, 0], [-90, 0], [0, -90], [45, 45], [-89.9999, -180]]
    centres = [*special, *(somewhere_from(rng, [0, 0], rng.uniform(0, 20_000)) for _ in range(count))][:count]
    radii = [
        rng.choice([10 ** rng.uniform(-2, 4.3), 20_015.11]) if i % 9 == 0 else 10 ** rng.uniform(-2, 4.3)
        for i in range(count)
    ]
    places = [
        somewhere_from(rng, *circle) for c, r in zip(centres, radii) for circle in ((c, r - 0.001), (c, r + 0.001))
    ]
    texts = [f"DISTANCE(home, {north:.9f}, {east:.9f}) <= {km}" for (north, east), km in zip(centres, radii)]
    inside = np.array([[kilometres(place, centre) <= km for centre, km in zip(centres, radii)] for place in places])
    assert inside[::2].diagonal().all()
    assert not inside[1::2].diagonal().any()
    targeted = build(rules=texts).eligible([{"user": {"home": place}} for place in places])
    assert targeted == [np.flatnonzero(row).tolist() for row in inside]
    filtered = build(rows=[{"home": place} for place in places]).eligible([{"filter": text} for text in texts])
    assert filtered == [np.flatnonzero(row).tolist() for row in inside.T]


@also_scripted
def test_the_cases_as_targeting(build, way):
    catalog = build(rules=[rule for rule, _, _ in CASES])
    chosen = range(0, len(CASES), 12 if way == "triton" else 1)
    users = [{name.replace("\u00c9", "other "): value for name, value in CASES[i][1].items()} for i in chosen]
    answers = catalog.eligible([{"user": user} for user in users])
    assert [i in answer for i, answer in zip(chosen, answers)] == [CASES[i][2] for i in chosen]


@also_scripted
def test_the_cases_as_filters(build, way):
    rows = [{name.replace("\u00c9", "other "): value for name, value in user.items()} for _, user, _ in CASES]
    catalog = build(rows=rows + [{"\u00e9tat": None}])
    chosen = range(0, len(CASES), 12 if way == "triton" else 1)
    answers = catalog.eligible([{"filter": CASES[i][0]} for i in chosen])
    assert [i in answer for i, answer in zip(chosen, answers)] == [CASES[i][2] for i in chosen]


@also_scripted
def test_either_spelling_of_an_accent_matches_without_normalising(build):
    catalog = build(rules=["town = 'Malm\u00f6'", "town != 'Malm\u00f6'"], rows=[{"a": "caf\u00e9"}, {"a": "cafe"}])
    request = {"keys": {"town": ["Malmo\u0308"]}, "filter": "a IN ('cafe\u0301', 'caf\u00e9', 'cafe')"}
    assert catalog.eligible([request, {"keys": {"town": ["x"]}, "filter": "a != 'cafe\u0301'"}]) == [[0], [1]]


def test_a_name_cannot_pass_for_another_name_and_a_value(build):
    catalog = build(rules=["`a``=` = 'b'", "a = '`=b'"])
    assert catalog.eligible([{"keys": {"a`=": ["b"]}}, {"keys": {"a": ["`=b"]}}]) == [[0], [1]]


def test_not_over_a_tiny_bloom_index_loses_nothing(build):
    rows = [{"brand": f"b{i % 50}", "tags": [f"t{i % 7}", f"t{i % 11}"]} for i in range(100)]
    catalog = build(SETTINGS["one plane"], rows=rows)
    assert catalog.eligible([{"filter": "brand != 'b3'"}, {"filter": "NOT tags IN ('t1', 't9')"}]) == [
        [i for i in range(100) if i % 50 != 3],
        [i for i in range(100) if i % 7 != 1 and i % 11 not in (1, 9)],
    ]


@also_scripted
def test_four_thousand_postcodes(build):
    listed = ", ".join(f"'{code:05}'" for code in range(0, 8000, 2))
    rows = [{"post": f"{code:05}"} for code in range(7700, 8100)]
    catalog = build(rules=[f"post IN ({listed})", f"post NOT IN ({listed})"] * 200, rows=rows)
    requests = [{"user": {"post": post}, "filter": f"post IN ({listed})"} for post in ("07998", "07999")]
    assert catalog.eligible(requests + [{"user": {"post": "00000"}}, {}]) == [
        list(range(0, 300, 2)),
        [],
        list(range(0, 400, 2)),
        [],
    ]


@also_scripted
def test_ranges_over_many_numbers(build):
    rows = [{"price": i / 4, "sizes": [i, i + 100], "mixed": i if i % 3 else "n/a"} for i in range(70)] + [{}]
    filters = ["price < 10", "price NOT BETWEEN 2 AND 12.1", "sizes BETWEEN 60 AND 105", "NOT mixed > 20", "price > 99"]
    assert build(rows=rows).eligible([{"filter": text} for text in filters]) == [
        list(range(40)),
        [*range(8), *range(49, 70)],
        [*range(6), *range(60, 70)],
        [i for i in range(21) if i % 3],
        [],
    ]


def test_nesting_32_deep(build):
    node = equals("n", 0)
    for depth in range(1, 33):
        node = joined("and" if depth % 2 else "or", equals("n", depth), node)
    rng = random.Random(0)
    rows = [{"n": [n for n in range(33) if rng.random() < (0.95 if n % 2 else 0.05)]} for _ in range(40)]
    assert 5 < len(passing(node, rows)) < 35
    assert build(rows=rows).eligible([{"filter": node.text}]) == [passing(node, rows)]
    answers = build(rules=[node.text]).eligible([{"user": row} for row in rows[:6]])
    assert [i for i, answer in enumerate(answers) if answer] == passing(node, rows[:6])


def test_a_thousand_tests_and_the_deepest_stack(build, way):
    def tree(depth):
        if depth == 0:
            return equals("n", rng.randrange(8))
        return joined("and" if depth % 2 else "or", tree(depth - 1), tree(depth - 1))

    rng = random.Random(0)
    # The interpreter is too slow for the whole of it.
    depth, more = (5, 0) if way == "triton" and not torch.cuda.is_available() else (9, 488)
    node = joined("or", tree(depth), *[equals("n", 100 + i) for i in range(more)])
    rows = [{"n": rng.sample(range(8), 5)} for _ in range(15)] + [{"n": [587]}]
    expected = passing(node, rows)
    assert 2 < len(expected) < 14
    assert build(rows=rows).eligible([{"filter": node.text}]) == [expected]
    answers = build(rules=[node.text]).eligible([{"user": row} for row in rows])
    assert [i for i, answer in enumerate(answers) if answer] == expected


@also_scripted
def test_a_flight_includes_its_start_and_not_its_end(build):
    start, end = 1772366400.0, 1772366401.0
    catalog = build(flights=[(start, end), (-math.inf, start), (end, math.inf), (start, start), (-math.inf, math.inf)])
    times = [math.nextafter(start, 0), start, math.nextafter(end, 0), end]
    assert catalog.eligible([{"time": time} for time in times]) == [[1, 4], [0, 4], [0, 4], [2, 4]]


@also_scripted
def test_a_catalog_with_nothing_to_check(build):
    catalog = build(rules=[None, "", " ", "TRUE"])
    assert catalog.layers.view.literals.numel() == 0
    requests = [{"user": {"a": 1}}, {"exclude": [2, 2, 0]}, {"filter": "FALSE"}, {"filter": "TRUE"}]
    assert catalog.eligible(requests) == [[0, 1, 2, 3], [1, 3], [], [0, 1, 2, 3]]


def test_a_padding_request_is_harmless(build, device):
    catalog = build(rules=["a = 1", "b > 1", None], rows=[{"c": 1}] * 3)
    none = pad([[]]).to(device)
    assert set_bits(catalog.layers(none, none, none.double(), none, none)) == [[int(np.argsort(catalog.order)[2])]]


def test_an_item_that_is_not_live_is_never_eligible(build):
    for rules in (None, ["a = 1"] * 3):
        catalog = build(rules=rules, rows=[{"c": 1}, {"c": 2}, {}])
        catalog.layers.view.bloom.planes[0, 0] &= ~(1 << int(np.argsort(catalog.order)[1]))
        requests = [{"user": {"a": 1}, "filter": text} for text in ("", "c = 2", "c != 1 OR c IS NULL")]
        assert catalog.eligible(requests) == [[0, 2], [], [2]]


@also_scripted
def test_an_unknown_value_matches_nothing_and_an_unknown_column_is_an_error(build, way):
    catalog = build(rows=[{"price": 1}, {}])
    assert catalog.eligible([{"filter": "price = 2"}, {"filter": "price != 2"}]) == [[], [0]]
    error, advice = (torch.jit.Error, "its columns are price") if way == "script" else (InputError, "mean price")
    with pytest.raises(error, match=f"no column prise; .*{advice}"):
        catalog.eligible([{"filter": "FALSE AND prise = 2"}])


def test_real_rules(data, device):
    folder = data / "beauty-ads"
    items = read_items(folder / "items.parquet")
    requests = [{"user": json.loads(line)["user"]} for line in (folder / "requests.jsonl").read_text().splitlines()]
    with running_on("triton" if device.type == "cuda" else "torch"):
        answers = Catalog(items, device).eligible(requests)
    ids = items.ids.to_pylist()
    expected = pq.read_table(folder / "eligible.parquet")["eligible"].to_pylist()
    assert [{ids[i] for i in answer} for answer in answers] == [set(row) for row in expected]
