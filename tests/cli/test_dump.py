"""`silvergrace dump`, and what comes of publishing its output."""

import asyncio
import random
import shutil
from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import silvergrace
from silvergrace import InputError
from silvergrace.cli import parquet_file
from silvergrace.live import builder, dump
from silvergrace.live.edits import Change, HostEdits
from silvergrace.live.item_pages import PageQuery
from silvergrace.live.listing import list_items
from silvergrace.live.pauses import Names
from silvergrace.publish.config_file import load_config
from silvergrace.publish.reindex.folding import Edited
from silvergrace.publish.tables import read_items
from silvergrace.serving.storage.edit_log import EditLog
from silvergrace.serving.storage.pause_log import PauseLog
from silvergrace.serving.storage.state import State
from tests.editing import Recorded, upsert_leniently
from tests.plain_catalog import PlainCatalog, random_ad, random_feed, random_patch, rows_of
from tests.released import models as released
from tests.serving.faults import full_disk, write
from tests.worlds import NOON, ODD_IDS, names

IDS = ODD_IDS + names(50)
ANYONE = {"vector": [1, 1], "time": NOON}


def dumped(model):
    return pa.concat_tables(dump.Dump([model._engine]))


def by_id(table):
    return {row["item_id"]: row for row in table.to_pylist()}


def eligible(model, requests):
    wide = [request | {"k": 200, "mode": "ann", "vector": None} for request in requests]
    return [set(one.ids) for one in model.retrieve(wide)]


def test_a_dump_publishes_to_the_same_eligibility(republish, publish, monkeypatch):
    monkeypatch.setattr(builder, "TIERS", (3, 12))
    monkeypatch.setattr(dump, "BLOCK_ROWS", 7)
    rng = random.Random(6)
    ads = {id: random_ad(rng) for id in IDS[:45]}
    path, plain = republish(rows_of(ads, rng)), PlainCatalog(ads, IDS)
    model = silvergrace.load(path, "cpu")
    new = {id: random_ad(rng) for id in IDS[40:]}
    model.upsert(rows_of(new, rng))
    patches = {id: random_patch(rng) for id in IDS[38:41]}
    model.upsert([{"item_id": id} | row for id, (row, _) in patches.items()])
    feed = random_feed(rng, IDS[::2])
    model.upsert([{"item_id": id} | cells for id, cells in feed.items()])
    changes = [(id, ad.cells()) for id, ad in new.items()] + [(id, cells) for id, (_, cells) in patches.items()]
    for id, cells in [*changes, *feed.items()]:
        plain.patch(id, cells)
    for one in (plain, model):
        one.delete([IDS[3], IDS[50]])
        one.pause(item_ids=[IDS[1], IDS[51]], campaign_ids=["c4"])

    table = dumped(model)
    assert {id: row["status"] for id, row in by_id(table).items()} == {id: model.item(id)["status"] for id in plain.ads}
    drawn = [plain.requests(0, 40, ["ann"]), *(plain.number_requests(rng) for _ in range(5))]
    requests, expected = ([one for part in parts for one in part] for parts in zip(*drawn))
    assert sum(map(len, expected)) > 150
    again = silvergrace.load(publish(table, None, from_model=path), "cpu")
    assert eligible(again, requests) == expected
    alone = silvergrace.load(publish(table), "cpu")
    plainly = [request | {"k": 200, "mode": "ann", "vector": [1] * 16} for request in requests]
    assert [set(one.ids) for one in alone.retrieve(plainly)] == expected

    before, after = by_id(table), by_id(dumped(again))
    assert after.keys() == {id for id in plain.ads if not plain.is_paused(id)}
    for id, row in after.items():
        assert row["embedding"] == pytest.approx(before[id]["embedding"], abs=2e-3)
        assert all(row[name] == before[id][name] for name in ("sid", "title", "targeting", "start", "end"))


AWKWARD = {
    "sku": ["007", "7", "c", "d"],
    "embedding": [[4, 0], [3, 0], [2, 0], [1, 0]],
    "rule": ["tags = 'x'", None, " age >= 21 ", None],
    "start": [None, NOON + 0.25, None, 1772366400.1234567],
    "end": ["2026-03-01", None, "2026-03-02T00:00:00Z", "9999-12-31"],
    "Status": ["paused", "live", None, "live"],
    "item_status": [1, 2, 3, None],
    "code": ["007", "7", "2.50", None],
    "big": [2**63 - 1, 2**53 + 1, 0, None],
    "price": pa.array([19.9, 5, None, 1e30], pa.float32()),
    "sale": [True, False, None, True],
    "tags": ["x|y", "x", None, "y"],
    "sizes": [[1.5], [], None, [2, 1]],
    "note": ["[1, 2]", "{a,b}", "a|b", "a"],
    "blank": [[""], ["a"], None, None],
    "end_date": ["2020-01-01"] * 4,
    "campaign_id": [1, 2, 2, None],
    "nothing": [None] * 4,
}
MAPPED = {
    "columns": {
        "items": {"item_id": "sku", "targeting": "rule", "end_date": "end_date"},
        "lists": {"tags": "|", "note": ""},
    },
    "user_attributes": {"age": "number", "tags": "text"},
}


