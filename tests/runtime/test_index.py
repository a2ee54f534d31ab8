"""The contract of the index interface: one catalog reads the same, however its items came into the index."""

import numpy as np
import pytest
import torch

import silvergrace
from silvergrace import InputError
from silvergrace.layers.pipeline import constraints_of
from silvergrace.live import builder
from silvergrace.live.engine import LiveEngine
from silvergrace.request.parsing import parse_request
from tests.worlds import MODES, NOON, iso, not_partial

ROWS = [
    {
        "item_id": f"{'a-longer-id' if n % 9 == 8 else 'é'}-{n}",  # so that the segments' slots differ in width
        "title": f"topic{n % 6} number {n}",
        "targeting": f"age >= {n}" if n % 2 else None,
        "end": iso(NOON) if n % 7 == 3 else None,
        "n": n,
        "tags": ["x", f"t{n}"],
    }
    | ({"tier": "ab"[n % 2]} if n >= 12 and n % 3 else {})
    for n in range(24)
]
IDS = [row["item_id"] for row in ROWS]
GONE = {"item_id": "gone", "title": "topic1", "start": iso(NOON), "n": -1}
# The rows that are published, and those of each upsert.
HISTORIES = {
    "published": (ROWS, []),
    "one fresh segment": (ROWS[:8], [ROWS[8:]]),
    "three fresh segments": (
        [row | {"title": "stale", "targeting": "FALSE"} for row in ROWS[:2]] + ROWS[2:6],
        [[*ROWS[:2], ROWS[6] | {"n": 99}, *ROWS[7:17]], [ROWS[6], *ROWS[17:22]], ROWS[22:]],
    ),
}


@pytest.fixture(scope="module")
def open_engine(republish, device):
    def open_engine(published, upserts):
        engine = LiveEngine(republish([*published, GONE], not_partial({"retrieval": {"items_per_sid": 64}})), device)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(builder, "TIERS", (3, 12))
            for rows in upserts:
                engine.editor.upsert(rows, create=True)
        engine.editor.delete(["gone"])
        assert len(engine.snapshot.segments) == 1 + len(upserts)
        return engine

    return open_engine


@pytest.fixture(scope="module")
def published(open_engine):
    return open_engine(*HISTORIES["published"])


@pytest.fixture(scope="module", params=HISTORIES)
def engine(request, open_engine, published):
    return published if request.param == "published" else open_engine(*HISTORIES[request.param])


@pytest.fixture
def index(engine):
    return engine.snapshot


def request_for(age, **fields):
    return parse_request({"user": {"age": age}, "time": NOON, "k": 30} | fields)


def eligible(age, filter=lambda row: True):
    allowed = (row for row in ROWS if not row["end"] and (not row["targeting"] or age >= row["n"]))
    return {row["item_id"] for row in allowed if filter(row)}


def test_segments_follow_one_another_and_each_has_the_columns_before_it(index):
    end, columns = 0, []
    for segment in index.segments:
        assert segment.first == end <= segment.end - segment.ids.size()
        assert len(segment.slots) == segment.end - segment.first
        assert segment.filters.names[: len(columns)] == columns
        end, columns = segment.end, segment.filters.names
    assert sorted(index.columns()) == ["n", "tags", "tier"]


def test_one_segment_serves_each_item(index):
    ids = [*IDS, "gone", "unknown"]
    assert sum(segment.find(ids) >= 0 for segment in index.segments).tolist() == [1] * len(IDS) + [0, 0]
    assert index.find(ids)[-2:].tolist() == [-1, -1]
    assert index.find([]).tolist() == index.read_ids(index.find([])) == index.titles([]) == []


