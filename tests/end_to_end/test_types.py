"""Versions, caseless text and points, from a CSV to every way of serving and editing them."""

import csv
import json
import random

import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from torch.export import Dim

import silvergrace
from silvergrace import InputError
from silvergrace.artifact import read
from silvergrace.kernels.runtime.backend import running_on
from silvergrace.layers.codec.collate import collate
from silvergrace.live.dump import Dump
from silvergrace.publish import build
from silvergrace.publish.config_file import load_config
from silvergrace.publish.reindex.folding import Edited
from silvergrace.publish.tables import read_items, read_users
from tests.catalogs import Layers
from tests.editing import Recorded
from tests.random_rules import TYPED, TYPES, as_keys, random_rule, random_user, verdict
from tests.serving.hosts import serving
from tests.sharding.test_variants import merged_answers
from tests.worlds import MODES, NOON, PARTIAL, TINY, assert_promises, events_for, names, table_of, topic_texts

ITEM_TYPES = {"min_app": "version", "Brand": "caseless", "code": "text"}
CONFIG = {"user_attributes": TYPES, "item_attributes": ITEM_TYPES}
PARIS, FIJI = [48.8566, 2.3522], [-16.8, 179.99]
TABLE = """item_id,embedding,targeting,min_app,brand,shop,code,bid
new,"[4, 0]",app >= 4.10,4.10,Stra\u00dfe,"[48.8566, 2.3522]",19.90,1
old,"[3, 0]",app < '4.10',4.9,STRASSE,"[5, 5]",7,2
near,"[2, 0]","DISTANCE(home, -16.8, -179.99) <= 5",4.1,strasse,"[2.3522, 48.8566]",,3
city,"[1, 0]",city = '\u00c9COLE',4.10.0,Other,[5],,4
"""
USER = {"app": "4.10", "home": FIJI, "city": "e\u0301cole"}
CASES = [
    ({}, ["new", "near", "city"]),
    ({"user": {"app": "v4.9.9", "home": FIJI[::-1], "city": "ecole"}}, ["old"]),
    ({"filter": "min_app >= 4.10"}, ["new", "city"]),
    ({"filter": "min_app = '4.10' AND code = '19.90'"}, ["new"]),
    ({"filter": "brand != 'strasse'"}, ["city"]),
    ({"filter": "DISTANCE(shop, 48.86, 2.35) < 1"}, ["new"]),
    ({"filter": "NOT DISTANCE(shop, 48.86, 2.35) < 1"}, ["near"]),
    ({"filter": "DISTANCE(bid, 5, 5) >= 0"}, []),
    ({"cap": {"brand": 1}}, ["new", "city"]),
    ({"cap": {"min_app": 1}}, ["new", "near"]),
]


def request(**fields):
    return {"user": USER, "vector": [1, 0]} | fields


def served(model, **fields):
    return model.retrieve([request(**fields)])[0].ids


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    (path := tmp_path_factory.mktemp("types") / "items.csv").write_text(TABLE, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def path(table):
    build(table, config=CONFIG, out=table.with_name("ads.pt"), device="cpu")
    return table.with_name("ads.pt")


def test_requests_under_load_and_bare_torch(path):
    model, bare = silvergrace.load(path, "cpu"), torch.jit.load(path)
    for fields, ids in CASES:
        assert served(model, **fields) == ids, fields
        user, others = as_keys(fields.get("user", USER)), {name: one for name, one in fields.items() if name != "user"}
        user["city"] = [USER["city"]] if "user" not in fields else user["city"]  # as it was typed
        with torch.jit.optimized_execution(False):
            assert bare.recommend([], user, 9, "ann", float(NOON), vector=[1.0, 0.0], **others)[0] == ids, fields


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"user": {"app": 4.10}}, "as a number 4.10 is 4.1. Send it as text"),
        ({"user": {"app": "latest"}}, "app is declared a version"),
        ({"filter": "code > 3"}, "code is declared text, which has no order"),
        ({"filter": " OR ".join(["DISTANCE(shop, 1, 2) < 3"] * 1001)}, "more than 1000 tests and circles"),
    ],
)
def test_what_a_request_may_not_say(path, fields, message):
    with pytest.raises(InputError, match=message):
        served(silvergrace.load(path, "cpu"), **fields)


def test_explanations(path):
    model = silvergrace.load(path, "cpu")
    assert "app < '4.10' is false" in model.explain(request(), "old")["detail"]
    assert "is 5 (not a latitude and a longitude)" in model.explain(request(user={"home": [5]}), "near")["detail"]
    why = model.explain(request(filter="brand = 'other' OR min_app > 4.10"), "new")
    assert [one["values"] for one in why["clauses"]] == [{"brand": ["Stra\u00dfe"]}, {"min_app": ["4.10"]}]


