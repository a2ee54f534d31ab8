"""The fast codec of `silvergrace.load` against the file's scripted one: the same integers, or the same refusal."""

import random
import re
from dataclasses import fields

import numpy as np
import pytest
import torch

from silvergrace import InputError
from silvergrace.artifact import load_script
from silvergrace.indexing.strings import string_table
from silvergrace.layers.codec.features import UserFeatures
from silvergrace.layers.codec.requests import Encoded
from silvergrace.layers.codec.user_keys import feature_key
from silvergrace.limits import MAX_FIELDS, MAX_K, MAX_NAME, MAX_TEXT
from silvergrace.live.engine import LiveEngine
from silvergrace.request.parsing import Request
from silvergrace.runtime.encoding.users import FeatureIds
from silvergrace.text.messages import last_line
from tests.random_rules import as_keys, random_rule, random_user
from tests.scripting import reloaded
from tests.worlds import NOON, PARTIAL, WIDTH, vector_catalog

POOLS = {
    "age": [-3, 17, 18, 21, 35],
    "score": [-0.5, 0.1, 7.0],
    "country": ["US", "us", "Z\u00fcrich", "Men's"],
    "interests": ["golf", "wine", "caf\u00e9"],
    "premium": [True, False],
}
DECLARED = {"age": "number", "score": "number", "country": "text", "interests": "text", "premium": "boolean"}
OWNERS = ["7", "007", "c1", "caf\u00e9", "a=b"]
SPACES = ["", "", "", " ", "\t\n", "\u00a0"]
DEFAULTS = {"history": [], "user": {}, "k": 100, "mode": "hybrid", "time": float(NOON), "rank": True}
# Each makes a request wrong in one way, as the two codecs may find two mistakes in either order.
MISTAKES = [
    *({"k": k} for k in (0, -1, MAX_K + 1)),
    {"mode": "zzz"},
    {"mode": "hybrid", "rank": False},
    {"vector": [1.0]},
    {"vector": [1e20] * WIDTH},
    *({"cap": cap} for cap in ({"age": 0}, {"age": 1, "zip": 1}, {"codes": 1}, {"zzz": 1}, {"n" * (MAX_NAME + 1): 1})),
    *({field: ["a" * (MAX_TEXT + 1)]} for field in ("history", "exclude", "candidates", "exclude_campaigns")),
    *({"fields": names} for names in (["zzz"], ["age"] * (MAX_FIELDS + 1), ["n" * (MAX_NAME + 1)])),
    {"fields": ["relevance"], "mode": "ann", "rank": False},
    {"user": {"n" * (MAX_NAME + 1): []}},
    {"user": {"zip": ["1"], "Age": ["1"], "AGE": ["2"]}},
    *({"user": {"Country": ["US", text]}} for text in (' ["a"] ', "{a,b}", "a" * (MAX_TEXT + 1))),
    {"user": {"age": ["old"]}},
    {"user": {"premium": ["1"]}},
    {"user": {"interests": ["a;" * 30_000] * 4}},
    *({"filter": text} for text in ("age >", "zzz = 1")),
]


class Codecs:
    """Both codecs of one file. A request has only the types that TorchScript takes."""

    def __init__(self, path):
        self.engine, self.layer = LiveEngine(path, "cpu"), load_script(path, "cpu").codec

    def fast(self, request):
        return self.engine.prepare(request).encoded

    def scripted(self, request):
        given = DEFAULTS | request
        vector = torch.tensor(given["vector"]) if "vector" in given else None
        first = [given[name] for name in ("history", "user", "k", "mode", "time")]
        named = {name: given[name] for name in given.keys() - {*DEFAULTS, "filter", "exclude", "vector"}}
        return self.layer(*first, given.get("filter"), given.get("exclude"), vector, given["rank"], **named)

    def assert_alike(self, request):
        fast = self.fast(request)
        for name, expected in zip(Encoded._fields, self.scripted(request), strict=True):
            assert np.asarray(getattr(fast, name)).tolist() == np.asarray(expected).tolist(), (name, request)
        return fast


@pytest.fixture(scope="module")
def codecs(world, world_file, publish):
    """Of a model with features, former items, declared types and an attribute that is split."""
    rng, items = random.Random(0), world.items[:300]
    rules = [random_rule(rng, 2, POOLS, sql=True).text for _ in range(len(items))]
    items = items.drop_columns("targeting").append_column("targeting", [rules])
    items = items.append_column("campaign_id", [[rng.choice([None, *OWNERS]) for _ in rules]])
    items = items.append_column("advertiser_id", [[rng.sample(OWNERS, rng.randrange(3)) for _ in rules]])
    config = {"user_attributes": DECLARED, "columns": {"lists": {"interests": ";"}}}
    return Codecs(publish(items, PARTIAL | config, from_model=world_file))