def test_rows_read_back_in_the_order_asked(index, published):
    order = np.random.default_rng(0).integers(len(ROWS), size=60)
    expected, ids = [ROWS[n] for n in order], [IDS[n] for n in order]
    rows = index.find(ids)
    assert index.read_ids(rows) == ids
    assert index.titles([*ids, "unknown"]) == [*(row["title"] for row in expected), ""]
    for name in ("n", "tier", "unknown"):
        values = index.read(rows, lambda segment, at, name=name: segment.read_column(name, at))
        assert values == [str(row[name]) if name in row else None for row in expected]
    rules = index.read(rows, lambda segment, at: list(map(segment.read_rule, at.tolist())))
    assert rules == [row["targeting"] or "" for row in expected]
    ours, theirs = (one.read(one.find(ids), lambda s, at: s.read_sids(at)) for one in (index, published.snapshot))
    assert ours == theirs
    assert len(set(map(tuple, ours))) > 1


def test_a_history_has_the_rows_that_serve_and_keeps_a_deleted_item(index):
    *rows, gone, unknown = index.history_rows([*IDS, "gone", "unknown"]).tolist()
    assert (rows, index.read_ids(np.array([gone])), unknown) == (index.find(IDS).tolist(), ["gone"], -1)
    prepared = index.encode(request_for(1, history=[IDS[-1], "unknown", IDS[0]]))
    assert list(prepared.encoded.history) == [rows[-1], rows[0]]


def test_each_segment_decides_its_own_items(index):
    prepared, found = index.encode(request_for(15, filter="tier = 'a' OR n < 10", exclude=IDS[::4])), set()
    with index.executor.running():
        for segment in index.segments:
            batch, _ = index.executor.stage(segment.constrain(prepared.encoded))
            constraints = constraints_of(batch)
            words = segment.eligibility(segment.targeting(constraints), constraints, batch.exclude)[0].cpu().numpy()
            positions = np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))
            found |= set(segment.ids.read(torch.from_numpy(positions)))
    assert found == eligible(15, lambda row: row.get("tier") == "a" or row["n"] < 10) - set(IDS[::4])


def test_a_batch_and_a_trace_find_each_requests_eligible_items(engine, index):
    ages = [0, 9, 18, 30, 21, 5]
    prepared = [index.encode(request_for(age, mode=MODES[turn % 3])) for turn, age in enumerate(ages)]
    prepared[1] = index.encode(request_for(9, k=200))  # which takes a pass of its own
    for age, one, hits, response in zip(ages, prepared, index.submit(prepared).wait(), engine.answer(prepared)):
        assert sorted(response.ids) == sorted(eligible(age))
        assert index.read_ids(hits.rows) == response.ids
        with index.executor.running():
            rows = index.trace(one)[0].results.rows[0]
        assert sorted(rows[rows >= 0].tolist()) == sorted(hits.rows)


def test_a_cap_counts_a_value_across_segments(engine, index):
    (response,) = engine.answer([index.encode(request_for(30, cap={"tier": 2}))])
    tiers = [ROWS[IDS.index(id)].get("tier") for id in response.ids]
    assert (tiers.count("a"), tiers.count("b")) == (2, 2)
    assert tiers.count(None) == len(eligible(30, lambda row: "tier" not in row))


def test_a_column_that_no_segment_has_is_refused_or_else_null(engine, index):
    for fields in ({"filter": "colour IS NULL"}, {"cap": {"colour": 1}}):
        with pytest.raises(InputError, match=f"field {next(iter(fields))}: the catalog has no column colour"):
            index.encode(request_for(30, **fields))
        assert set(engine.answer([index.encode(request_for(30, **fields), lenient=True)])[0].ids) == eligible(30)
    with pytest.raises(InputError, match="several values of tags"):
        index.encode(request_for(30, cap={"tags": 1}))


def test_a_paused_item_keeps_its_row(engine, index):
    model, rows = silvergrace.Model(engine), index.find(IDS).tolist()
    model.pause(IDS)
    try:
        assert (index.find(IDS).tolist(), engine.answer([index.encode(request_for(30))])[0].ids) == (rows, [])
    finally:
        model.resume(IDS)
