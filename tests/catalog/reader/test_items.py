from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from silvergrace import InputError
from silvergrace.catalog.reader.table import BATCH_ROWS, Column
from silvergrace.config import Columns, Config
from silvergrace.limits import MAX_WIDTH
from silvergrace.publish.tables import parquet, read_items

MARCH = datetime(2026, 3, 1, tzinfo=UTC).timestamp()


def named(names):
    return Config(Columns(items=names))


def two(**columns):
    return pa.table({"item_id": ["a", "b"], **columns})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pa.table({"item_id": ["a", "b", "a"]}), "row 4, field item_id: the id 'a' is repeated from row 2"),
        (pa.table({"item_id": ["a", "", None]}), r"row 3, field item_id: the id is empty.*\(2 rows"),
        (pa.table({"item_id": [1.0, 1.5]}), "row 3, field item_id: 1.5 is not an id"),
        (pa.table({"item_id": [True]}), "row 2, field item_id: True is not an id"),
        (two(embedding=[[1.0], [float("nan")]]), "row 3, field embedding: item 'b' has nan"),
        (two(embedding=[[1.0], [1e39]]), r"row 3, field embedding: item 'b' has 1e\+39"),
        (two(embedding=[[1.0], [None]]), "row 3, field embedding: item 'b' has nan"),
        (two(embedding=[[1.0], None]), "row 3, field embedding: item 'b' has none"),
        (two(embedding=[[], []]), "row 2, field embedding: item 'a' has an empty list"),
        (two(embedding=[[1, 2], [3]]), "row 3, field embedding: item 'b' has a list of 1 where others have 2"),
        (two(embedding=["[1, 2]", "[3, x]"]), "row 3, field embedding: item 'b' has 'x'"),
        (two(embedding=["[1, 2]", "[NaN, 1]"]), "row 3, field embedding: item 'b' has nan"),
        (two(embedding=[1.0, 2.0]), "row 2, field embedding: item 'a' has 1.0. Give a list"),
        (two(sid=[[1], [-1]]), "row 3, field sid: item 'b' has -1"),
        (two(sid=[[1], [0.5]]), "row 3, field sid: item 'b' has 0.5"),
        (two(sid=[[1], [2**31]]), "row 3, field sid: item 'b' has 2147483648"),
        (two(targeting=[None, {"country": "US"}]), "row 3, field targeting: .* is not a rule"),
        (two(start=["2026-03-01", "2026-02-30"]), "row 3, field start: '2026-02-30' is not a time"),
        (two(start=[None, 46082]), "row 3, field start: 46082 looks like a spreadsheet's count of days"),
        (two(start=[1, 5], end=[2, 5]), "row 3, field end: item 'b' could never be served"),
    ],
)
def test_bad_cells(table, message):
    with pytest.raises(InputError, match=f"^the items table, {message}"):
        read_items(table)


@pytest.mark.parametrize("form", ["arrow", "csv", "parquet"])
def test_the_limit_on_a_vectors_width(write, tmp_path, form):
    def read(width):
        table = two(embedding=[[1] * width] * 2)
        pq.write_table(table, tmp_path / "items.parquet")
        text = "item_id,embedding\n" + "".join(f'{name},"{[1] * width}"\n' for name in "ab")
        return read_items({"arrow": table, "csv": write(text), "parquet": tmp_path / "items.parquet"}[form])

    assert read(MAX_WIDTH).embedding.shape == (2, 8192)
    with pytest.raises(InputError, match="row 2, field embedding: this list has 8,193 numbers, and the limit is 8,192"):
        read(MAX_WIDTH + 1)


def test_wide_vectors_are_refused_before_most_are_read(tmp_path, monkeypatch):
    wide = pa.FixedSizeListArray.from_arrays(np.zeros(100 * 20_000, np.float32), 20_000)
    pq.write_table(pa.table({"item_id": range(100), "embedding": wide}), tmp_path / "items.parquet")
    monkeypatch.setattr(parquet, "_BATCH_VALUES", 50_000)
    rows, plain = [], Column.plain
    monkeypatch.setattr(
        Column, "plain", lambda self, cells: rows.extend([len(cells)] * self.position) or plain(self, cells)
    )
    with pytest.raises(InputError, match="20,000 numbers"):
        read_items(tmp_path / "items.parquet")
    assert 0 < sum(rows) <= 4


def test_an_embedding_in_several_pieces(tmp_path):
    rows = BATCH_ROWS + 2
    vectors = np.arange(rows * 2, dtype=np.float32).reshape(rows, 2)

    def read():
        table = pa.table(
            {"item_id": np.arange(rows), "embedding": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 2)}
        )
        pq.write_table(table, tmp_path / "items.parquet")
        return read_items(tmp_path / "items.parquet")

    np.testing.assert_array_equal(read().embedding, vectors, strict=True)
    vectors[-1, 0] = np.inf
    with pytest.raises(InputError, match=f"row {rows + 1}, field embedding: item '{rows - 1}' has inf"):
        read()


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *((name, "targeting") for name in ("targetting", "Targetng", "tragetting", "target", "targeting_rule")),
        *((name, "start") for name in ("strat", "Start Date", "starts_at", "flight_start", "statr", "valid_from")),
        *((name, "end") for name in ("edn", "ends", "endDate", "end_time", "expires_at", "deadline")),
    ],
)
def test_near_misses_are_refused_unless_the_config_names_them(name, meant):
    value = "age > 20" if meant == "targeting" else "2026-03-01"
    table = two(**{name: [None, value]})
    with pytest.raises(InputError, match=f"field {name}: this looks like a misspelt {meant}"):
        read_items(table)
    assert list(read_items(table, named({name: name})).attributes) == [name.lower()]
    items = read_items(table, named({meant: name}))
    assert not items.attributes
    assert (
        items.targeting[1].as_py() == value
        if meant == "targeting"
        else getattr(items, meant)[1] == MARCH + 86_400 * (meant == "end")
    )


