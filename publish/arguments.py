"""Checks the arguments of a publish, and gives its times."""

import time
from typing import Any

from silvergrace.errors import InputError
from silvergrace.live.edits import HostEdits
from silvergrace.live.times import iso_time
from silvergrace.text.times import to_seconds


def publish_times(catalog_as_of: object, folded: HostEdits | None) -> dict[str, Any]:
    """The keys of the manifest that `VersionTimes` reads."""
    now = time.time_ns() // 1000 if folded is None else folded.read_at
    try:
        as_of = now if catalog_as_of is None else round(to_seconds(catalog_as_of) * 10**6)
    except InputError as error:
        raise InputError(f"--catalog-as-of: {error}") from None
    if not 0 <= as_of <= now:
        raise InputError(
            f"--catalog-as-of: {catalog_as_of} is {'in the future' if as_of > now else 'before 1970'}. Give the time "
            f"when the items table was exported. It is now {iso_time(now)}, and a time with no zone is UTC."
        )
    publish = {"began": iso_time(now), "seconds": 0.0, "as_of_given": catalog_as_of is not None}
    if folded is None or not folded.until:
        return {"catalog_as_of": iso_time(as_of), "publish": publish}
    until = folded.until if catalog_as_of is None else max(folded.until, as_of)
    return {"catalog_as_of": iso_time(until), "table_as_of": iso_time(as_of), "publish": publish}


def check_arguments(
    events: object, users: object, epochs: object, holdout: bool, from_model: object, seed: object, shards: object
) -> None:
    refreshing = from_model is not None and events is not None
    if epochs is not None and (type(epochs) is not int or epochs < (0 if refreshing else 1)):
        raise InputError(
            f"--epochs must be a whole number of at least 1, or 0 with --from and --events; not {epochs!r}."
        )
    if type(shards) is not int or shards < 1:
        raise InputError(f"shards must be a whole number of at least 1, not {shards!r}.")
    if type(seed) is not int:
        raise InputError(f"seed must be a whole number, not {seed!r}.")
    if refreshing and holdout:
        raise InputError(
            "--from may have learned what --holdout would keep back. Leave it out, and compare with --after."
        )
    if events is None and (users is not None or holdout):
        raise InputError("--users and --holdout are for training. Give --events too, or leave them out.")
