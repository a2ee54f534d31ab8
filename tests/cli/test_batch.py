"""`silvergrace query --out`."""

import asyncio
import gzip
import json
import shutil
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import silvergrace
from silvergrace.cli import batch, parquet_file, request_tables
from silvergrace.cli.request_tables import RequestTable
from silvergrace.config import Config
from silvergrace.live.engine import LiveEngine
from silvergrace.live.pauses import Names
from silvergrace.request.parsing import parse_request
from silvergrace.serving.following import follower
from silvergrace.serving.storage.pause_log import PauseLog
from silvergrace.serving.storage.state import State
from tests.worlds import NOON, assert_alike, table_of


@pytest.fixture
def query(run, model_file, tmp_path):
    """Answers a table or a path, and gives the outcome and the rows of the result, or None if there is none."""

    def query(source, *options, model=model_file):
        if isinstance(source, pa.Table):
            pq.write_table(source, tmp_path / "requests.parquet")
            source = tmp_path / "requests.parquet"
        done = run(
            "query", model, source, "--out", out := tmp_path / "out/results.parquet", "--device", "cpu", *options
        )
        return done, pq.read_table(out).to_pylist() if out.exists() else None

    return query


def parsed(path):
    requests = (one for block in RequestTable(path).blocks(Config()) for one in block.requests)
    found = [{name: getattr(one, name) for name in CLEAN[0]} for one in map(parse_request, requests)]
    return [one | {"vector": None if one["vector"] is None else one["vector"].tolist()} for one in found]


def test_each_row_gets_what_retrieve_gives(query, world, world_file, monkeypatch):
    model = silvergrace.load(world_file, "cpu")
    model.upsert([{"item_id": "new", "text": "topic1", "targeting": None}, {"item_id": "item-1", "text": "topic2"}])
    monkeypatch.setattr("silvergrace.cli.following.LiveEngine", lambda *_: model._engine)
    monkeypatch.setattr(request_tables, "BLOCK_ROWS", 9)
    monkeypatch.setattr(batch, "MOST_RESULTS", 50)
    monkeypatch.setattr(batch, "MOST_REQUESTS", 2)
    monkeypatch.setattr(parquet_file, "GROUP_BYTES", 5000)
    requests = [one | {"user_id": row} for row, one in enumerate(world.requests(3, 24)[0])]
    for row in (0, 4, *range(9, 18)):
        requests.insert(row, {"user_id": -row, "k": 0})
    for request in requests[1::3]:
        request["fields"] = ["age", "Interests", "end"]
    done, rows = query(table_of([one | {"user": json.dumps(one.get("user"))} for one in requests]), model=world_file)
    assert done.status == 2
    assert "11 of 35 requests could not be answered" in done.err
    assert any("new" in (row["ids"] or ()) for row in rows)
    for number, (request, row, response) in enumerate(
        zip(requests, rows, model.retrieve(requests, "return"), strict=True)
    ):
        assert row["user_id"] == request["user_id"]
        if request["k"] == 0:
            assert row["error"].endswith(f"requests.parquet, row {number + 2}, {response}")
            assert {name for name, cell in row.items() if cell is not None} == {"user_id", "error"}
            continue
        assert_alike(row, expected := response.to_dict())
        assert (row["error"], row["mode"], row["model_version"]) == (None, response.mode, response.model_version)
        sources = dict(zip(response.ids, response.sources))
        assert all(sources.get(id, source) == source for id, source in zip(row["ids"], row["sources"], strict=True))
        if "fields" not in expected:
            assert set(row["fields"].values()) == {None}
        for place, id in enumerate(row["ids"][:5] if "fields" in expected else ()):
            item = model.item(id)["item"]
            found = [row["fields"][name][place] for name in request["fields"]]
            assert found == [item["age"], item["interests"] and list(map(str, item["interests"])), item["end"]]


