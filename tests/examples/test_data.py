"""The converters, on made-up rows in the formats of the public files. What they write goes through our readers."""

import gzip
import json
import runpy
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from silvergrace.publish.tables import read_events, read_items, read_users

FOLDER = Path(__file__).parents[2] / "examples" / "data"
DAY = 86_400
RATINGS = [(1, 30, 4, 9002 * DAY), (2, 10, 1, 9000 * DAY), (1, 20, 5, 9002 * DAY), (1, 10, 3, 9003 * DAY)]
TITLES = {10: '"Crème", The: Part 2 (1991)', 20: "NA", 30: "Zed (a.k.a. Z) (2003)", 40: "Never Rated (1999)"}


def lines(rows, separator):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def dat(encoding):
    movies = lines([(number, title, "Comedy|War") for number, title in TITLES.items()], "::")
    return {"ratings.dat": lines(RATINGS, "::").encode(), "movies.dat": movies.encode(encoding)}


MOVIELENS = {
    "100k": {
        "u.data": lines(RATINGS, "\t").encode(),
        "u.genre": b"unknown|0\nComedy|1\nDrama|2\nWar|3\n\n",
        "u.item": lines([(*movie, "01-Jan-1991", "", "", 0, 1, 0, 1) for movie in TITLES.items()], "|").encode(
            "latin-1"
        ),
        "u.user": b"1|24|F|writer|01234\n2|53|M|other|94043\n",
    },
    "1m": dat("latin-1") | {"users.dat": b"1::F::25::20::01234\n2::M::50::0::94043\n"},
    "10m": dat("utf-8"),
    "latest": {
        "ratings.csv": lines([("userId", "movieId", "rating", "timestamp"), *RATINGS], ",").encode(),
        "movies.csv": (
            'movieId,title,genres\r\n10,"""Crème"", The: Part 2 (1991)",Comedy|War\r\n20,NA,(no genres listed)\r\n'
            "30,Zed (a.k.a. Z) (2003),War\r\n40,Never Rated (1999),War\r\n"
        ).encode(),
    },
}

# Dropping B3, which has one review, leaves C with too few.
REVIEWS = [
    ("A", "B2", 1),
    ("A", "007", 1),
    ("B", "007", 3),
    ("B", "B2", 2),
    ("B", "B2", 2),
    ("C", "B2", 1),
    ("C", "B3", 2),
]
OLD = [{"reviewerID": u, "asin": i, "overall": 5.0, "unixReviewTime": (15_000 + d) * DAY} for u, i, d in REVIEWS]
NEW = [
    {"user_id": u, "asin": "X", "parent_asin": i, "rating": 5.0, "timestamp": (15_000 + d) * DAY * 1000}
    for u, i, d in REVIEWS
]
SOAP = {"title": "Bee's Soap &amp; Oil"}
AMAZON = {
    2014: (OLD, repr, {"asin": "007", "brand": "Hive", "price": 1200.5, "categories": [["Bath", "Soap"], ["Bath"]]}),
    2018: (OLD, json.dumps, {"asin": "007", "brand": "Hive", "price": "$1,200.50", "category": ["Bath", "Soap"]}),
    2023: (NEW, json.dumps, {"parent_asin": "007", "store": "Hive", "price": 1200.5, "categories": ["Bath", "Soap"]}),
}


@pytest.fixture
def convert(monkeypatch, tmp_path):
    """Runs a script, and gives the items' rows and each user's history."""
    monkeypatch.syspath_prepend(FOLDER)

    def convert(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments), "--out", str(tmp_path / "out")])
        runpy.run_path(str(FOLDER / script), run_name="__main__")
        items = read_items(tmp_path / "out" / "items.parquet")
        events = read_events(tmp_path / "out" / "events.parquet", items)
        pairs = list(zip(items.ids.take(events.items).to_pylist(), events.times / (DAY if events.timed else 1)))
        histories = {u: pairs[a:b] for u, a, b in zip(events.user_ids.to_pylist(), events.offsets, events.offsets[1:])}
        return pq.read_table(tmp_path / "out" / "items.parquet").to_pylist(), histories

    return convert


