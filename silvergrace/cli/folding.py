"""`publish --fold`: the edits in a host's state, for `build`."""

import logging
from collections.abc import Collection
from pathlib import Path

from silvergrace.artifact import read_manifest
from silvergrace.errors import InputError
from silvergrace.publish.folding import Change, Edited
from silvergrace.serving.catalog.record import read_edits
from silvergrace.shards import is_set

log = logging.getLogger("silvergrace")


def with_edits(items: Path, state: Path, from_model: Path | None) -> Edited:
    if from_model is None:
        raise InputError("--fold needs --from: the model that the host serves, whose edits these are.")
    edits = read_edits(state)
    served = from_model.absolute()
    if served.is_file() and read_manifest(served).get("shard") and is_set(served.parent):
        served = served.parent
    if (name := _served_as(served, edits, state)) is None:
        log.warning("%s holds no upsert or delete for %s.", state, from_model)
        return Edited(items, [])
    log.info("Read the edits of the model %s.", name)
    return Edited(items, [Change(edit.at / 10**6, edit.item_id, edit.row) for edit in edits[name]])


def _served_as(model: Path, edited: Collection[str], state: Path) -> str | None:
    """None for a model that has no edits."""
    for name in (model.parent.name, model.stem):
        if name in edited:
            return name
    # A folder beside this model's is another model of the same store.
    others = sorted(name for name in edited if not any((model.parent.parent / name).glob("*.pt")))
    if len(edited) > 1 and others:
        raise InputError(
            f"--fold: {state} has edits for {', '.join(sorted(edited))}, and {model} is none of those. "
            "Give --from the file as the host serves it: STORE/<name>/<version>.pt, or <name>.pt."
        )
    return next(iter(others), None)
