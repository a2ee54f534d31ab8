"""Files and folders as warehouses, Spark and pandas write them."""

import bz2
import json
import lzma
import uuid
from datetime import datetime, timedelta
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from silvergrace import InputError
from silvergrace.catalog.reader.upserts import read_upserts
from silvergrace.catalog.settings import Columns
from silvergrace.publish.config_file import load_config
from silvergrace.publish.tables import read_items
from silvergrace.text.charsets import to_utf8

ZIPS = {"bzip2": bz2.compress, "xz": lzma.compress} | {
    codec: lambda data, codec=codec: pa.compress(data, codec, asbytes=True) for codec in ("zstd", "lz4")
}
VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def saved(kind, *ids):
    table, sink = pa.table({"item_id": pa.array(ids, pa.string())}), pa.BufferOutputStream()
    if kind == "csv":
        return "\n".join(["item_id", *ids, ""]).encode()
    if kind == "jsonl":
        return "\n".join(map(json.dumps, table.to_pylist())).encode()
    if kind == "parquet":
        pq.write_table(table, sink)
    else:
        with (pa.ipc.new_file if kind == "feather" else pa.ipc.new_stream)(sink, table.schema) as writer:
            writer.write(table)
    return sink.getvalue().to_pybytes()


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def ids_of(source):
    return read_items(source).ids.to_pylist()


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "feather", "stream"])
def test_every_part_is_read(tmp_path, cells, kind):
    files = {
        "ads/day=1/part-2.c000": saved(kind, "a", "NULL"),
        "ads/day=1/part-10.any.zst": ZIPS["zstd"](saved(kind, "c")),
        "ads/day=1/part-11": saved(kind),
        "elsewhere/000000_0": saved(kind, "d"),
        **dict.fromkeys(["ads/_SUCCESS", "ads/README.md", "ads/day=1/.part-2.crc", "ads/_tmp/part-0"], b"x"),
    }
    folder = fill(tmp_path, files) / "ads"
    (folder / "day=2").symlink_to(tmp_path / "elsewhere")
    items = read_items(folder)
    assert items.ids.to_pylist() == ["a", "NULL", "c", "d"]
    assert cells(items.attributes["day"]) == [["1"], ["1"], ["1"], ["2"]]
    assert items.locate(3, "day") == f"{folder}/day=2/000000_0, row {1 if kind == 'jsonl' else 2}, field day"


def test_parts_of_json_lines_leave_out_their_nulls(tmp_path, cells):
    fill(tmp_path, {"0.json": b'{"item_id": "a"}\n', "1.json": b'{"item_id": "b", "bid": 2}\n'})
    assert cells(read_items(tmp_path).attributes["bid"]) == [None, ["2"]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"b.csv": saved("csv", "b")}, r"b\.csv: this is delimited text, and .* is Parquet"),
        ({"b.parquet.zst": ZIPS["zstd"](saved("parquet", "b"))[:-5]}, r"b\.parquet\.zst: this file is damaged"),
        ({"b.c000": b""}, r"b\.c000: this is empty"),
    ],
)
def test_a_part_that_cannot_be_read_is_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_items(fill(tmp_path, {"a.parquet": saved("parquet", "a"), **files}))


@pytest.mark.parametrize(("marker", "name"), [(".hoodie/log", "a Hudi"), ("metadata/v1.metadata.json", "an Iceberg")])
def test_tables_with_snapshots_are_refused_by_name(tmp_path, marker, name):
    fill(tmp_path, {"data/a.parquet": saved("parquet", "a"), marker: b"{}"})
    for folder in (tmp_path, tmp_path / "data"):
        with pytest.raises(InputError, match=f"this is {name} table"):
            read_items(folder)


@pytest.mark.parametrize(("target", "message"), [("gone", "day=2: No such file"), (".", "links to a folder")])
def test_broken_links(tmp_path, target, message):
    (fill(tmp_path, {"day=1/a.parquet": saved("parquet", "a")}) / "day=2").symlink_to(target)
    with pytest.raises(InputError, match=message):
        read_items(tmp_path)


@pytest.mark.parametrize("zip", ZIPS)
def test_compressed_files(write, zip):
    data = ZIPS[zip](saved("csv", "a")) + ZIPS[zip](b"b\n")
    assert ids_of(write(data)) == ["a", "b"]
    assert load_config(write(ZIPS[zip](b"[index]\nlists = 3\n"))).index.lists == 3
    with pytest.raises(InputError, match="damaged or cut short"):
        read_items(write(data[:-3]))
    with pytest.raises(InputError, match="longer than the limit"):
        load_config(write(ZIPS[zip](bytes(2**20)) * 10_000))


@pytest.mark.parametrize("delimiter", "\t,;|")
@pytest.mark.parametrize("between", [0, 2])
@pytest.mark.parametrize("title", ['"Old rum', '"Old, dark rum'])
def test_stray_quotes_that_pair_up_lose_no_rows(write, delimiter, between, title):
    rows = [("item_id", "title", "targeting"), ("a", title, "age >= 21"), *[("b", "Pen", "")] * between]
    text = "\n".join(map(delimiter.join, [*rows, ("c", 'Pipe 3"', ""), ("d", "Cup", "")]))
    with pytest.raises(InputError, match="row 2, field title: this cell opens a quote"):
        read_items(write(text))


