"""A `sid` that spells tokens reads alike however it is written, and whatever the other rows hold."""

import pytest

from silvergrace import InputError
from silvergrace.catalog.reader.upserts import read_upserts
from silvergrace.catalog.settings import Columns

SPELLINGS = [
    ["<a_1>", "<|b, 2|>"],
    "<a_1><|b, 2|>",
    " <a_1> <|b, 2|> ",
    "[<a_1>, <|b, 2|>]",
    '["<a_1>","<|b, 2|>"]',
    "['<a_1>' '<|b, 2|>']",
]


def contents(*sids):
    return [
        row.content for row in read_upserts([{"item_id": at, "sid": sid} for at, sid in enumerate(sids)], Columns())
    ]


@pytest.mark.parametrize("sid", SPELLINGS)
def test_each_spelling_gives_the_same_content_beside_any_other_row(sid):
    (expected,), (ids,) = contents(SPELLINGS[0]), contents([3, 4])
    other, found, numbers = contents(["<|b, 2|>", "<a_1>"], sid, [3, 4])
    assert expected.sid == ("<a_1>", "<|b, 2|>")
    assert (found, numbers) == (expected, ids)
    assert other.digest != expected.digest


@pytest.mark.parametrize("sid", [["<a>", "-1"], ["<a>", None], ["<a>", "1.5"], "<a><b><c>", "<a>b"])
def test_a_faulty_cell_among_tokens_is_refused(sid):
    with pytest.raises(InputError, match=r"items\[2\], field sid"):
        contents("<a><b>", "<b><a>", sid)
