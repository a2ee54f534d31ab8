"""Feeds, which are kept in pages, leave the edits that the same rows would have left one by one."""

import asyncio
import random
from contextlib import closing

import numpy as np

from silvergrace.catalog.feed import Feed, number_value
from silvergrace.catalog.rows import CONTENT, PRESENCE, PRESENT, Row
from silvergrace.live import edits, number_edits
from silvergrace.live.edits import Change, Edit, PublishedRow, digest_in, merge, settle, upserted
from silvergrace.live.feeds import CELL_STATE, IN_PLACE, plan_feed
from silvergrace.live.number_edits import concat_numbers
from silvergrace.live.times import VersionTimes
from silvergrace.serving.storage import number_log
from silvergrace.serving.storage.edit_log import EditLog, read_edits
from silvergrace.serving.storage.interface import EDITS
from silvergrace.serving.storage.state import State
from tests.serving.faults import write

IDS, BIDS = ["a", "é", "b\0c", "d", "e", "f"], [np.nan, -1.5, 0.0, 1e30, *range(1, 6)]


def test_feeds_and_promotions_agree_with_the_rules_for_one_item_in_a_state_that_stays_small(location, monkeypatch):
    monkeypatch.setattr(number_log, "BUCKETS", 2)
    monkeypatch.setattr(number_log, "MOST_PAGES", 2)
    for module in (edits, number_edits):
        monkeypatch.setattr(module, "MOST_REPLACED", 4)
    rng, expected, tables = random.Random(0), {}, {}

    def table_digests(ids):
        return np.array([digest_in(tables[id].table, "bid") for id in ids])

    async def promote(log, version):
        for id in IDS:
            row = {PRESENCE: PRESENT, CONTENT: ("1",), "bid": number_value(float(rng.choice(BIDS)))}
            tables[id] = tables[id] if id in tables and rng.random() < 0.5 else PublishedRow(row, row)
        for buckets in log.number_groups():
            mixed, plain = log.numbers_in(buckets, [version])
            for name, one in plain.items():
                table = table_digests(one.id_list())
                assert one.holding(table, version).tolist() == [
                    name in merge(expected[id], tables[id], version).held for id in one.id_list()
                ]
                plain[name] = one.settle(table, version, one.awaiting(version))
            await log.replace_numbers(
                buckets, concat_numbers([mixed, plain]), log.storage.now(), await log.last_written()
            )
        whole = log.edits_of(IDS)
        changes = [Change(id, settle(whole[id], tables[id], version)) for id in log.unsettled(version, [])]
        await write(log, changes)
        expected.update({id: settle(edit, tables[id], version) for id, edit in expected.items()})

    async def upsert(log, version):
        ids, at = rng.sample(IDS, 3), log.storage.now()
        feed = Feed(ids[1:], {"bid": np.array(rng.choices(BIDS, k=2), float)})
        before = [merge(expected.get(id, Edit()), tables[id], version) for id in feed.ids]
        states = [
            [(IN_PLACE, "bid" in one.held, table, digest_in(one.values, "bid"))]
            for one, table in zip(before, table_digests(feed.ids))
        ]
        rows = [Row(ids[0], {"bid": rng.choice([("text",), ("3",)])})] * (rng.random() < 0.15)
        whole = log.edits_of(ids)
        changes = [
            Change(id, upserted(whole.get(id, Edit()), row, tables[id], version, at)) for id, row in zip(ids, rows)
        ]
        await write(log, changes, at, plan_feed(feed, np.array(states, CELL_STATE), version, at, True).numbers)
        for row in (*rows, *feed.rows([0, 1])):
            expected[row.item_id] = upserted(expected.get(row.item_id, Edit()), row, tables[row.item_id], version, at)

    async def run(log):
        for _ in range(12):
            version = VersionTimes(now := log.storage.now(), now)
            await promote(log, version)
            for _ in range(rng.choice([0, 1, 4, 25])):
                await upsert(log, version)
                found = log.edits_of(IDS)
                assert {id: one.cells for id, one in found.items()} == {id: one.cells for id, one in expected.items()}
                pages = await state.read(EDITS, lambda one: one.execute("SELECT bucket FROM number_edits").fetchall())
                assert len(pages) <= 2 * 5

    with closing(State(location)) as state:
        asyncio.run(run(log := EditLog(state, "ads")))
        assert read_edits(location)["ads"].edits == log.edits_of(IDS)
