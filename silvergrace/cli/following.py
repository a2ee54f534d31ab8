"""Loads a model for a command, under the pauses and edits of `--state` if that is given."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from silvergrace.artifact import read_manifest
from silvergrace.artifact.shards import is_set
from silvergrace.errors import InputError, StaleError
from silvergrace.live.engine import LiveEngine

_STOP_SECONDS = 600


def served_path(model: Path) -> Path:
    """The file, or the folder of the set that it is a shard of."""
    served = model.absolute()
    return (
        served.parent if served.is_file() and read_manifest(served).get("shard") and is_set(served.parent) else served
    )


def possible_names(served: Path, state: object) -> list[str]:
    """What a host may call the model: by its folder in a store, or by its stem. A state's usual place settles which."""
    folder = state.resolve() if isinstance(state, Path) else None
    if folder == (served.parent.parent / ".state").resolve():
        return [served.parent.name]
    return [served.stem] if folder == Path(f"{served}.state").resolve() else [served.parent.name, served.stem]


@contextmanager
def loaded(model: Path, device: str | None, state: str | None, name: str | None) -> Iterator[LiveEngine]:
    """An engine that follows any state until the block ends, and takes no change after that."""
    if state is None:
        if name is not None:
            raise InputError("--name is the model's name in a host's state. Give --state too, or leave it out.")
        yield LiveEngine(model, device, "auto")
        return
    from silvergrace.serving.following.engine import FollowingEngine

    if not state:  # as from a variable that is not set
        raise InputError("--state is empty. Give the folder or the URL that `serve --state` names.")
    engine = FollowingEngine(
        model, device, "auto", state, _name_in(state, served_path(model)) if name is None else name
    )
    try:
        yield engine
    except StaleError as error:
        raise InputError(str(error)) from None
    finally:
        engine.threads.stop()
        engine.threads.join(_STOP_SECONDS)


def _name_in(state: str, served: Path) -> str:
    from silvergrace.serving.limits import HttpError
    from silvergrace.serving.storage.location import parse_location
    from silvergrace.serving.storage.models import known_names
    from silvergrace.serving.storage.state import open_reader

    location = parse_location(state)
    try:
        with closing(open_reader(location)) as reader:
            known = set(known_names(reader))
    except HttpError as error:
        raise InputError(str(error)) from None
    if len(found := set(possible_names(served, location)) & known) != 1:
        raise InputError(
            f"the path {served} does not say which model of {location} it is. Give --name. "
            f"The state knows: {', '.join(sorted(known)) or 'none'}."
        )
    return found.pop()