CLEAN = [
    {
        "user_id": "7",
        "user": {"country": "US", "age": 31, "score": 19.9},
        "history": ["4", "9007199254740993"],
        "vector": [0.5, 2],
        "k": 3,
        "rank": False,
        "mode": "ann",
        "cap": {"brand": 2},
        "filter": "price < 20",
        "time": NOON + 0.5,
    },
    {"user_id": "8", "user": {"country": "Köln"}, "history": [], "time": NOON - 12 * 3600},
]
MOMENTS = [datetime.fromtimestamp(one["time"], UTC) for one in CLEAN]
COLUMNS = {
    "user": [
        pa.array(
            [one["user"] for one in CLEAN],
            pa.struct({"country": pa.string(), "age": pa.float64(), "score": pa.float32()}),
        ),
        pa.array([{"country": "US", "age": 31, "score": 19.9}, {"country": "Köln", "age": np.nan}]),
        pa.array([{"country": "US", "age": Decimal("31.0"), "score": Decimal("19.90")}, {"country": "Köln"}]),
        pa.array(
            [{name: str(value) for name, value in one["user"].items()} for one in CLEAN],
            pa.map_(pa.string(), pa.string()),
        ),
        pa.array([json.dumps(one["user"]) for one in CLEAN], pa.json_() if hasattr(pa, "json_") else None),
    ],
    "user_id": [[7, 8], [7.0, 8.0], [Decimal(7), Decimal(8)], pa.array(["7", " 8"]).dictionary_encode(), [b"7", b"8"]],
    "history": [[[4, 2**53 + 1], None], ["[4, 9007199254740993]", ""], [[Decimal(4), Decimal(2**53 + 1)], []]],
    "vector": [pa.array([[0.5, 2], None], pa.large_list(pa.float32())), ["[0.5, 2]", None]],
    "k": [[3.0, np.nan], ["3", None], pa.array([3, None], pa.uint8())],
    "rank": [["False", "TRUE"]],
    "cap": [pa.array([{"brand": 2}, None], pa.map_(pa.string(), pa.int64())), ['{"brand": 2}', "null"]],
    "time": [
        *(pa.array(MOMENTS, pa.timestamp(*kind)) for kind in (["ns"], ["ms", "Asia/Tokyo"])),
        [one.isoformat() for one in MOMENTS],
        [round(1000 * one["time"]) for one in CLEAN],
    ],
}


def test_a_table_means_the_same_however_it_is_written(tmp_path):
    (lines := tmp_path / "requests").write_bytes(gzip.compress("\n".join(map(json.dumps, CLEAN)).encode()))
    expected, clean, path = parsed(lines), table_of(CLEAN), tmp_path / "requests.parquet"
    assert (expected[0]["user"]["score"], expected[1]["time"]) == (["19.9"], NOON - 12 * 3600)
    for name, cells in ((name, cells) for name, forms in COLUMNS.items() for cells in forms):
        pq.write_table(clean.drop_columns(name).append_column(name.upper(), [cells]), path)
        assert parsed(path) == expected, (name, cells)

    frame = pd.json_normalize([one | {"cap": json.dumps(one.get("cap"))} for one in CLEAN])
    frame.drop(columns="user_id").set_index(pd.RangeIndex(7, 9, name="user_id")).to_parquet(path)
    assert parsed(path) == expected
    frame.set_axis([5, 1]).to_parquet(path)
    assert parsed(path) == expected
    frame.to_feather(path)
    assert parsed(path) == expected
    texts = {name: [json.dumps(one.get(name)) for one in CLEAN] for name in ("history", "vector")}
    frame.assign(**texts).to_csv(path := tmp_path / "requests.csv", lineterminator=",\n")
    assert parsed(path) == expected

    pq.write_to_dataset(clean, folder := tmp_path / "parts", ["mode"], use_deprecated_int96_timestamps=True)
    (folder / "_SUCCESS").touch()
    assert sorted(parsed(folder), key=lambda one: one["user_id"]) == expected
    pq.write_table(pa.table({"time": [date(2026, 3, 1)], "user.since": [date(2020, 1, 2)]}), path)
    assert [(one["time"], one["user"]) for one in parsed(path)] == [(NOON - 12 * 3600, {"since": ["2020-01-02"]})]
    pq.write_table(pa.table({"user.home": ["[48.85, 2.35]", " []", "[Sale]", None]}), path)
    assert [one["user"].get("home") for one in parsed(path)] == [["48.85", "2.35"], [], ["[Sale]"], None]


def test_a_bad_cell_fails_its_row_alone(query):
    users = ['{"age": 30}', "{'age': 30}", '{"age": 30, "age": 1}', "[1]", '{"age": 30}', None, None]
    columns = {"user": users, "user.age": [*[None] * 4, 31, 31, 31], "error": [*[""] * 6, "unsubscribed"]}
    done, rows = query(pa.table(columns | {"vector": [[1.0, 0.0]] * 7}))
    assert [row["ids"] for row in rows] == [["007", "NA"], *[None] * 4, ["007", "NA"], None]
    causes = ["row 3, field user: this is not valid JSON", "given twice", "expected an object", "column of its own"]
    assert all(cause in row["error"] for cause, row in zip(causes, rows[1:]))
    assert (rows[6]["error"], done.status) == ("unsubscribed", 2)