@pytest.mark.parametrize("day", ["1 March 2026", "Sun, Mar 1, 2026", "01/03/2026, 9:30 AM", 20260301120000])
def test_a_near_miss_holds_times_in_any_spelling(day):
    with pytest.raises(InputError, match="field ends: this looks like a misspelt end"):
        read_items(two(ends=[None, day]))


def test_an_empty_column_does_not_excuse_its_near_miss():
    with pytest.raises(InputError, match=r"(?s)targeting_rule: .* misspelt targeting.*start_date: .* misspelt start"):
        read_items(two(targeting=["", ""], targeting_rule=["", "x = 1"], start=["", ""], start_date=["", "2026-03-01"]))


def test_ordinary_names_are_not_near_misses():
    columns = {name: [4.5, 3] for name in ("stars", "spend", "start_price", "rating", "target_cpa")}
    columns |= {name: ["x", "y"] for name in ("brand", "trend", "state", "marketing", "testing", "high_end", "smart")}
    columns |= {"created_at": ["2026-03-01", None], "end_user_id": [1772323200, 1772323201], "from": ["Mark", "May"]}
    assert list(read_items(two(**columns)).attributes) == list(columns)


def test_the_config_maps_names(write):
    path = write("Export\nSKU;Name;Blurb;Rule\n1;Tent;Sleeps two;age > 20\n2;;Warm;\n")
    items = read_items(path, named({"item_id": "sku", "title": "Name", "text": "blurb", "Targeting": "RULE"}))
    assert items.text.to_pylist() == ["Tent Sleeps two", "Warm"]
    assert items.locate(0, "targeting").endswith("row 3, field Rule")
    assert not items.attributes
    with pytest.raises(InputError, match=r"no column 'rules'.*columns.items.targeting. Did you mean 'rule'"):
        read_items(path, named({"item_id": "sku", "targeting": "rules"}))


def test_empty_columns_are_as_if_absent(write):
    items = read_items(write("item_id,title,embedding,sid,start\na,,,,\n"))
    assert (items.text, items.embedding, items.sid, items.targeting) == (None, None, None, None)


@pytest.mark.parametrize(("key", "meant"), [("targetting", "targeting"), ("start_date", "start")])
def test_a_misspelt_name_in_the_config_is_refused(key, meant):
    with pytest.raises(InputError, match=rf"field Mine: .* columns\.items\.{key} looks like a misspelt {meant}"):
        read_items(two(Mine=[None, "2026-03-01"]), named({key: "Mine"}))


def test_an_attribute_may_be_renamed_to_a_near_miss_beside_the_real_column():
    assert list(read_items(two(targeting=["", "x = 1"], Again=[1, 0]), named({"retargeting": "Again"})).attributes) == [
        "retargeting"
    ]


@pytest.mark.parametrize(
    "rule",
    [
        *("country = 'US'", "age>20 and x = 1", "(NOT zip IN (1, 2))", "age BETWEEN 1 AND 5", "x IS NOT NULL"),
        "DISTANCE(home, 48.8, 2.3) <= 5",
    ],
)
@pytest.mark.parametrize("name", ["audience", "traget", "Unnamed: 3"])
def test_a_column_of_rules_is_refused_under_any_name(name, rule):
    with pytest.raises(InputError, match=f"field {name}: this looks like a misspelt targeting"):
        read_items(two(**{name: [None, rule]}))


@pytest.mark.parametrize("text", ["id=5", "Home > Garden", "Size > 5 only", "Made in (mostly) Italy", "Love is all"])
def test_text_with_signs_is_not_taken_for_rules(text):
    assert list(read_items(two(note=[None, text])).attributes) == ["note"]


@pytest.mark.parametrize(
    ("meant", "name", "value"),
    [("targeting", "targeting_rule", "x = 1"), ("start", "strat", "2026-03-01"), ("end", "end.1", "2026-03-01")],
)
def test_a_near_miss_beside_the_real_column_is_refused_where_it_fills_a_gap(meant, name, value):
    with pytest.raises(InputError, match=f"field {name}: this looks like a misspelt {meant}"):
        read_items(two(**{meant: [value, None], name: [None, value]}))
    assert list(read_items(two(**{meant: [value, None], name: [value, None]})).attributes) == [name]


def test_a_column_that_the_config_displaces_may_not_hold_an_items_only_rule(caplog):
    with pytest.raises(InputError, match=r"row 2, field targeting: this is ignored, .* and that is empty here"):
        read_items(two(targeting=["x = 1", None], Rule=[None, "x = 2"]), named({"targeting": "Rule"}))
    read_items(two(targeting=["x = 1", None], Rule=["x = 3", "x = 2"]), named({"targeting": "Rule"}))
    assert "field targeting: this is ignored, as the config reads Rule in its place" in caplog.text
