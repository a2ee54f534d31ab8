"""A body that is read as a feed means what the reader of rows makes of it."""

import asyncio
import json

import pytest

from silvergrace.catalog.reader.upserts import read_upserts
from silvergrace.catalog.rows import Row
from silvergrace.catalog.settings import Columns
from silvergrace.serving.supervisor import upsert_body
from silvergrace.serving.supervisor.feed_body import parse_feed

SETTINGS, KNOWN = Columns(items={"item_id": "Ad"}), ["bid", "price", "campaign_id", "g:price"]


def body(second, rest="", first='{"Ad": "a", "bid": 2}'):
    return f'{{"items": [{first},\n{second}]{rest}}}'.encode(errors="surrogateescape")


@pytest.mark.parametrize(
    "text",
    [
        body('{"bid": -0.0, "Ad": " 2026-01-01T00:00:00 "}, {"Ad": "é", "bid": 1e30}', ', "create": false'),
        body('{"Ad": "b", "g:price": 1}', first='{"Ad": "a", "g:price": 2}'),
        body('{"Ad": "b:c", "bid": null}, {"Ad": "d", "bid": 0.1234567890123456789}'),
        body('{"ad": 9007199254740993, "Bid": "", "price": 1}', first='{"ad": 7, "Bid": "2.5", "price": null}'),
        pytest.param(body(",".join(f'{{"Ad": "{n}",\n"bid": {n / 7}}}' for n in range(40_000))), id="several blocks"),
    ],
)
def test_a_feed_has_the_rows_of_its_body(text):
    (feed, create), whole = parse_feed(text, SETTINGS, KNOWN), json.loads(text)
    assert feed.rows(range(len(feed.ids))) == read_upserts(whole["items"], SETTINGS, KNOWN)
    assert create == whole.get("create", True)


@pytest.mark.parametrize(
    "text",
    [
        *(body(f'{{"Ad": "b", "bid": {cell}}}') for cell in ("NaN", "1e999", "true", '"2"', "[2]", 2**53 + 1)),
        *(body(f'{{"Ad": {id}, "bid": 1}}') for id in ('"a "', '""', "null", '"\udcff"', '"\\ud800"')),
        *(body(row) for row in ('{"Ad": "b:"}', '{"Ad": "b", "bid": 1, "bid": 2}', '{"Ad": "b", "price": 1}', "null")),
        *(body('{"Ad": "b", "bid": 1}', rest) for rest in (', "create": null', ', "items": []', ', "x": 1', "}{")),
        *(body('{"Ad": "b", "bid": 1}' + rest) for rest in (",", '{"Ad": "c", "bid": 1}', ',,{"Ad": "c", "bid": 1}')),
        body('{"Ad": "b", "bid": "2.50"}', first='{"Ad": "a", "bid": "2"}'),
        body('{"Ad": "b", "campaign_id": 1}', first='{"Ad": "a", "campaign_id": 1}'),
    ],
)
def test_any_other_body_is_left_to_the_reader_of_rows(text):
    assert parse_feed(text, SETTINGS, KNOWN) is None


@pytest.mark.parametrize("second", ['{"Ad": "b"}', '{"Ad": "b", "__index_level_0__": 1}'])
def test_a_row_that_leaves_a_column_out_does_not_clear_it(second):
    text = body(second, first='{"Ad": "a", "g:price": 2}')
    rows, _ = asyncio.run(upsert_body.read_body(text, SETTINGS, KNOWN))
    assert rows == [Row("a", {"g:price": ("2",)}), Row("b", {})]


def test_a_long_feed_that_arrow_cannot_read_is_still_a_feed():
    text = body('{"Ad": "},", "bid": "2.5"}').ljust(upsert_body.THREAD_BYTES + 1)
    feed, _ = asyncio.run(upsert_body.read_body(text, SETTINGS, KNOWN))
    assert (feed.ids, feed.numbers["bid"].tolist()) == (["a", "},"], [2, 2.5])
