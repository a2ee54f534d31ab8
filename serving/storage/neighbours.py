"""The states beside a single file that has none of its own, one of which it may have been renamed or copied from."""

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
from silvergrace.serving.storage.number_log import NumberLog
from silvergrace.serving.storage.state import open_reader

SUFFIX = ".state"


class Neighbour(NamedTuple):
    """Another file's state, with the items and owners that it has paused or edited."""

    folder: Path
    names: Names

    @property
    def file(self) -> Path:
        return self.folder.with_suffix("")

    def refusal(self, served: Path) -> InputError:
        theirs, ours = shlex.quote(str(self.folder)), shlex.quote(f"{served}{SUFFIX}")
        commands = f"silvergrace state copy {theirs} {ours}"
        if self.file.stem != served.stem:
            commands += f" && silvergrace state move {ours} {shlex.quote(self.file.stem)} {shlex.quote(served.stem)}"
        return InputError(
            f"{served} has no state, and {self.folder} holds pauses or edits that may be its own, so stopped ads could "
            f"serve. To keep them, run `{commands}`. If this is another model, start it once with `--state {ours}`."
        )


def neighbours(served: Path) -> Iterator[Neighbour]:
    for folder in sorted(served.parent.glob(f"*{SUFFIX}")):
        with contextlib.suppress(InputError, HttpError, OSError):  # it is no state, or another user's
            if folder.suffix and any(names := _changed(folder, folder.with_suffix("").stem)):
                yield Neighbour(folder, names)


def _changed(folder: Path, model: str) -> Names:
    with contextlib.closing(open_reader(folder)) as reader:
        with reader.checked_snapshot(PAUSES) as database:
            query = "SELECT id FROM pauses WHERE model = ? AND field = ?"
            names = Names(*([id for (id,) in database.execute(query, (model, field))] for field in Names._fields))
        with reader.checked_snapshot(EDITS) as database:
            query, log = "SELECT item_id FROM edits WHERE model = ? AND settled IS NULL", NumberLog(database, model)
            names.item_ids.extend(id for (id,) in database.execute(query, (model,)))
            for buckets in log.groups()[:1]:  # a feed may cover the catalog, and a part of it tells as much
                names.item_ids.extend(ids_in(log.read(buckets)))
    return names
