"""`silvergrace state`: copying and changing a state whose hosts are stopped."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from silvergrace.errors import InputError

if TYPE_CHECKING:
    from silvergrace.serving.storage.state import State

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Copy or change a state whose hosts are stopped.")

_WHERE = "The folder or the URL that `serve --state` names."
Given = Annotated[str, Argument(metavar="STATE", help=_WHERE, show_default=False)]


@app.command()
def copy(
    source: Annotated[str, Argument(metavar="FROM", help=_WHERE)],
    target: Annotated[str, Argument(metavar="TO", help="A new folder, or the URL of an empty database.")],
) -> None:
    """Copy all of a state, or if anything fails, none of it."""
    from silvergrace.serving.limits import HttpError
    from silvergrace.serving.storage.copying import copy_state
    from silvergrace.serving.storage.location import parse_location

    locations = parse_location(source), parse_location(target)
    try:
        counts = copy_state(*locations)
    except HttpError as error:
        raise InputError(str(error)) from None
    print(
        f"Copied {sum(counts.values()):,} rows from {locations[0]} to {locations[1]}, with {counts['pauses']:,} pauses."
    )


@app.command()
def move(
    state: Given,
    old: Annotated[str, Argument(metavar="OLD", help="The name that the model had.")],
    new: Annotated[str, Argument(metavar="NEW", help="The name that it is served under now.")],
) -> None:
    """Give a model's pauses, edits, default version and experiments to its new name."""
    from silvergrace.serving.storage import models

    with _opened(state) as opened:
        models.move(opened, old, new)
    print(f"Moved {old} to {new} in {opened.location}.")


@app.command()
def drop(state: Given, name: Annotated[str, Argument(metavar="NAME", help="The model to forget.")]) -> None:
    """Forget a model's pauses, edits and default version."""
    from silvergrace.serving.storage import models

    with _opened(state) as opened:
        models.drop(opened, name)
    print(f"Dropped {name} from {opened.location}.")


@contextlib.contextmanager
def _opened(given: str) -> Iterator["State"]:
    from silvergrace.serving.limits import HttpError
    from silvergrace.serving.storage.state import State

    try:
        with contextlib.closing(State(given, must_exist=True)) as state:
            yield state
    except HttpError as error:
        raise InputError(
            f"{error} Another part of the state may have changed already, so run the command again."
        ) from None