@pytest.fixture(scope="module")
def awkward(publish):
    return publish(pa.table(AWKWARD), MAPPED)


def test_awkward_columns_keep_their_values_and_settings(run, awkward, publish, tmp_path):
    done = run("dump", awkward, "--out", out := tmp_path / "catalog.parquet")
    assert (done.status, done.out) == (0, f"Wrote {out}: 2 serving, 2 out_of_flight.\n")
    first = by_id(table := pq.read_table(out))["007"]
    assert first["end"] == datetime(2026, 3, 2, tzinfo=UTC)
    kept = {name: first[name] for name in ("status", "item_status_", "code", "big", "price", "tags", "campaign_id")}
    assert list(kept.values()) == ["out_of_flight", "paused", "007", 2**63 - 1, 19.9, ["x", "y"], "1"]

    original = silvergrace.load(awkward, "cpu")
    pd.read_parquet(out, dtype_backend="pyarrow").to_parquet(through_pandas := tmp_path / "pandas.parquet")
    for source, earlier in ((out, awkward), (through_pandas, None)):
        model = silvergrace.load(publish(source, None, from_model=earlier), "cpu")
        assert [model.item(id) for id in AWKWARD["sku"][:3]] == [original.item(id) for id in AWKWARD["sku"][:3]]
        assert model.retrieve([ANYONE | {"user": {"tags": "z|x"}}])[0].ids == ["007"]
        assert model.retrieve([ANYONE | {"time": 1772366400.1234565}])[0].ids == []
        with pytest.raises(InputError, match="age"):
            model.retrieve([ANYONE | {"user": {"age": "old"}}])
    assert table.schema.field("sizes").type == pa.large_list(pa.float64())


def test_points_and_declared_types_are_listed_and_come_back(publish):
    columns = {
        "item_id": list("abcd"),
        "embedding": [[4, 0], [3, 0], [2, 0], [1, 0]],
        "targeting": ["app >= '4.10'", "city = 'köln'", "DISTANCE(at, 5, 6) <= 10", None],
        "Min OS": ["4.9", "4.10", "4.10.0", "5"],
        "brand": ["Acme", "ACME", "other", None],
        "shop": [[6, 5], [5, 6], [5, 5], None],
    }
    config = {"user_attributes": {"app": "version", "city": "caseless", "at": "number"}}
    config |= {"item_attributes": {"Min OS": "version", "brand": "caseless"}, "columns": {"items": {"os": "Min OS"}}}
    model = silvergrace.load(publish(pa.table(columns), config), "cpu")
    model.upsert([{"item_id": "d", "brand": "acme", "shop": [5, 6]}])
    again = silvergrace.load(publish(dumped(model)), "cpu")
    assert [again.item(id)["item"] for id in "abcd"] == [model.item(id)["item"] for id in "abcd"]
    user = {"app": "4.10.0", "city": "KÖLN", "at": [5, 6.01]}
    assert again.retrieve([ANYONE | {"user": user | {"app": "4.9", "at": [6, 5]}}])[0].ids == ["b", "d"]
    model.pause(["b"])
    model.delete(["a"])
    for text, ids in {"os >= '4.10'": "bcd", "brand = 'aCme'": "abd", "NOT DISTANCE(shop, 5, 5) < 1": "abd"}.items():
        assert again.retrieve([ANYONE | {"user": user, "filter": text}])[0].ids == list(ids)
        query = PageQuery.of({"filter": text}, model._engine.catalog.config.item_types())
        assert [id for id, _ in list_items(model._engine.catalog, query).items] == list(ids)


