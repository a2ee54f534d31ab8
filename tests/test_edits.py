"""An upserted row means what the same row of a table would."""

import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from silvergrace import InputError
from silvergrace.config import Columns, Config
from silvergrace.live.edits import Row, parse_names, parse_rows
from silvergrace.live.rows import items_of
from silvergrace.publish.tables import read_items

CELLS = {
    "Title": [None, "", "Golf", 7],
    "text": [None, "clubs ", "<b>"],
    "targeting": [None, "", " ", "age > 3", True],
    "start": [None, "", "2026-03-01", "2026-03-01T12:00:00+02:00", 1772366400, 1772366400000, 20260301],
    "end": [None, "2030/1/2"],
    "embedding": [[1, 2.5], [0.1, 0]],
    "sid": [[1, 2], [0.0, 3.0]],
    "Campaign ID": [None, 7, 7.0, "007", 9007199254740993, ["a", 1]],
    "price ": [None, "", 19.9, 20.0, 1e-7, -0.0, True, "cafe\u0301", [], [1, 2.5], ["x"], float("nan")],
    "cost": [3],
}


def described(items):
    attributes = {
        name: (one.values.take(one.codes).to_pylist(), one.present.tolist()) for name, one in items.attributes.items()
    }
    arrays = (items.embedding, items.sid, items.start, items.end)
    return (
        items.ids.to_pylist(),
        items.text[0].as_py() if items.text else "",
        attributes,
        [*map(np.ndarray.tolist, arrays)],
    )


def test_a_row_is_read_as_a_table_of_it(tmp_path):
    rng, renames = random.Random(0), {"bid": "Cost"}
    for _ in range(120):
        item = {"Item Id": rng.choice(["007", 7, "NA"])} | {name: rng.choice(cells) for name, cells in CELLS.items()}
        (tmp_path / "items.jsonl").write_text(json.dumps(item))
        table, (row,) = read_items(tmp_path / "items.jsonl", Config(Columns(renames))), parse_rows([item], renames)
        ours, theirs = described(items_of([row], row.attributes, content=True)), described(table)
        assert (ours[0], ours[1].split(), *ours[2:]) == (theirs[0], theirs[1].split(), *theirs[2:]), item
        assert row.targeting == (table.targeting[0].as_py() or "")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"item_id": "a"}, r"field item_id: 'a' is repeated from items\[0\]"),
        ({"item_id": ""}, "field item_id: the id is empty"),
        ({"item_id": 1.5}, "field item_id: 1.5 is not an id"),
        ({"item_id": "\ud800"}, "field item_id: .* surrogate"),
        ({"targetting": "age > 3"}, "field targetting: this looks like a misspelt targeting"),
        ({"end_date": "2026-03-01"}, "field end_date: this looks like a misspelt end"),
        ({"expires": 1772366400}, "field expires: this looks like a misspelt end"),
        ({"targeting": ["age > 3"]}, "field targeting: .* is not a rule"),
        ({"start": "01/03/2026"}, "field start: .* day and month"),
        ({"start": "2026-03-01", "end": "2026-03-01"}, "field end: the item could never be served"),
        ({"start": 46082}, "field start: 46082 looks like a spreadsheet's count of days"),
        ({"start": 2027}, "field start: 2027 looks like .* a year"),
        ({"start": "260301"}, "field start: 260301 looks like .* a date's digits"),
        ({"audience": "country = 'US'"}, "field audience: this looks like a misspelt targeting"),
        ({"end": None, "edn": "2026-03-01"}, "field edn: this looks like a misspelt end"),
        ({"Price": 1, "price": 2}, "field 'price' is given twice"),
        ({"price": {"a": 1}}, "field price: .* is not a value"),
        ({"price": [None]}, "field price: null is not a value"),
        ({"price": float("inf")}, "field price: inf is not a usable number"),
        ({"embedding": [1, float("nan")]}, "field embedding: element 1 is nan"),
        ({"sid": [1, -1]}, "field sid: expected a list of integers"),
        ({"sid": [float("nan")]}, "field sid: expected a list of integers"),
        ({"": 1}, "a column's name must be text"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(InputError, match=rf"items\[1\], {message}"):
        parse_rows([{"item_id": "a"}, {"item_id": "b"} | row], {})


def test_one_id_or_one_row_is_not_taken_for_a_list():
    with pytest.raises(InputError, match="field campaign_ids: expected a list"):
        parse_names(campaign_ids="c1")
    with pytest.raises(InputError, match="expected a list of rows"):
        parse_rows({"item_id": "a"}, {})


@pytest.mark.parametrize("null", [pd.NA, pd.NaT])
def test_the_nulls_of_pandas_are_empty_cells(null):
    assert parse_rows([{"item_id": "a", "end": null, "price": null}], {}) == [Row("a", attributes={"price": None})]


def test_a_table_with_two_columns_of_one_name_is_refused():
    names, cells = ["item_id", "targeting", "targeting"], ["a", "age > 20", ""]
    for table in (pd.DataFrame([cells], columns=names), pa.table([[cell] for cell in cells], names=names)):
        with pytest.raises(InputError, match="'targeting' is given twice"):
            parse_rows(table, {})
