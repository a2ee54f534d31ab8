"""What serves a catalog as it stands between two edits."""

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from silvergrace.executor import Executor

if TYPE_CHECKING:  # a model that is never edited imports none of the builders
    from silvergrace.live.room import Room
    from silvergrace.live.segment import Segment
    from silvergrace.live.usher import Usher


class Stand(NamedTuple):
    """The last three are None while there is no upserted item."""

    executor: Executor
    slots: Tensor | None  # the `id_slots` of every row
    segment: "Segment | None" = None
    room: "Room | None" = None
    usher: "Usher | None" = None