def test_a_cell_may_have_several_lines(write):
    assert ids_of(write('item_id,title,bid\na,"Warm, dry\nLight, soft",1\nb,"One\nTwo",2\n')) == ["a", "b"]


def test_uuids(tmp_path, cells):
    ids = [uuid.UUID(int=2**127 + 10), uuid.UUID(int=0)]
    column = pa.array([one.bytes for one in ids], pa.uuid())
    owners = pa.array([None, ids[0].bytes], pa.uuid())
    pq.write_table(pa.table({"item_id": column, "campaign_id": owners}), tmp_path / "a.parquet")
    assert ids_of(tmp_path) == ids_of(pd.DataFrame({"item_id": ids})) == list(map(str, ids))
    assert cells(read_items(tmp_path).attributes["campaign_id"]) == [None, [str(ids[0])]]
    assert read_upserts([{"item_id": ids[0]}], Columns())[0].item_id == str(ids[0])


def test_decimal_ids():
    ids = pa.array(map(Decimal, ["0", "10", "-7"]), pa.decimal128(38, 9))
    assert ids_of(pa.table({"item_id": ids})) == ["0", "10", "-7"]


def test_sparks_vectors():
    def read(*vectors):
        return read_items(pa.table({"item_id": range(len(vectors)), "embedding": pa.array(vectors, VECTOR)}))

    dense, sparse = {"type": 1, "values": [1, 2, 3]}, {"type": 0, "size": 3, "indices": [2], "values": [5]}
    assert read(dense).embedding.tolist() == [[1, 2, 3]]
    zeros = sparse | {"indices": [], "values": []}
    assert read(sparse, dense, zeros).embedding.tolist() == [[0, 0, 5], [1, 2, 3], [0, 0, 0]]
    faults = {"do not fit": sparse | {"indices": [3]}, "limit is 8,192": sparse | {"size": 2**31 - 1}, "has none": None}
    for message, bad in faults.items():
        with pytest.raises(InputError, match=f"row 3, field embedding: .*{message}"):
            read(sparse, bad)


def test_a_named_range_index(tmp_path):
    frame = pd.DataFrame({"bid": [1, 2, 3]}, index=pd.RangeIndex(10, 16, 2, name="item_id"))
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=2)
    for source in (frame, pa.table(frame), tmp_path / "a.parquet"):
        assert ids_of(source) == ["10", "12", "14"]
    assert [row.item_id for row in read_upserts(pa.table(frame), Columns())] == ["10", "12", "14"]


@pytest.mark.parametrize("name", ["Beginn", "deadline", "fecha_fin", "締切"])
@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d.%m.%Y 10:00", "%s", None])
def test_a_column_of_times_to_come_is_refused_until_the_config_names_it(caplog, name, form):
    def cells(days):
        moment = datetime.now() + timedelta(days=days)
        return [moment if form is None else moment.strftime(form)]

    others = {"created_at": cells(400), "date": cells(-400), "isbn": [9780306406157], "os": ["4.10.1"]}
    table = pa.table({"item_id": ["a"], name: cells(400), "budget_micros": [2_900_000_000]} | others)
    with pytest.raises(InputError, match=f'(start|end) = "{name}", or "{name.lower()}" = "{name}" for an') as refused:
        read_items(table)
    assert str(refused.value).count("header, field") == 1
    for ours, count in (("end", 5), (name, 6)):
        config = load_config({"columns": {"items": {ours: name}, "date_order": "dmy"}})
        assert len(read_items(table, config).attributes) == count
    assert not caplog.messages


def test_a_part_of_text_among_parquet_is_refused_and_a_note_is_skipped(tmp_path):
    pq.write_table(pa.table({"item_id": ["a"]}), tmp_path / "0.parquet")
    (tmp_path / "schema.json").write_text('{"fields": [{"name": "item_id"}]}')
    assert ids_of(tmp_path) == ["a"]
    for name, rows in {"1.json": '{"bid": 1, "item_id": "b"}\n', "1.txt": "Item ID\tbid\nb\t1\n"}.items():
        (tmp_path / name).write_text(rows)
        with pytest.raises(InputError, match=name):
            ids_of(tmp_path)
        (tmp_path / name).unlink()


@pytest.mark.parametrize("text", ["é", "±", "£5 ½", "“Maß é”"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_short_texts_are_decoded(text, encoding):
    assert to_utf8(f"a,{text}\n".encode(encoding), "a.csv").decode() == f"a,{text}\n"


@pytest.mark.parametrize("data", ["é".encode() + b"\xe9", b"a\x81", "aé".encode("utf-16")[:-1]])
def test_text_of_no_one_encoding_is_refused(data):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        to_utf8(data, "a.csv")
