"""`publish --fold`: the edits in a host's state, for `build`."""

import logging
import time
from collections.abc import Collection
from pathlib import Path

from silvergrace.artifact import read_manifest
from silvergrace.artifact.shards import is_set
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
    served = from_model.absolute()
    if served.is_file() and read_manifest(served).get("shard") and is_set(served.parent):
        served = served.parent
    if (name := _served_as(served, edits, state)) is None:
        log.warning("%s holds no upsert or delete.", state)
        return Edited(items, HostEdits({}, 0, now))
    log.info("Read the edits of the model %s.", name)
    return Edited(items, edits[name])


def _served_as(model: Path, edited: Collection[str], state: Location) -> str | None:
    """The file's name on a host: its folder's in a store, else its stem. None if the state has no edits at all."""
    names = [model.parent.name, model.stem]
    folder = state.resolve() if isinstance(state, Path) else None
    if folder == (model.parent.parent / ".state").resolve():
        names = names[:1]
    elif folder == Path(f"{model}.state").resolve():
        names = names[1:]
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