def amazon_files(folder, year):
    reviews, spell, product = AMAZON[year]
    (folder / "reviews.json.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, reviews)).encode()))
    (folder / "meta.json").write_text(f"{spell(product | SOAP)}\n" * 2)
    return folder / "reviews.json.gz", folder / "meta.json"


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", MOVIELENS)
def test_movielens(name, zipped, convert, tmp_path):
    (tmp_path / name).mkdir()
    for file, data in MOVIELENS[name].items():
        (tmp_path / name / file).write_bytes(data)
    source = shutil.make_archive(tmp_path / name, "zip", tmp_path, name) if zipped else tmp_path / name
    items, histories = convert("movielens.py", source)
    assert items[0] == {
        "item_id": 10,
        "text": f"{TITLES[10]} | Comedy | War",
        "genres": ["Comedy", "War"],
        "year": 1991,
    }
    assert [(item["text"][:2], item["year"]) for item in items[1:]] == [("NA", None), ("Ze", 2003)]
    assert histories == {"1": [("20", 9002), ("30", 9002), ("10", 9003)], "2": [("10", 9000)]}
    if name in ("100k", "1m"):
        users = read_users(tmp_path / "out" / "users.parquet").attributes
        assert (users["zip_code"].values[0].as_py(), users["gender"].values[0].as_py()) == ("01234", "F")


@pytest.mark.parametrize("year", AMAZON)
def test_amazon(year, convert, tmp_path):
    items, histories = convert("amazon_reviews.py", *amazon_files(tmp_path, year), "--min-events", 2)
    assert [list(item.values()) for item in items] == [
        ["007", "Bee's Soap & Oil | Hive | Bath, Soap", "Hive", ["Bath", "Soap"], 1200.5],
        ["B2", "", None, [], None],
    ]
    assert histories == {"A": [("007", 15_001), ("B2", 15_001)], "B": [("B2", 15_002), ("007", 15_003)]}


def test_positions_break_ties_by_item_id(convert, tmp_path):
    _, histories = convert("amazon_reviews.py", *amazon_files(tmp_path, 2014), "--min-events", 2, "--positions")
    assert histories == {"A": [("007", 0), ("B2", 1)], "B": [("B2", 0), ("007", 1)]}


def test_mistakes_get_a_message_and_write_nothing(convert, tmp_path, capsys):
    reviews, metadata = amazon_files(tmp_path, 2014)
    (tmp_path / "code.json").write_text("{'asin': print('ran')}\n")
    (tmp_path / "cut.json.gz").write_bytes(reviews.read_bytes()[:-20])
    for arguments, message in [
        (["amazon_reviews.py", metadata, reviews], "meta.json, line 1: no 'reviewerID'"),
        (["amazon_reviews.py", reviews, metadata], "Lower --min-events"),
        (["amazon_reviews.py", tmp_path / "code.json", metadata], "code.json, line 1: not a record"),
        (["amazon_reviews.py", tmp_path / "cut.json.gz", metadata], "ends too soon"),
        (["movielens.py", tmp_path], "holds no u.data"),
        (["movielens.py", metadata], "not a whole zip file"),
        (["movielens.py", tmp_path / "absent.zip"], "absent.zip"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            convert(*arguments)
        printed = capsys.readouterr()
        assert message in printed.err
        assert not printed.out
    assert not (tmp_path / "out").exists()


def test_index_json_becomes_the_sid_column():
    with_sids = runpy.run_path(str(FOLDER / "index_json.py"))["with_sids"]
    items, index = pa.table({"item_id": [7, 3]}), {"3": ["<a_1>", "<b_2>"], "7": ["<a_0>", "<b_2>"]}
    assert with_sids(items, index)["sid"].to_pylist() == [index["7"], index["3"]]
    with pytest.raises(SystemExit, match="lacks 1 of the items, such as '7'"):
        with_sids(items, {"3": index["3"]})


@pytest.mark.parametrize(("text", "message"), [('{"3": [],\n}', "as JSON: .* line [12]"), ('["3"]', "one JSON object")])
def test_an_index_json_that_is_no_object_is_refused(tmp_path, text, message):
    (tmp_path / "index.json").write_text(text)
    with pytest.raises(SystemExit, match=message):
        runpy.run_path(str(FOLDER / "index_json.py"))["read_index"](tmp_path / "index.json")
