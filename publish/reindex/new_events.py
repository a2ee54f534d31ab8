"""The part of a log that an earlier model has not had, whether the whole log was given or only that part."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from silvergrace.errors import InputError
from silvergrace.layers.items.log_record import LogRecord, Tally
from silvergrace.publish.tables.columns import Events
from silvergrace.publish.training.cleaning import clean_events
from silvergrace.publish.training.provenance import counted_until, horizon
from silvergrace.publish.training.tally import match, old_until
from silvergrace.text.times import moment

log = logging.getLogger("silvergrace")

WHOLE = 0.9  # of an earlier model's events, which a log must hold to count them again

# What the earlier model did with a row. It goes with the row as a label, of which cleaning keeps the copies' greatest.
_STATE, (_NOTHING, _COUNTED, _LEARNED) = "", range(3)


class NewEvents(NamedTuple):
    """The events to learn or to count, each after as much of its user's history as was given and is read."""

    events: Events
    timed: bool  # whether times told them from the old. If not, all may be new.
    unseen_after: float  # a time after which an uncounted event is fit to validate
    before: Tally
    after: Tally | None  # None for a log without timestamps

    def marks(self) -> np.ndarray:
        return self.events.labels[_STATE] < _LEARNED

    def uncounted(self) -> np.ndarray:
        return self.events.labels[_STATE] == _NOTHING

    def to_learn(self) -> Events:
        """The events, with the tasks' labels alone."""
        events, shown = self.events, self.events.impressions
        tasks = [task for task in events.labels if task != _STATE]
        shown = shown and replace(shown, labels={task: shown.labels[task] for task in tasks})
        return replace(events, labels={task: events.labels[task] for task in tasks}, impressions=shown)

    def to_count(self) -> Events:
        """The events, in which those that were counted weigh nothing, and the impressions that were not."""
        events, shown = self.events, self.events.impressions
        weights = self.uncounted() * (np.float32(1) if events.weights is None else events.weights)
        return replace(events, weights=weights, impressions=shown and shown.keep(shown.labels[_STATE] == _NOTHING))


def new_events(
    rows: Events,
    item_ids: pa.Array,
    described: Mapping[str, Any],
    record: LogRecord | None,
    max_history: int,
    *,
    recount: bool,
    trains: bool,
) -> NewEvents:
    """Cleans the `rows` of a log. `described` is the manifest's description of what the earlier model learned from.

    With `recount` the old events stay too, as the model kept no counts of them. If the refresh `trains`, the events
    that were only counted are new to it.
    """
    until = counted_until(described)
    if until is not None and not rows.timed:
        raise InputError(
            f"{rows.name} has no timestamps, and the earlier model's log had. Add them, so that its new events can be "
            "told from the old."
        )
    past = rows.times <= horizon()
    if recount and until is not None and until > horizon() and past.mean() > 0.5:  # format 1 recorded a stray time
        until = float(np.sort(rows.times[past])[: described["events"]][-1])
    if until is not None and until <= horizon():  # a time that has not come yet is a mistake
        if not (past if rows.positive is None else past & rows.positive).any():
            raise InputError(f"{rows.name}: every event has a time in the future. Check the timestamps and their unit.")
        rows = rows.keep(past)

    before = old_until(-math.inf if until is None else until) if record is None else record.counted
    states, unseen_after, after = np.full(len(rows.times), _NOTHING, np.float32), -math.inf, None
    if rows.timed:
        new, after, unseen_after, doubtful = match(before, rows, item_ids)
        states[~new] = _LEARNED
        if trains and record is not None and record.trained is not None:
            states[~new & match(record.trained, rows, item_ids).new] = _COUNTED
        if doubtful:
            log.warning(
                "%s: %s rows up to %s are taken for old ones, as it lacks others that the earlier model had from then. "
                "If they arrived late, give all rows of the last days.",
                *(rows.name, f"{doubtful:,}", moment(before.until)),
            )
    old = states == _LEARNED
    if recount and (len(old) if until is None else old.sum()) < WHOLE * described["events"]:
        raise InputError(
            f"{rows.name} lacks most of the earlier model's {described['events']:,} events, of which a file of format "
            "1 keeps no counts. Give the whole log this once."
        )
    labels = {task: np.where(old, np.float32("nan"), cells) for task, cells in rows.labels.items()}
    rows = replace(rows, labels=labels | {_STATE: states})
    events = clean_events(rows if rows.positive is None else rows.keep(rows.positive | ~old))
    return NewEvents(events if recount else _read(events, max_history), until is not None, unseen_after, before, after)


def _read(events: Events, max_history: int) -> Events:
    """The events of the users who have new rows, from `max_history` before the first new event."""
    users, firsts, new = events.users(), events.offsets[1:].copy(), np.flatnonzero(events.labels[_STATE] < _LEARNED)
    np.minimum.at(firsts, users[new], new)
    active = firsts < events.offsets[1:]
    if events.impressions is not None:
        active[events.impressions.users] = True
    return events.keep(active[users] & (np.arange(len(users)) >= (firsts - max_history)[users]))
