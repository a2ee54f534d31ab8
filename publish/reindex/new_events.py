"""The part of a log that an earlier model has not counted, whether the whole log was given or only that part."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from silvergrace.errors import InputError
from silvergrace.publish.tables.columns import Events
from silvergrace.publish.training.cleaning import clean_events
from silvergrace.publish.training.provenance import counted_until, horizon

WHOLE = 0.9  # of an earlier model's events, which a log must hold to count them again


class NewEvents(NamedTuple):
    """The new events, each after as much of its user's history as was given and is read."""

    events: Events
    after: float  # the time that they follow. Without times to tell, it is -inf, and all may be new.

    def marks(self) -> np.ndarray:
        return self.events.times > self.after


def new_events(rows: Events, log: Mapping[str, Any], max_history: int, recount: bool) -> NewEvents:
    """Cleans the `rows` of a log. `log` is the manifest's description of what the earlier model learned from.

    With `recount` the old events stay too, as the model kept no counts of them.
    """
    if log["latest"] is not None and not rows.timed:
        raise InputError(
            f"{rows.name} has no timestamps, and the earlier model's log had. Add them, so that its new events can be "
            "told from the old."
        )
    until = counted_until(log)
    if until is not None and until <= horizon():  # a time that has not come yet would make all events before it old
        past = rows.times <= horizon()
        if not (past if rows.positive is None else past & rows.positive).any():
            raise InputError(f"{rows.name}: every event has a time in the future. Check the timestamps and their unit.")
        rows = rows.keep(past)
    after = -math.inf if until is None else until
    old = rows.times <= after
    if recount and (len(old) if log["latest"] is None else old.sum()) < WHOLE * log["events"]:
        raise InputError(
            f"{rows.name} lacks most of the earlier model's {log['events']:,} events, of which a file of format 1 "
            "keeps no counts. Give the whole log this once."
        )
    rows = replace(rows, labels={task: np.where(old, np.float32("nan"), cells) for task, cells in rows.labels.items()})
    events = clean_events(rows if rows.positive is None else rows.keep(rows.positive | ~old))
    if not recount:
        users, new = events.users(), events.times > after
        counts = np.bincount(users[new], minlength=len(events.user_ids))
        active = counts > 0
        if events.impressions is not None:
            active[events.impressions.users] = True
        events = events.keep(
            active[users] & (np.arange(len(new)) >= (events.offsets[1:] - counts - max_history)[users])
        )
    return NewEvents(events, after)
