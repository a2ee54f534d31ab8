import numpy as np
import pyarrow as pa
import pytest

from silvergrace import InputError
from silvergrace.config import Columns, Config
from silvergrace.publish.tables import read_events, read_items, read_users


@pytest.fixture(scope="module")
def items():
    return read_items(pa.table({"item_id": ["a", "b", "7", "007"]}))


def test_events_are_sorted_by_user_and_time_with_ties_in_file_order(write, items):
    log = "user_id,item_id,position,note\nu,007,10,\nv,a,1,\nu,b,9,\nu,7,10,\nu,a,10,\n"
    events = read_events(write(log, "events.csv"), items)
    assert events.user_ids.to_pylist() == ["u", "v"]
    assert events.offsets.tolist() == [0, 4, 5]
    assert events.items.tolist() == [1, 3, 2, 0, 0]
    assert events.times.tolist() == [9, 10, 10, 10, 1]


def test_labels_stay_with_their_events(write, items):
    log = "user_id,item_id,position,Click,buy\nu,a,2,TRUE,0.25\nu,x,1,true,1\nv,a,1,false,\nu,b,1,,0\n"
    labels = read_events(write(log, "events.csv"), items, tasks=["click", " Buy"]).labels
    np.testing.assert_equal(labels, {"click": [np.nan, 1, 0], "buy": [0, 0.25, np.nan]})


@pytest.mark.parametrize(
    ("column", "cells", "message"),
    [
        ("click", [1, 2], "row 3, field click: a label is"),
        ("click", ["yes", "0"], "row 2, field click: a label is"),
        ("click", [[1], [0, 1]], "row 3, field click: a label is"),
        ("click", [None, None], "every label is empty"),
        ("clicks", [0, 1], "no column 'click'.* Did you mean 'clicks'"),
    ],
)
def test_bad_labels_are_refused(items, column, cells, message):
    log = pa.table({"user_id": [1, 1], "item_id": ["a", "b"], "position": [1, 2], column: cells})
    with pytest.raises(InputError, match=message):
        read_events(log, items, tasks=["click"])


def test_integer_ids_mapped_names_and_zones(items):
    log = pa.table({"who": [1, 1], "item_id": [7, 7], "at": ["2026-03-01T12:00:00Z", "2026-03-01T13:00:00+02:00"]})
    events = read_events(log, items, Config(Columns(events={"user_id": "who", "timestamp": "at"})))
    assert (events.user_ids.to_pylist(), events.items.tolist()) == (["1"], [2, 2])
    assert events.times.tolist() == [1772362800, 1772366400]


def test_unknown_items_are_skipped_up_to_half(write, items, caplog):
    log = "user_id,item_id,position\nu,a,1\nv,x,1\nu,y,2\nu,b,3\n"
    events = read_events(write(log, "events.csv"), items)
    assert (events.user_ids.to_pylist(), events.items.tolist()) == (["u"], [0, 1])
    assert "row 3, field item_id: 'x' is not in the items table. 2 of 4 events" in caplog.text
    with pytest.raises(InputError, match=r"events.csv, row 3, field item_id: .* 3 of 5 events .* at most 50%"):
        read_events(write(log + "u,z,4\n", "events.csv"), items)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("user_id,item_id\nu,a\n", "no column timestamp or position"),
        ("item_id,position\na,1\n", "no column user_id"),
        ("user_id,item_id,position\nu,a,1\n,b,2\n", "row 3, field user_id: the id is empty"),
        ("user_id,item_id,position\nu,a,first\n", "row 2, field position: 'first' is not a position"),
        ("user_id,item_id,timestamp\nu,a,1\nu,b,\n", "row 3, field timestamp: the event has no timestamp"),
        ("user_id,item_id,timestamp\nu,a,noon\n", "row 2, field timestamp: 'noon' is not a time"),
    ],
)
def test_bad_events(write, items, log, message):
    with pytest.raises(InputError, match=rf"events\.csv.*{message}"):
        read_events(write(log, "events.csv"), items)


def test_a_repeated_user_is_refused(write):
    with pytest.raises(InputError, match=r"users\.csv, row 3, field user_id: the id 'u' is repeated"):
        read_users(write("user_id,age\nu,20\nu,21\n", "users.csv"))


def test_real_tables(data):
    shop = data / "online-retail"
    items = read_items(shop / "items.parquet")
    events = read_events(shop / "events.parquet", items)
    assert (len(items.ids), len(events.items), list(items.attributes)) == (3659, 386_326, ["price"])
    assert set(events.user_ids.to_pylist()) == set(read_users(shop / "users.parquet").ids.to_pylist())


def test_a_misspelt_name_in_the_config_is_refused(items):
    log = pa.table({"user_id": [1], "item_id": ["a"], "position": [1], "at": [5]})
    with pytest.raises(InputError, match=r"columns\.events\.timestamps: .* Did you mean 'timestamp'"):
        read_events(log, items, Config(Columns(events={"timestamps": "at"})))


@pytest.mark.parametrize(("kind", "good", "bad"), [("number", "007", "old"), ("boolean", "true", "1")])
def test_users_are_held_to_the_declared_types(kind, good, bad):
    users = pa.table({"user_id": ["u", "v", "w"], "x": [[good, good], None, [good, bad]]})
    assert list(read_users(users.slice(0, 2), Config(user_attributes={"X": kind})).attributes) == ["x"]
    assert list(read_users(users, Config(user_attributes={"x": "text"})).attributes) == ["x"]
    with pytest.raises(InputError, match=f"row 4, field x: '{bad}' is not a {kind}"):
        read_users(users, Config(user_attributes={"X": kind}))
