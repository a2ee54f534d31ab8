"""The states that a host with an empty one may have left behind: a renamed file's, or the folder before a database."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from silvergrace.errors import InputError
from silvergrace.live.number_edits import ids_in
from silvergrace.live.pauses import Names
from silvergrace.serving.limits import HttpError
from silvergrace.serving.storage.interface import EDITS, PAUSES
from silvergrace.serving.storage.model_repository import STATE_SUFFIX, ModelRepository
from silvergrace.serving.storage.models import known_names
from silvergrace.serving.storage.number_log import NumberLog
from silvergrace.serving.storage.state import State, open_reader


class Neighbour(NamedTuple):
    """Another file's state, with the items and owners that it has paused or edited."""

    folder: Path
    names: Names

    @property
    def file(self) -> Path:
        return self.folder.with_suffix("")

    def refusal(self, served: Path) -> InputError:
        theirs, ours = shlex.quote(str(self.folder)), shlex.quote(f"{served}{STATE_SUFFIX}")
        commands = f"silvergrace state copy {theirs} {ours}"
        if self.file.stem != served.stem:
            commands += f" && silvergrace state move {ours} {shlex.quote(self.file.stem)} {shlex.quote(served.stem)}"
        return InputError(
            f"{served} has no state, and {self.folder} holds pauses or edits that may be its own, so stopped ads could "
            f"serve. To keep them, run `{commands}`. If this is another model, start it once with `--state {ours}`."
        )


def neighbours(served: Path) -> Iterator[Neighbour]:
    """The states of the other files in a single file's folder."""
    for folder in sorted(served.parent.glob(f"*{STATE_SUFFIX}")):
        if folder.suffix and any(names := _changed(folder, folder.with_suffix("").stem)):
            yield Neighbour(folder, names)


def check_copied(state: State, repository: ModelRepository) -> None:
    """Refuses an empty database while the folder that the host would use without it holds pauses or edits."""
    folder = repository.usual_state
    if not any(known_names(state.storage)) and any(any(_changed(folder, name)) for name in repository.versions()):
        raise InputError(
            f"{state.location} is empty, and {folder} holds pauses or edits, so stopped ads could serve. Run "
            f"`silvergrace state copy {shlex.quote(str(folder))} URL` first. To start without them, move that folder."
        )


def _changed(folder: Path, model: str) -> Names:
    """What a folder has paused or edited. That is nothing if it is no state, or another user's."""
    names = Names([], [], [])
    with contextlib.suppress(InputError, HttpError, OSError), contextlib.closing(open_reader(folder)) as reader:
        with reader.checked_snapshot(PAUSES) as database:
            for field, id in database.execute("SELECT field, id FROM pauses WHERE model = ?", (model,)):
                getattr(names, field).append(id)
        with reader.checked_snapshot(EDITS) as database:
            query, log = "SELECT item_id FROM edits WHERE model = ? AND settled IS NULL", NumberLog(database, model)
            names.item_ids.extend(id for (id,) in database.execute(query, (model,)))
            for buckets in log.groups()[:1]:  # a feed may cover the catalog, and a part of it tells as much
                names.item_ids.extend(ids_in(log.read(buckets)))
    return names