def test_edits(path):
    model = silvergrace.load(path, "cpu")
    expected = {"min_app": "4.9", "brand": "STRASSE", "shop": [5, 5], "code": "7", "bid": 2}
    assert model.item("old")["item"].items() >= expected.items()
    model.upsert([{"item_id": "near", "bid": 9.5}])
    assert served(model, filter="bid > 9 AND DISTANCE(shop, 2.35, 48.86) < 1 AND NOT DISTANCE(bid, 0, 0) < 1") == []
    assert served(model, filter="bid > 9 AND DISTANCE(shop, 2.35, 48.86) < 1") == ["near"]
    model.upsert(
        [{"item_id": "near", "shop": PARIS}, {"item_id": "city", "shop": [5, 5], "brand": "stra\u1e9ee", "size": 1}]
    )
    assert served(model, filter="DISTANCE(shop, 48.86, 2.35) < 1") == ["new", "near"]
    assert served(model, filter="DISTANCE(shop, 5, 5) <= 0") == ["city"]
    assert served(model, cap={"brand": 1}) == ["new"]
    assert served(model, cap={"size": 1}) == ["new", "near", "city"]
    model.upsert([{"item_id": "old", "min_app": "4.20", "targeting": "app > 4.9 AND DISTANCE(home, -17, 180) < 30"}])
    assert served(model, filter="min_app > 4.10") == ["old"]
    for rows in ([4.10], ["4.9", 4.1], [["4.9", 4.1]], ["[4.10]"], ["soon"]):
        with pytest.raises(InputError, match=r"field min_app: .* (is a version as a number|is not a version)"):
            model.upsert([{"item_id": id, "min_app": one} for id, one in zip(["old", "new"], rows)])


def test_a_swap_of_coordinates_outlives_a_publish_and_is_folded(path, table, publish):
    host = Recorded(path)
    host.upsert([{"item_id": "near", "shop": PARIS}, {"item_id": "city", "shop": [5, 5], "min_app": "4.20"}])
    later = host.engine(publish(table, {}, from_model=path))
    folded = silvergrace.load(publish(Edited(table, host.edits()), {}, from_model=path), "cpu")
    asked = request(filter="DISTANCE(shop, 48.86, 2.35) < 1 OR DISTANCE(shop, 5, 5) < 1 AND min_app > 4.19")
    assert later.answer([later.prepare(asked)])[0].ids == folded.retrieve([asked])[0].ids == ["new", "near", "city"]


def test_a_table_that_swaps_coordinates_overrides_an_edit_and_one_that_reorders_a_set_does_not(publish):
    def version(shop, segments):
        return publish(pa.table({"item_id": ["a"], "embedding": [[1.0, 0.0]], "shop": [shop], "segments": [segments]}))

    host = Recorded(version(PARIS[::-1], [1, 2]))
    host.upsert([{"item_id": "a", "shop": FIJI, "segments": [3]}])
    later = silvergrace.Model(host.engine(version(PARIS, [2, 1])))
    assert later.retrieve([{"vector": [1, 0], "fields": ["shop", "segments"]}])[0].fields == {
        "shop": [PARIS],
        "segments": [[3]],
    }


def test_a_stored_rule_keeps_its_meaning_and_a_new_one_is_refused(publish):
    items = pa.table({"item_id": ["a"], "embedding": [[1.0, 0.0]], "targeting": ["app_version >= 4.10"]})
    with pytest.raises(InputError, match=r'row 2, field targeting: .* declare app_version = "version"'):
        publish(items, {})
    host = Recorded(path := publish(items.drop_columns("targeting"), {}))
    with pytest.raises(InputError, match=r"items\[0\], field targeting: .*would be read as the number 4\.1"):
        silvergrace.load(path, "cpu").upsert(items)
    host.upsert(items)
    engine = host.engine()
    answers = engine.answer([engine.prepare(request(user={"app_version": version})) for version in (4, 4.1)])
    assert [one.ids for one in answers] == [[], ["a"]]


@pytest.mark.parametrize(
    ("types", "cells", "message"),
    [
        ({}, "4.9\nb,4.10", r"row 3, field app_version: '4.10' would be read as a number.*\"version\""),
        ({"app_version": "version"}, "n/a", "'n/a' is not a version"),
        ({"app_version": "number"}, "4.1.2", "'4.1.2' is not a number"),
        ({"app_versoin": "version"}, "4", "no column 'app_versoin', which the config names under"),
        ({"campaign_id": "caseless"}, "4", "campaign_id is read in a way of its own"),
    ],
)
def test_what_a_table_may_not_hold(tmp_path, types, cells, message):
    (tmp_path / "items.csv").write_text(f"item_id,app_version\na,{cells}\n")
    with pytest.raises(InputError, match=message):
        read_items(tmp_path / "items.csv", load_config({"item_attributes": types}))


