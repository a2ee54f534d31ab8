"""What a model's training was given, so that a comparison never scores it on those events."""

import time
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from silvergrace.errors import InputError
from silvergrace.publish.tables.columns import Events
from silvergrace.publish.training.histories import without_last
from silvergrace.text.times import moment

ZONES = 14 * 3600  # seconds by which a local time that was read as UTC may be ahead


def horizon() -> float:
    """The latest time that an event can have had by now."""
    return time.time() + ZONES


def last_time(times: np.ndarray) -> float:
    """The latest of the times. A few that have not come yet are mistakes, and do not count."""
    past = times[times <= horizon()]
    return float((past if len(past) > len(times) / 2 else times).max())


def counted_until(log: Mapping[str, Any]) -> float | None:
    """The time up to which a model has had its events, by the description of its log, if that had times."""
    return log.get("until", log["latest"])


def describe_log(events: Events, item_ids: pa.Array, holdout: bool) -> dict[str, Any]:
    """A fingerprint of the events that train or validate. It names no user, and holds nothing of those held out."""
    ends, users, item_ids = events.offsets[1:], events.users(), pa.concat_arrays([item_ids, events.former_ids])
    given = np.arange(len(users)) < (without_last(events, ends) if holdout else ends)[users]
    times = events.times[given]
    pairs = hash_ids(events.user_ids, users[given]) << 32 | hash_ids(item_ids, events.items[given])
    # A sum, so that neither the order of the rows nor that of the catalog matters.
    digest = int(mix(mix(pairs) ^ times.view(np.uint64)).sum(dtype=np.uint64))
    latest = float(times.max()) if events.timed and len(times) else None
    described = {"events": len(times), "digest": f"{digest:016x}", "latest": latest}
    return described | ({"until": until} if latest and (until := last_time(times)) < latest else {})


def as_trained(training: Mapping[str, Any], rows: Events, events: Events, known: np.ndarray) -> Events:
    """The log as the model's training would have read it. `events` are the `rows` after cleaning.

    Format 1 learned from every row of its catalog's items, which `known` marks, and read no position beside a time.
    """
    return events if "cleaning" in training else replace(rows, positions=None).keep(known[rows.items])


def held_out_users(
    model: str, training: Mapping[str, Any], events: Events, read: Events, item_ids: pa.Array, validation: bool
) -> np.ndarray:
    """Marks the users whose last events training was not given. Raises InputError if there are none.

    That is everyone if the log less those events is the one that training got. Otherwise it is known only of events
    that are later than all that training got. `read` is what `as_trained` gives.
    """
    log = _recorded_log(model, training)
    if validation and not training["holdout"]:
        raise InputError(f"{model} was trained on the events that --validation would score. Publish it with --holdout.")
    if describe_log(read, item_ids, holdout=True)["digest"] == log["digest"]:
        return _scored_times(events, validation) >= _scored_times(read, validation)

    latest = counted_until(log) if events.timed and not validation else None
    if latest is not None:
        times = _scored_times(events, False)
        if (later := (times > log["latest"]) | ((times > latest) & (times <= horizon()))).any():
            return later
    if training["holdout"]:
        problem = f"{events.name} is not the log that {model} held events out of, so it may have been trained on these"
        advice = "Give the events that publish was given, to a model with the same items"
    else:
        problem = f"{model} was published without --holdout, so it was trained on the events that it would be scored on"
        advice = "Publish it with --holdout"
    if latest is not None:
        advice += f", or give a log that goes on after {moment(latest)}"
    raise InputError(f"{problem}. {advice}.")


def check_trained_before(model: str, training: Mapping[str, Any], after: float) -> None:
    """Raises InputError unless every event that training was given came before `after`."""
    latest = counted_until(_recorded_log(model, training))
    if latest is None:
        raise InputError(
            f"{model} learned from events without timestamps, so they may be those after {moment(after)}. Publish it "
            "from a log with timestamps, or leave out --after."
        )
    if latest >= after:
        raise InputError(
            f"{model} learned from events up to {moment(latest)}, so it would be scored on what it has seen. Give a "
            f"later --after, or publish it from the events before {moment(after)}."
        )


def validation_use(training: Mapping[str, Any], earlier_events: int) -> dict[str, bool]:
    """What the validation events did for the model. `earlier_events` is the number that come before them."""
    return {
        "chose_epoch": training["validation_events"] > 0,
        "trained_ranker": bool(training["ranker"]["learned"]),
        "trained_retrievers": training["events"] > earlier_events,
    }


def _recorded_log(model: str, training: Mapping[str, Any]) -> Mapping[str, Any]:
    if (log := training.get("log")) is None:
        raise InputError(f"{model} does not record which events it learned from. Publish it again, with --holdout.")
    return log


def _scored_times(events: Events, validation: bool) -> np.ndarray:
    """Each user's time of the last event, or of the validation event. It is -inf for a user who has none."""
    ends = without_last(events, events.offsets[1:]) if validation else events.offsets[1:]
    return np.where(ends > events.offsets[:-1], events.times[ends - 1], -np.inf)


def hash_ids(ids: pa.Array, rows: np.ndarray) -> np.ndarray:
    """A 32-bit hash of each row's id, as uint64. Only ids in use are hashed, as a catalog may dwarf its log."""
    used = np.flatnonzero(np.bincount(rows, minlength=len(ids)))
    hashes = np.zeros(len(ids), np.uint64)
    hashes[used] = [zlib.crc32(text) for text in ids.take(used).cast(pa.large_binary()).to_pylist()]
    return hashes[rows]


def mix(words: np.ndarray) -> np.ndarray:
    """Spreads each bit over the word, so that two changes do not cancel in a sum."""
    for _ in range(3):
        words = (words ^ (words >> 32)) * np.uint64(0x9E3779B97F4A7C15)
    return words