def test_no_stopped_ad_comes_back_in_silence(awkward, publish, caplog):
    model = silvergrace.load(awkward, "cpu")
    upsert_leniently(model._engine, [{"sku": "c", "embedding": [1]}])
    model.delete(["d"])
    model.pause(["007"])
    table = dumped(model).drop_columns(["end_date", "note"])
    assert read_items(table.rename_columns({"silvergrace_dump": "Silvergrace Dump"})).ids.to_pylist() == ["7"]
    assert "stopped items are left out, 1 of 2" in caplog.text
    with pytest.raises(InputError, match="its paused items would be served"):
        read_items(headless := table.drop_columns(["silvergrace_dump"]))
    assert len(read_items(headless, load_config({"columns": {"items": {"status": "status"}}})).ids) == 2

    def with_status(*cells):
        return table.set_column(1, "status", [list(cells)])

    assert len(read_items(with_status("serving", " serving")).ids) == 2
    for wrong, message in (
        (with_status("pausd", "serving"), "'pausd' is not a status"),
        (with_status(None, "serving"), "is not a status"),
        (with_status("paused", "deleted"), "every item of this dump is stopped"),
        (table.drop_columns(["status"]), "no column status"),
        (table.drop_columns(["targeting"]), "no column targeting"),
        (table.set_column(len(table.schema) - 1, "silvergrace_dump", [["x", "x"]]), "not those of one dump"),
    ):
        with pytest.raises(InputError, match=message):
            read_items(wrong, load_config(MAPPED))
    with pytest.raises(InputError, match="Leave out --fold"):
        publish(Edited(table, HostEdits({}, 0, 1)), None, from_model=awkward)


def test_a_dump_is_not_taken_for_the_content_of_other_towers(world_file, publish, caplog):
    table = dumped(silvergrace.load(world_file, "cpu"))[:20]
    model = silvergrace.load(publish(table, None, from_model=released.artifact_path(1)), "cpu")
    assert "encoded again from only the start of their text" in caplog.text
    assert len(dumped(model)["embedding"][0]) == 8


@pytest.mark.parametrize("kind", ["", "shards"])
def test_released_files_under_a_state(run, kind, tmp_path, request):
    served = tmp_path / "store/ads/1.pt"
    served.parent.mkdir(parents=True)
    (shutil.copytree if kind else shutil.copy)(released.artifact_path(1, kind), served)
    location = request.getfixturevalue("database_url") if kind else tmp_path / "store/.state"
    recorded = Recorded(released.files_of(served)[0])
    known = recorded._default.module.codec.ids.read(torch.arange(3))
    recorded.upsert([released.UPSERT, released.UPSERT | {"item_id": "newer"}, {"item_id": known[0], "price": 77}])
    recorded.delete([known[1]])
    with closing(State(location)) as state:
        asyncio.run(write(EditLog(state, "ads"), [Change(*edit) for edit in recorded.edits().edits.items()]))
        asyncio.run(PauseLog(state, "ads").pause(Names([known[2], "newer"], [], [])))
        asyncio.run(PauseLog(state, "shop").pause(Names(["new"], [], [])))
    done = run("dump", served, "--state", location, "--out", out := tmp_path / "catalog.parquet")
    assert done.out == f"Wrote {out}: 47 serving, 2 paused. Left out: 1 deleted.\n", done.err
    rows = by_id(table := pq.read_table(out))
    assert len(table) == len(rows) == 49
    for row in released.items().to_pylist():
        if row["item_id"] not in known:
            found = rows[row["item_id"]]
            assert (found["title"], found["targeting"] or "", found["price"]) == (
                row["text"],
                row["targeting"],
                row["price"],
            )
            assert found["start"] == (row["start"] and datetime.fromisoformat(row["start"]))
    assert (rows[known[0]]["price"], rows["new"]["status"], rows["newer"]["status"]) == (77, "serving", "paused")
    if not kind:
        elsewhere = ["dump", released.artifact_path(1), "--state", location, "--out", out]
        assert "Give --name. The state knows: ads, shop." in run(*elsewhere).err
        assert "47 serving" in run(*elsewhere, "--name", "ads").out


def test_the_file_is_whole_or_as_it_was(run, awkward, tmp_path, monkeypatch):
    (out := tmp_path / "catalog.parquet").write_text("earlier")
    for size in (parquet_file.GROUP_BYTES, 1):  # so that the thread meets it too
        monkeypatch.setattr(parquet_file, "GROUP_BYTES", size)
        with full_disk(), pytest.raises(InputError, match="cannot be written: File too large"):
            parquet_file.write_parquet(out, [pa.table({"n": np.random.default_rng(0).random(9000)})] * 3)
    for place, message in (
        (awkward, "is one of the inputs"),
        (tmp_path, "is not a regular file"),
        (tmp_path / "catalog.csv", "writes a Parquet file"),
        (out / "under.parquet", "is not a folder"),
    ):
        assert message in run("dump", awkward, "--out", place).err
    assert "is in one of the inputs" in run("dump", awkward, "--state", tmp_path, "--out", out).err
    assert "Give --state too" in run("dump", awkward, "--name", "ads", "--out", out).err
    assert "--state is empty" in run("dump", awkward, "--state", "", "--out", out).err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
