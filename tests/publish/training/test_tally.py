"""Which rows of a log are new to a model that had some of them."""

from dataclasses import replace

import numpy as np
import pytest

from silvergrace.publish.training import tally
from silvergrace.publish.training.tally import match, tally_of
from tests.histories import catalog, event_log

ITEMS, ROWS, END, DAY = 50, 8000, 1_700_000_123, 86_400
IDS = catalog(ITEMS).ids


def log_of(seed, days=4, tick=1):
    """Rows of different users, so that none is a copy. Times are whole `tick`s."""
    random = np.random.default_rng(seed)
    times = (END - random.uniform(0, days * DAY, ROWS)) // tick * tick
    return replace(event_log(random.zipf(1.5, (ROWS, 1)) % ITEMS, times[:, None].tolist()), timed=True)


def by_item(log, marks):
    return np.bincount(log.items[marks], minlength=ITEMS).tolist()


@pytest.mark.parametrize("tick", [1, 3600, DAY])
@pytest.mark.parametrize("seed", range(3))
def test_daily_refreshes_count_each_row_once_however_late_it_arrives(seed, tick):
    log = log_of(seed, tick=tick)
    arrivals = log.times + np.random.default_rng(seed).exponential(6 * 3600, ROWS)
    had = arrivals < END - 3 * DAY
    kept = tally_of(log.keep(had), IDS)
    for now in END + DAY * np.arange(-2, 5):
        arrived = arrivals < now
        found = match(kept, log.keep(arrived), IDS)
        assert by_item(log.keep(arrived), found.new) == by_item(log, arrived & ~had)
        assert not found.doubtful
        had, kept = arrived, found.tally
    assert not match(kept, log, IDS).new.any()


@pytest.mark.parametrize("overlap", [0, 100, 5000, DAY])
def test_a_log_may_begin_anywhere(overlap):
    log, cut = log_of(0), END - DAY
    part = log.keep(log.times > cut - overlap)
    found = match(tally_of(log.keep(log.times <= cut), IDS), part, IDS)
    assert found.new.tolist() == (part.times > cut).tolist()
    assert not found.doubtful


def test_rows_that_are_exported_twice_or_whose_users_were_deleted_are_not_new():
    log = log_of(0)
    twice = replace(log, items=log.items.repeat(2), times=log.times.repeat(2), offsets=2 * log.offsets)
    for rows in twice, log.keep(np.arange(ROWS) % 3 > 0):
        assert not match(tally_of(log, IDS), rows, IDS).new.any()


def test_rewritten_times_do_not_make_old_rows_new_and_are_doubted():
    log = log_of(0)
    found = match(tally_of(log, IDS), replace(log, times=log.times - 3 * 3600), IDS)
    assert not found.new.any()
    assert found.doubtful > 0.9 * ROWS


def test_a_stray_time_hides_no_row_before_it():
    log, cut = log_of(0), END - DAY
    had = log.times <= cut
    had[log.times.argmax()] = True
    assert by_item(log, match(tally_of(log.keep(had), IDS), log, IDS).new) == by_item(log, ~had)


def test_only_the_last_week_is_kept_and_no_more_than_so_many_cells(monkeypatch):
    log = log_of(0, days=40)
    had = np.arange(ROWS) % 10 > 0
    for cells, least, most in [(1 << 20, 7, 12), (200, 1, 2)]:
        monkeypatch.setattr(tally, "MOST_CELLS", cells)
        kept = tally_of(log.keep(had), IDS)
        assert len(kept.cells) <= cells
        assert least * DAY < END - kept.since < most * DAY
        assert by_item(log, match(kept, log, IDS).new) == by_item(log, ~had & (log.times >= kept.since))
