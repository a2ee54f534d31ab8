"""`publish --fold`: the edits in a host's state, for `build`."""

import logging
import time
from collections.abc import Collection
from pathlib import Path

from silvergrace.cli.following import possible_names, served_path
from silvergrace.errors import InputError
from silvergrace.live.edits import HostEdits
from silvergrace.publish.reindex.folding import Edited
from silvergrace.serving.storage.edit_log import read_edits
from silvergrace.serving.storage.location import Location, parse_location

log = logging.getLogger("silvergrace")


def with_edits(items: Path, given: str | Path, from_model: Path | None) -> Edited:
    if from_model is None:
        raise InputError("--fold needs --from: the model that the host serves, whose edits these are.")
    state = parse_location(given)
    now, edits = time.time_ns() // 1000, read_edits(state)
    if (name := _served_as(served_path(from_model), edits, state)) is None:
        log.warning("%s holds no upsert or delete.", state)
        return Edited(items, HostEdits({}, 0, now))
    log.info("Read the edits of the model %s.", name)
    return Edited(items, edits[name])


def _served_as(model: Path, edited: Collection[str], state: Location) -> str | None:
    """The file's name on a host: its folder's in a store, else its stem. None if the state has no edits at all."""
    names = possible_names(model, state)
    found = set(names) & set(edited)
    if len(found) > 1:
        raise InputError(
            f"--fold: {state} has edits for both {' and '.join(names)}, and {model} could be either. Give --from a "
            "copy whose path names only one: <name>/<version>.pt, or <name>.pt."
        )
    if edited and not found:
        raise InputError(
            f"--fold: {state} has edits for {', '.join(sorted(edited))}, and {model} is none of those. Give --from the "
            "file as the host serves it: STORE/<name>/<version>.pt, or <name>.pt. If it has no edits, leave out --fold."
        )
    return next(iter(found), None)
