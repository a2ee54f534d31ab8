"""An upserted row means what the same row of a table would, in any batch."""

import gc
import json
import random
import weakref
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from silvergrace import InputError
from silvergrace.catalog.reader.upserts import read_upserts
from silvergrace.catalog.rows import Row, contents_of, values_of
from silvergrace.config import Columns, Config
from silvergrace.live.pauses import parse_names
from silvergrace.publish.tables import read_items

CELLS = {
    "Title": [None, "", "Golf", 7],
    "text": [None, "clubs ", "<b>"],
    "targeting": [None, "", " ", "age > 3", True],
    "start": [None, "", "2026-03-01", "2026-03-01T12:00:00+02:00", 1772366400, 1772366400000, 20260301],
    "end": [None, "2030/1/2", 20300102, "2030-01-02T00:00:00Z"],
    "embedding": [None, [1, 2.5], [0.1, 0]],
    "sid": [None, [1, 2], [0.0, 3.0]],
    "Campaign ID": [None, 7, 7.0, "007", 9007199254740993, ["a", 1]],
    "price ": [None, "", 19.9, 20.0, 1e-7, -0.0, True, "cafe\u0301", [], [1, 2.5], ["x"], float("nan")],
    "cost": [3],
}
MARCH_7 = datetime(2027, 3, 7, tzinfo=UTC).timestamp()


def read(rows, **settings):
    return read_upserts(rows, Columns(**settings))


def as_published(source, **settings):
    table, first = read_items(source, Config(Columns(**settings))), np.arange(1)
    (values,), (content,) = values_of(table, first), contents_of(table, first)
    del values["item_id"], values["text"]
    has_content = content.text or content.embedding or content.sid
    return Row(table.ids[0].as_py(), values, content if has_content else None)


def test_a_row_is_read_as_a_table_of_it_alone_or_among_others(tmp_path):
    rng, renames, items, expected = random.Random(0), {"bid": "Cost"}, [], []
    for turn in range(120):
        item = {"Item Id": rng.choice([f"00{turn}", turn])} | {name: rng.choice(cells) for name, cells in CELLS.items()}
        (tmp_path / "items.jsonl").write_text(json.dumps(item))
        items.append(item)
        expected.append(as_published(tmp_path / "items.jsonl", items=renames))
        assert read([item], items=renames) == expected[-1:], item
    assert read(items, items=renames) == expected


@pytest.mark.parametrize(
    ("cell", "key"),
    [
        (np.float32(19.9), "19.9"),
        (Decimal("19.90"), "19.9"),
        (Decimal("12345678901234567890"), "12345678901234567890"),
        (datetime(2027, 3, 7, 12), "2027-03-07 12:00:00"),
        (pd.Timestamp("2027-03-07 12:00:00.5", tz="UTC"), "2027-03-07 12:00:00.5Z"),
        (datetime(2027, 3, 7, 12, tzinfo=timezone(timedelta(hours=1))), "2027-03-07 12:00:00+0100"),
        (date(2027, 3, 7), "2027-03-07"),
        (np.array([19.9], np.float32), "19.9"),
    ],
)
def test_a_value_of_any_type_is_keyed_as_at_publish(cell, key):
    table, row = pa.table({"item_id": ["a"], "price": [cell]}), {"item_id": "a", "price": cell}
    others = [[], [{"item_id": "b", "price": "text"}], [{"item_id": "b", "price": datetime.now(UTC)}]]
    forms = [table, table.to_pandas(), *([row, *more] for more in others), *([*more, row] for more in others)]
    assert as_published(table, items={"price": "price"}).values["price"] == (key,)
    assert {one.values["price"] for form in forms for one in read(form) if one.item_id == "a"} == {(key,)}


def test_the_cells_are_freed_once_read_without_a_collection():
    gc.disable()
    try:
        cell = weakref.ref(vector := np.ones(4))
        assert len(read([{"item_id": "a", "embedding": vector, "bid": 1.5, "targeting": "age > 3"}])) == 1
        del vector
        assert cell() is None
    finally:
        gc.enable()


def test_a_vector_may_be_any_kind_of_array():
    cells = [[1.0, 2], (1, 2), np.array([1, 2], np.float16), torch.tensor([1, 2], dtype=torch.bfloat16)]
    rows = read([{"item_id": id, "embedding": cell} for id, cell in enumerate(cells)])
    assert {row.content for row in rows} == {read([{"item_id": 0, "embedding": cell}])[0].content for cell in cells}
    assert {row.content.embedding for row in rows} == {np.array([1, 2], np.float32).tobytes()}


def test_a_row_says_nothing_of_a_column_that_it_leaves_out_and_a_null_cell_clears():
    rows = [{"item_id": "a", "bid": 2}, {"item_id": "b", "Targeting": None, "title": "Golf"}]
    first, second = read(rows)
    assert (first, second.values, second.content.text) == (Row("a", {"bid": ("2",)}), {"targeting": None}, "Golf")
    assert [row.values for row in read(pd.DataFrame(rows))] == [
        {"bid": ("2",), "targeting": None},
        {"bid": None, "targeting": None},
    ]