def untidy(rng, request):
    """The request with spaces around its text, names in any case, and some values joined or repeated."""

    def padded(texts):
        return [rng.choice(SPACES) + text + rng.choice(SPACES) for text in texts]

    user = as_keys(random_user(rng) | random_user(rng, POOLS))
    if "interests" in user:
        user["interests"] = [";".join(padded(user["interests"]))] * rng.choice([1, 40])
    owners = [*OWNERS, "cafe\u0301", "unknown", ""]
    lists = {
        "candidates": padded([*request["exclude"][9:30], "unknown"][rng.randrange(2) :]),
        "fields": rng.choice([[], [" Age", "item_id"], ["relevance"] * request["rank"]]),
        "exclude_campaigns": padded(rng.choices(owners, k=rng.randrange(4))),
        "exclude_advertisers": padded(rng.choices(owners, k=rng.randrange(4))),
    }
    request = request | {name: lists[name] for name in lists if rng.random() < 0.5}
    return request | {
        "history": padded(request["history"]),
        "exclude": padded(request["exclude"][:9]),
        "user": {rng.choice([name, name.upper()]): padded(values) for name, values in user.items()},
        "time": float(request["time"]),
        "cap": rng.choice([{}, {"Country": 1}, {"age": 4}]),
    }


def test_random_requests_are_encoded_alike(world, codecs):
    rng, requests = random.Random(0), world.requests(seed=30, count=150)[0]
    requests = [untidy(rng, request) for request in requests]
    assert {name for request in requests for name in request} == {one.name for one in fields(Request)} - {
        "fractions",
        "user_id",
        "prompt_ids",
    }
    encoded = list(map(codecs.assert_alike, requests))
    for name in set(Encoded._fields) - {"tokens"}:
        assert len({str(getattr(one, name)) for one in encoded}) > 1, name
    assert max(max(one.history, default=0) for one in encoded) >= 300  # a former item


def test_defaults(codecs):
    codecs.assert_alike({"time": float(NOON)})


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: str(mistake)[:40])
def test_a_mistake_is_refused_in_the_same_words(codecs, mistake):
    with pytest.raises(InputError) as fast:
        codecs.fast(mistake)
    with pytest.raises(torch.jit.Error) as scripted:
        codecs.scripted(mistake)
    # The two cut a long text in different places, and only the fast one names the field of a filter.
    messages = str(fast.value).removeprefix("field filter: "), last_line(scripted.value)
    found, expected = (re.sub(r"'[an.]{40,}'", "...", message).rstrip(".") for message in messages)
    assert expected.endswith(found)


def test_awkward_names_values_and_filters(publish):
    long = "n" * MAX_NAME
    rules = [f"{long} = 'x' OR {long} > 3", "`a``b` != 'x'", "a = 'x\0y' OR a IS NULL", "`\u00c9` = 'caf\u00e9'"]
    count = 400
    tags = [[f"t{item}", f"t{item // 2}"] for item in range(count)]
    path = publish(vector_catalog(np.ones((count, 2)), targeting=rules * (count // 4), tag=tags))
    users = [
        {long: ["x", "4"]},
        {long.upper(): ["4", "5.5"]},
        {long: []},
        {"a`b": ["x"], "A": ["x", "y"] * 3, long: ["x"] * 3},
        {"a": ["x\0y", ""]},
        {"\u00c9": ["cafe\u0301"], "\u00e9": ["caf\u00e9"], "": ["1"]},
    ]
    many = [f"t{item}" for item in range(200)]
    filters = ["n < 3", "n BETWEEN 7.5 AND 300", "NOT n >= 398", "n > 999", "tag IN ('t9', 't399')", f"tag IN {many}"]
    common = {
        "vector": [1.0, 0.0],
        "time": float(NOON),
        "history": ["item-1"],
        "exclude": ["item-1\0item-2", "item-3", ""],
    }
    codecs = Codecs(path)
    with pytest.raises(torch.jit.Error, match="field exclude_campaigns: the catalog has no column campaign_id"):
        codecs.scripted(common | {"exclude_campaigns": ["c1"]})
    for user, text in zip(users, filters):
        codecs.assert_alike(common | {"user": user, "filter": text})


@pytest.mark.parametrize("capacity", [2, 64])
def test_features(capacity):
    keys = [feature_key(*pair) for pair in [("a", "x"), ("a", "y"), ("a", feature_key("b", "c")), ("age", "old")]]
    ids = torch.tensor([7, 4, 5, 6], dtype=torch.int32)
    layer = UserFeatures(string_table(keys), ids, {"age": [18.0, 30.0, 65.0]}, {"age": 0}, 8, capacity)
    scripted, encoding = reloaded(layer), FeatureIds(layer)
    rng, values = random.Random(0), ["x", "y", "c", feature_key("b", "c"), "old", "17.5", "18", "30", "66", "-1"]
    for _ in range(200):
        user = {name: rng.choices(values, k=rng.randrange(4)) for name in ("a", "age", feature_key("a", "b"), "z")}
        assert encoding.find(user) == scripted.encode(user), user
