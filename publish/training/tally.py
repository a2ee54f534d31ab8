"""Tells a log's new rows from those that a model has had, although it holds no events.

It keeps how many rows each item had in each ten minutes of the log's last week. The rows beyond those counts are new,
even if they arrived late, tie with the model's latest time, or come before a stray one. The counts cannot tell which
rows of a cell those are, so its latest stand for them.
"""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from silvergrace.layers.items.log_record import Tally
from silvergrace.publish.tables.columns import Events
from silvergrace.publish.training.provenance import hash_ids, last_time, mix

SLOT, KEPT = 600, 7 * 86_400  # seconds
ITEM_BITS = 14
SLOT_SHIFT = ITEM_BITS + 1  # one bit sets impressions apart
MOST_CELLS = 1 << 20  # the newest
BULK = 0.99  # of the rows. The others may have stray times.
MISSING = 0.05  # of the old rows, that a log may lack and still be the same one


class Match(NamedTuple):
    """A log's rows, set against a tally."""

    new: np.ndarray  # bool [rows]
    tally: Tally  # with the new rows added
    unseen_after: float  # a time after which a new row stands for no other
    doubtful: int  # rows that pass for old, but may have come late, as the log lacks others of their time


def old_until(time: float) -> Tally:
    """The tally of a model that is known only to have had the rows up to a time."""
    return Tally(math.nextafter(time, math.inf), time, torch.zeros(0).long(), torch.zeros(0).int())


def tally_of(rows: Events, item_ids: pa.Array) -> Tally:
    """The tally of a log with timestamps, before cleaning. `item_ids` are the catalog's."""
    empty = old_until(-math.inf)
    empty.since = _week_before(min(float(np.quantile(rows.times, 0.9)), last_time(rows.times)))
    return match(empty, rows, item_ids).tally


def match(tally: Tally, rows: Events, item_ids: pa.Array) -> Match:
    recent = rows.times >= tally.since
    cells, times, copies = _distinct(rows.keep(recent), item_ids)
    held, counts, slots = tally.cells.numpy(), tally.counts.numpy(), cells >> SLOT_SHIFT
    places = np.searchsorted(held, cells)
    had = np.append(counts, 0)[places] * (np.append(held, 0)[places] == cells)
    later = (times > tally.until) & (slots * SLOT <= tally.until)  # in the slot that the model had a part of
    new, doubtful, bulk = later | (np.arange(len(cells)) - np.searchsorted(cells, cells) >= had), 0, -math.inf

    if len(held) and (inside := ~later & (slots <= (bulk := _slot_at(tally, BULK)))).any():
        # A log may begin anywhere. From there on it must hold the old rows, or their times may have been rewritten.
        first, last = min(np.quantile(slots[inside], MISSING, method="lower") + 1, bulk), min(slots[-1], bulk)
        expected = counts[slice(*np.searchsorted(held >> SLOT_SHIFT, [first, last + 1]))].sum()
        if expected - (~new & (slots >= first) & (slots <= last)).sum() > MISSING * inside.sum():
            new &= slots >= bulk
            doubtful = int((~new).sum())

    marks = np.zeros(len(recent), bool)
    marks[recent] = new[copies]
    return Match(marks, _added(tally, cells[new], times[new]), min((bulk + 1) * SLOT, tally.until), doubtful)


def _distinct(rows: Events, item_ids: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cells and times of the different rows, in that order, and each row's place among them."""
    shown = np.zeros(len(rows.times), np.int64) if rows.positive is None else (~rows.positive).astype(np.int64)
    keys = mix(mix((rows.users() << 32 | rows.items << np.int64(1) | shown).view(np.uint64)) ^ rows.times.view("u8"))
    keys = keys if rows.positions is None else keys ^ rows.positions.view(np.uint64)
    _, firsts, copies = np.unique(keys, return_index=True, return_inverse=True)
    times, ids = rows.times[firsts], pa.concat_arrays([item_ids, rows.former_ids])
    items = (mix(hash_ids(ids, rows.items[firsts])) >> 64 - ITEM_BITS).astype(np.int64)
    cells = (times // SLOT).astype(np.int64) << SLOT_SHIFT | shown[firsts] << ITEM_BITS | items
    order = np.lexsort((times, cells))
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return cells[order], times[order], places[copies]


def _added(tally: Tally, cells: np.ndarray, times: np.ndarray) -> Tally:
    """The tally with these rows too, and without the slots that are now too old."""
    if not len(cells):
        return tally
    cells, places = np.unique(np.append(tally.cells.numpy(), cells), return_inverse=True)
    counts = np.bincount(places, np.append(tally.counts.numpy(), np.ones(len(times))))
    whole = Tally(tally.since, max(tally.until, last_time(times)), torch.tensor(cells), torch.tensor(counts).int())
    since = max(tally.since, _week_before(min(_slot_at(whole, 0.9) * SLOT, whole.until)))
    if len(cells) > MOST_CELLS:
        since = max(since, float((cells[-MOST_CELLS - 1] >> SLOT_SHIFT) + 1) * SLOT)
    kept = whole.cells >> SLOT_SHIFT >= since // SLOT
    return Tally(since, whole.until, whole.cells[kept], whole.counts[kept])


def _slot_at(tally: Tally, share: float) -> int:
    """The slot by which that share of the rows had come."""
    totals = np.cumsum(tally.counts.numpy())
    return int(tally.cells[np.searchsorted(totals, share * totals[-1])]) >> SLOT_SHIFT


def _week_before(time: float) -> float:
    return float((time - KEPT) // SLOT * SLOT)