@pytest.mark.parametrize(
    ("end", "days"),
    [
        *((day, 1) for day in ("2027-03-07", "2027/3/7", "7 Mar 2027", "March 7, 2027", "20270307", "07.03.2027")),
        *((day, 1) for day in (20270307, 20270307.0, date(2027, 3, 7), np.datetime64("2027-03-07"))),
        *((time, 0) for time in ("2027-03-07T00:00:00Z", "2027-03-07 00:00", "7 Mar 2027 12:00 AM", "20270307T0000")),
        *(
            (time, 0)
            for time in (
                MARCH_7,
                int(MARCH_7) * 1000,
                str(MARCH_7),
                "1.8043776e9",
                20270307000000,
                datetime(2027, 3, 7),
            )
        ),
    ],
)
def test_an_end_that_is_a_date_includes_that_day(end, days):
    row = {"item_id": "a", "start": "2027-03-07" if days else "2027-03-06", "end": end}
    expected = (MARCH_7 - 86_400 * (1 - days), MARCH_7 + 86_400 * days)
    assert as_published(pd.DataFrame([row], dtype=object), date_order="dmy").flight() == expected
    for more in ([], [{"item_id": "b", "end": 2_000_000_000}], [{"item_id": "b", "end": "2030-01-01T12:00"}]):
        assert read([row, *more], date_order="dmy")[0].flight() == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"item_id": "a"}, r"field item_id: the id 'a' is repeated from items\[0\]"),
        ({"item_id": ""}, "field item_id: the id is empty"),
        ({"item_id": 1.5}, "field item_id: 1.5 is not an id"),
        ({"item_id": True}, "field item_id: True is not an id"),
        ({"item_id": "\ud800"}, "field item_id: .* cannot be read"),
        ({"targetting": "age > 3"}, "field targetting: this looks like a misspelt targeting"),
        ({"end_date": "2026-03-01"}, "field end_date: this looks like a misspelt end"),
        ({"expires": 1772366400}, "field expires: this looks like a misspelt end"),
        ({"targeting": ["age > 3"]}, "field targeting: .* is not a rule"),
        ({"start": "14/03/2026"}, "field start: .* day and month"),
        ({"start": "2026-03-01T12:00", "end": "2026-03-01T12:00"}, "field end: item 'b' could never be served"),
        ({"start": 46082}, "field start: 46082 looks like a spreadsheet's count of days"),
        ({"start": 2027}, "field start: 2027 looks like .* a year"),
        ({"start": "260301"}, "field start: 260301 looks like .* a date's digits"),
        ({"audience": "country = 'US'"}, "field audience: this looks like a misspelt targeting"),
        ({"end": None, "edn": "2026-03-01"}, "field edn: this looks like a misspelt end"),
        ({"Price": 1, "price": 2}, "field 'price' is given twice"),
        ({"price": {"a": 1}}, "field price: .* cannot be an attribute"),
        ({"price": [None]}, "field price: .* Take the null out"),
        ({"price": float("inf")}, "field price: .* must be finite"),
        ({"price": "e" + "\u0301" * 31}, "field price: .* accents in a row"),
        ({"embedding": [1, float("nan")]}, "field embedding: the item has nan"),
        ({"sid": [1, -1]}, "field sid: .* must be an integer from 0"),
        ({"sid": [float("nan")]}, "field sid: .* must be an integer from 0"),
        ({"": 1}, "a column's name must be text"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(InputError, match=rf"items\[1\], {message}"):
        read([{"item_id": "a"}, {"item_id": "b"} | row])


def test_a_column_that_the_catalog_has_is_no_near_miss():
    (row,) = read_upserts([{"item_id": "a", "valid_from": "2026-03-01"}], Columns(), ["valid_from"])
    assert row.values == {"valid_from": ("2026-03-01",)}


def test_one_id_or_one_row_is_not_taken_for_a_list():
    with pytest.raises(InputError, match="field campaign_ids: expected a list"):
        parse_names(campaign_ids="c1")
    with pytest.raises(InputError, match="expected a list of rows"):
        read({"item_id": "a"})


@pytest.mark.parametrize("null", [pd.NA, pd.NaT])
def test_the_nulls_of_pandas_are_empty_cells(null):
    assert read([{"item_id": "a", "end": null, "price": null}]) == [Row("a", {"end": None, "price": None})]


def test_a_table_with_two_columns_of_one_name_is_refused():
    names, cells = ["item_id", "targeting", "targeting"], ["a", "age > 20", ""]
    for table in (pd.DataFrame([cells], columns=names), pa.table([[cell] for cell in cells], names=names)):
        with pytest.raises(InputError, match="'targeting' and 'targeting' have one name"):
            read(table)