@pytest.mark.parametrize(
    ("name", "other", "refused"),
    [("client", "4.9", True), ("client", "4.90", False), ("client", "5.9", False), ("price", "4.9", False)],
)
def test_a_column_of_any_name_that_counts_past_nine_holds_versions(tmp_path, name, other, refused):
    (path := tmp_path / "items.csv").write_text(f"item_id,{name}\na,{other}\nb,4.10\n")
    if refused:
        with pytest.raises(InputError, match=r"row 3, field client: '4.10' would be read as a number.*\"version\""):
            read_items(path)
    else:
        assert read_items(path).attributes[name].values[1].as_py() == "4.1"


def test_a_table_of_numbers_has_lost_its_versions():
    config = load_config({"user_attributes": {"app": "version"}})
    whole = read_users(pa.table({"user_id": [1, 2], "app": [4.0, None]}), config)
    assert whole.attributes["app"].values.to_pylist() == ["4"]
    with pytest.raises(InputError, match=r"row 3, field app: 4\.1 is a version as a number"):
        read_users(pa.table({"user_id": [1, 2], "app": [4.0, 4.10]}), config)


def test_fields_are_as_they_were_spelt(path):
    model, names = silvergrace.load(path, "cpu"), ["min_app", "brand", "shop"]
    expected = {
        "min_app": ["4.10", "4.1", "4.10.0"],
        "brand": ["Stra\u00dfe", "strasse", "Other"],
        "shop": [PARIS, PARIS[::-1], [5]],
    }
    with torch.jit.optimized_execution(False):
        bare = torch.jit.load(path).recommend([], as_keys(USER), 9, "ann", float(NOON), vector=[1.0, 0.0], fields=names)
    assert model.retrieve([request(fields=names)])[0].fields == bare[2] == expected
    model.upsert([{"item_id": "near", "code": "x"}])
    assert model.retrieve([request(fields=names)])[0].fields == expected


@pytest.mark.parametrize("form", ["arrow", "csv"])
def test_a_column_of_text_gives_text_wherever_it_is_read(publish, tmp_path, form):
    texts = {"zip": ["94043", "02134"], "sku": ["A1", "7"], "lot": ["1", "2"], "flag": ["true", "false"]}
    columns = texts | {"bid": [1, 2.5], "new": [True, False]}
    items, config = pa.table({"item_id": ["a", "b"], "embedding": ["[2, 0]", "[1, 0]"]} | columns), {}
    if form == "csv":
        pyarrow.csv.write_csv(items, items := tmp_path / "items.csv")
        config = {"columns": {"lists": {"lot": "", "flag": ""}}}
    path, asked = publish(items, config), {"vector": [1, 0], "fields": list(columns)}

    def check(model):
        assert repr(model.retrieve([asked])[0].fields) == repr(columns)
        assert repr([model.item("b")["item"][name] for name in columns]) == repr([one[1] for one in columns.values()])

    check(model := silvergrace.load(path, "cpu"))
    with torch.jit.optimized_execution(False):
        bare = torch.jit.load(path).recommend([], {}, 9, "ann", 0.0, vector=[1.0, 0.0], fields=list(columns))
    assert repr(bare[2]) == repr(columns)
    host = Recorded(path)
    for column, value in [("lot", 3), ("sku", 8)]:  # the first is written in place
        columns[column][1] = str(value)
        for edited in (model, host):
            edited.upsert([{"item_id": "b", column: value}])
        check(model)
    check(silvergrace.load(publish(pa.concat_tables(Dump([model._engine])), {}), "cpu"))
    check(silvergrace.load(publish(Edited(items, host.edits()), {}, from_model=path), "cpu"))


def test_a_dump_keeps_types_and_spellings(path, publish):
    table = pa.concat_tables(Dump([silvergrace.load(path, "cpu")._engine]))
    assert sorted(table["brand"].to_pylist()) == ["Other", "STRASSE", "Stra\u00dfe", "strasse"]
    model = silvergrace.load(publish(table, {}), "cpu")
    assert [served(model, **fields) for fields, _ in CASES] == [ids for _, ids in CASES]


@pytest.mark.slow
def test_shards(table, publish):
    found = merged_answers(publish(table, CONFIG, shards=2), [request(k=9, **fields) for fields, _ in CASES])
    assert [one["ids"] for one in found] == [ids for _, ids in CASES]


