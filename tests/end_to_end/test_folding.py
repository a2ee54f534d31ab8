"""`catalog_as_of`, and a host's upserts and deletes folded into the items table."""

import json
import random
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import silvergrace
from silvergrace import InputError
from silvergrace.artifact import read_manifest
from silvergrace.live.edits import parse_rows
from silvergrace.publish.folding import Change, Edited
from silvergrace.times import to_seconds
from tests.end_to_end.bare import recommend_call, run_bare
from tests.end_to_end.plain_catalog import PlainCatalog, random_ad, rows_of
from tests.end_to_end.worlds import (
    NOON,
    ODD_IDS,
    WIDTH,
    assert_alike,
    assert_all_alike,
    in_modes,
    iso,
    names,
    vector_catalog,
)

EXPORTED = 1_700_000_000
WHOLE = {"index": {"lists": 2}, "retrieval": {"items_per_sid": 256}}
TABLE = vector_catalog(np.eye(3, WIDTH))


def upsert(seconds, item_id, **cells):
    (row,) = parse_rows([{"item_id": item_id, "embedding": [1] * WIDTH} | cells], {})
    return Change(EXPORTED + seconds, item_id, row)


def delete(seconds, item_id):
    return Change(EXPORTED + seconds, item_id, None)


def served(path, **request):
    return sorted(silvergrace.load(path, "cpu").retrieve([{"vector": [1] * WIDTH} | request])[0].ids)


def times(path):
    manifest = read_manifest(path)
    return [round(to_seconds(manifest[name]) - EXPORTED, 6) for name in ("table_as_of", "catalog_as_of")]


@pytest.fixture(scope="module")
def first(publish):
    return publish(TABLE, catalog_as_of="2023-11-14T23:13:20+01:00")


def test_the_time_of_the_table_is_recorded_and_not_inherited(first, publish):
    assert to_seconds(read_manifest(first)["catalog_as_of"]) == EXPORTED
    began = datetime.now(UTC)
    assert datetime.fromisoformat(read_manifest(publish(TABLE, from_model=first))["catalog_as_of"]) >= began
    for time, message in ((began + timedelta(hours=1), "is in the future"), ("noon", "not a time"), (-1e11, "1970")):
        with pytest.raises(InputError, match=f"--catalog-as-of: .*{message}"):
            publish(TABLE, catalog_as_of=time)


def test_the_folded_file_answers_as_the_live_model_did(publish, world_file, tmp_path):
    rng, ids = random.Random(0), ODD_IDS + names(60)
    ads = {id: random_ad(rng) for id in ids[:50]}
    table = tmp_path / "items.jsonl"
    table.write_text("\n".join(json.dumps(row | {"old": rng.choice([[], [1, 2], 3])}) for row in rows_of(ads, rng)))
    earlier = publish(table, WHOLE, from_model=world_file, catalog_as_of=iso(EXPORTED))
    new = {id: random_ad(rng) for id in ids[:5] + ids[45:]}
    rows = [row | {"tier": rng.choice([None, "a", ["a", "b"]])} for row in rows_of(new, rng)]
    rows[0] |= {"sid": [0, 1, 0], "targeting": None, "start": None, "end": None}  # the model gives the others theirs
    live, deleted = silvergrace.load(earlier, "cpu"), [ids[7], ids[-1], "unknown"]
    live.upsert(rows)
    live.delete(deleted)

    changes = [Change(EXPORTED + 1, row.item_id, row) for row in parse_rows(rows, {})]
    folded = publish(Edited(table, changes + [delete(2, id) for id in deleted]), WHOLE, from_model=earlier)
    requests = PlainCatalog(ads | new, ids).requests(0, 30)[0]
    for filter in ("tier = 'b'", "old = 2 OR old IS NULL", "old != 3 AND tier IS NULL"):
        requests += in_modes(filter=filter, time=NOON, k=100)
    requests.append({"mode": "generative", "rank": False, "time": NOON})
    expected = live.retrieve(requests)
    assert all(one.ids for one in expected[30:])
    assert_all_alike(silvergrace.load(folded, "cpu").retrieve(requests), expected)
    for found, response in zip(run_bare(folded, "cpu", list(map(recommend_call, requests[30:33]))), expected[30:]):
        assert_alike(found, response.to_dict())


def test_folding_twice_with_one_table_loses_nothing_and_a_newer_table_wins(first, publish):
    changes = [delete(0, "item-2"), delete(1.000001, "item-0")]
    second = publish(Edited(TABLE, changes), from_model=first)
    assert (served(second), times(second)) == (["item-1", "item-2"], [0, 1.000001])
    changes += [upsert(2, "item-1", targeting="FALSE"), upsert(3, "new", embedding=[2] * WIDTH, colour="red")]
    third = publish(Edited(TABLE, changes), from_model=second)
    assert (served(third), served(third, filter="colour = 'red'", k=1)) == (["item-2", "new"], ["new"])
    assert times(third) == [0, 3]
    for seconds, ids, until in ((2.5, [*names(3), "new"], 3), (9, names(3), 9)):
        newer = publish(Edited(TABLE, changes), from_model=third, catalog_as_of=iso(EXPORTED + seconds))
        assert (served(newer), times(newer)) == (ids, [seconds, until])


@pytest.mark.parametrize(
    ("table", "changes", "message"),
    [
        (TABLE, [upsert(1, "new", embedding=[1])], "upserted item 'new', field embedding: .* 16 .* or delete it"),
        (TABLE, [upsert(1, "a"), upsert(1, "b", targeting="age >")], "upserted item 'b', field targeting"),
        (
            vector_catalog(np.eye(3)),
            [upsert(1, "new")],
            "'new', field embedding: 16 numbers, but the items table has 3",
        ),
        (TABLE.append_column("targeting", [["(", "", "("]]), [upsert(1, "item-0")], "table, row 4, field targeting"),
        (TABLE, [delete(1, id) for id in names(3)], "every item of the items table has been deleted"),
    ],
)
def test_a_message_names_the_upserted_item_or_the_row_of_the_table(first, publish, table, changes, message):
    with pytest.raises(InputError, match=message):
        publish(Edited(table, changes), from_model=first)