def test_a_line_of_json_carries_its_error_too(tmp_path):
    (path := tmp_path / "requests.jsonl").write_text(
        '{"k": 3, "error": null}\n{"user_id": 2, "error": "unsubscribed"}\n'
    )
    (block,) = RequestTable(path).blocks(Config())
    assert (block.requests[0], str(block.requests[1])) == ({"k": 3}, "unsubscribed")
    assert block.user_ids.to_pylist() == [None, "2"]


def test_json_lines_and_a_table_without_rows(query, tmp_path):
    (path := tmp_path / "requests.jsonl").write_text('{"user_id": 1, "vector": [1, 0], "fields": ["price"]}\n\n{\n')
    done, (good, bad) = query(path)
    assert (good["user_id"], good["ids"], good["fields"]) == ("1", ["007"], {"price": [19.9]})
    assert bad["error"].startswith(f"{path}, line 3: this is not valid JSON")
    path.write_text("")
    assert "is empty" in query(path)[0].err
    done, rows = query(pa.table({"user_id": pa.array([], pa.int32())}))
    assert (done.status, rows) == (0, [])
    assert pq.read_schema(tmp_path / "out/results.parquet").field("user_id").type == pa.int32()


def test_a_column_that_is_no_field_is_refused_before_the_model_is_read(query, tmp_path):
    for header, message in (("filtre", "Did you mean 'filter'?"), ("country", "name it 'user.country'"), ("K", "two")):
        done, rows = query(pa.table({"k": [1], header: ["x"]}), model=tmp_path / "missing.pt")
        assert (done.status, rows) == (2, None)
        assert message in done.err


def test_a_job_that_fails_leaves_the_earlier_result(query, run, model_file, tmp_path, monkeypatch):
    monkeypatch.setattr(request_tables, "BLOCK_ROWS", 2)
    monkeypatch.setattr(parquet_file, "GROUP_BYTES", 1)
    table = pa.table({"vector": [[1.0, 0.0]] * 9})
    _, earlier = query(table[:1])
    (folder := tmp_path / "parts").mkdir()
    pq.write_table(table, folder / "0.parquet")
    whole = (folder / "0.parquet").read_bytes()
    (folder / "1.parquet").write_bytes(whole[:4] + bytes(40) + whole[44:])
    done, rows = query(folder)
    assert (done.status, rows) == (2, earlier)
    assert "1.parquet: this is not a whole Parquet file" in done.err
    for source, out in ((folder, folder / "2.parquet"), (folder / "0.parquet", folder / "../parts/0.parquet")):
        assert "one of the inputs" in run("query", model_file, source, "--out", out).err
    assert "give --out" in run("query", model_file, folder / "0.parquet").err

    submit, turns = LiveEngine.submit, iter(range(9))

    def interrupted(engine, requests):
        if next(turns) == 3:
            raise KeyboardInterrupt
        return submit(engine, requests)

    monkeypatch.setattr(LiveEngine, "submit", interrupted)
    done, rows = query(table)
    assert (bool(done.status), rows) == (True, earlier)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["results.parquet"]


def test_a_mailing_carries_no_paused_ad(query, run, model_file, tmp_path, monkeypatch):
    model = shutil.copy(model_file, tmp_path / "ads.pt")
    with closing(State(location := tmp_path / "state")) as state:
        asyncio.run(PauseLog(state, "ads").pause(Names(["007"], [], [])))
    request = {"vector": [1, 0], "user": {"age": 30}}
    done, rows = query(table_of([request]), "--state", location, model=model)
    assert (done.status, rows[0]["ids"]) == (0, ["NA"])
    (lines := tmp_path / "requests.jsonl").write_text(json.dumps(request))
    assert json.loads(run("query", model_file, lines, "--state", location, "--name", "ads").out)["ids"] == ["NA"]

    tables = batch._Job.tables
    monkeypatch.setattr(
        batch._Job, "tables", lambda job: monkeypatch.setattr(follower, "MAX_STALE_SECONDS", -1) or tables(job)
    )
    done, later = query(table_of([request] * 2), "--state", location, model=model)
    assert (done.status, later) == (2, rows)
    assert "could serve stopped ads" in done.err


def test_one_large_row_group_is_read_in_little_memory(tmp_path):
    vectors = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(2**23, np.float32), 128)
    pq.write_table(pa.table({"vector": vectors}), path := tmp_path / "large.parquet", use_dictionary=False)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in RequestTable(path).blocks(Config())]
    assert (len(held), pq.read_metadata(path).num_row_groups) == (64, 1)
    assert max(held) < path.stat().st_size / 4