@pytest.mark.slow
def test_over_http(path):
    with serving(path) as host:
        for fields, ids in CASES:
            assert host.predict(request(**fields)).json["ids"] == ids, fields
        assert host.predict(request(user={"app": 4.10})).status == 400
        assert host.change("upsert", items=[{"item_id": "old", "min_app": 4.10}]).status == 400
        host.change(
            "upsert", items=[{"item_id": "old", "min_app": "4.20", "targeting": "DISTANCE(home, -17, 180) < 30"}]
        )
        assert host.predict(request(filter="min_app > 4.10")).json["ids"] == ["old"]
        listed = host.call("GET", "/catalog/ads/items?filter=min_app%3C%3D4.9.1", port="management").json["items"]
        assert [one["item"]["min_app"] for one in listed] == ["4.1"]


def in_csv(value):
    return json.dumps([str(one) for one in value]) if isinstance(value, list) else value


@pytest.fixture(scope="module")
def typed_world(publish, tmp_path_factory):
    """A trained model of random rules and attributes, and those by id. Its last items are left for upserts."""
    rng, ids = random.Random(0), names(150)
    rules = {id: random_rule(rng, rng.randint(0, 2), TYPED) for id in ids}
    attributes = {id: random_user(rng, TYPED) for id in ids}
    rows = [
        {"item_id": id, "text": text, "targeting": rules[id].text} | attributes[id]
        for id, text in zip(ids, topic_texts(len(ids), 6))
    ]
    with (items := tmp_path_factory.mktemp("typed") / "items.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["item_id", "text", "targeting", *TYPED])
        writer.writeheader()
        writer.writerows({name: in_csv(one) for name, one in row.items()} for row in rows[:120])
    users = table_of(
        [{"user_id": f"user-{user}", "city": ["OSLO", "oslo"][user % 2], "app": "4.10"} for user in range(60)]
    )
    config = TINY | PARTIAL | {"user_attributes": TYPES, "item_attributes": TYPES}
    path = publish(items, config, events=events_for(pa.table({"item_id": ids[:120]})), users=users)
    return path, rows[120:], rules, attributes


def test_random_rules_in_the_scan_and_the_beam(typed_world, load, interpreted):
    path, later, rules, attributes = typed_world
    model, rng = load(path), random.Random(1)
    model.upsert(later)
    cases = [(random_user(rng, TYPED), random_rule(rng, 1, TYPED)) for _ in range(1 if interpreted else 30)]
    requests = [
        {"user": user, "filter": filter.text, "k": 150, "mode": MODES[turn % 3]}
        for turn, (user, filter) in enumerate(cases)
    ]
    for (user, filter), asked, response in zip(cases, requests, model.retrieve(requests)):
        eligible = {id for id in rules if verdict(rules[id], user) and verdict(filter, attributes[id])}
        assert_promises(asked, response, eligible)
        if not interpreted:
            for id in rng.sample(sorted(rules.keys() - eligible), 2):
                assert model.explain(asked, id)["reason"] in ("filtered", "targeting_false", "targeting_unknown")


def test_features_read_every_spelling_alike(typed_world):
    model = silvergrace.load(typed_world[0], "cpu")
    users = [{"city": ["Oslo"], "app": ["v4.10.0"]}, {"city": ["oslo"], "app": ["4.10"]}, {"app": ["4.1"]}]
    found = [model._engine.module.codec.features.encode(user) for user in users]
    assert found == [model._engine.prepare({"user": user}).encoded.features.tolist() for user in users]
    assert found == [[0, 1], [0, 1], []]


@pytest.mark.slow
def test_the_graph_of_an_export_decides_as_the_layers_do(typed_world):
    """Traced for one batch and run on another. Compiling a second package would take minutes."""
    module, rng = read(typed_world[0])[1], random.Random(2)

    def batch(count):
        cases = [(as_keys(random_user(rng, TYPED)), random_rule(rng, 1, TYPED).text) for _ in range(count)]
        encoded = [module.codec([], user, 9, "ann", float(NOON), text, None, None, True) for user, text in cases]
        whole = collate(encoded, module.codec.width, [1, 1, 1], torch.device("cpu"))
        return whole.values, whole.number_slots, whole.numbers, whole.filter, whole.exclude

    layers, example, other = Layers(None, module.pipeline.targeting, module.pipeline.eligibility), batch(5), batch(20)
    shapes = [{0: Dim("requests", max=32), 1: Dim.AUTO}] * 5
    with running_on("torch"):
        expected = layers(*other)
        traced = torch.export.export(layers, example, dynamic_shapes=shapes, strict=False).module()
    assert expected.any()
    assert torch.equal(traced(*other), expected)
