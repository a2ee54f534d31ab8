"""What the ranks say to each other over TCP. It is MessagePack of these types alone, and is not authenticated."""

from msgspec import Struct

from silvergrace.live.edits import Names, Row
from silvergrace.request import Request
from silvergrace.serving.wire import Message


class Beat(Message):
    pass


class Hello(Message):
    """From a steward to the supervisor, which answers `Welcome` or `Failure`."""

    rank: int
    size: int
    release: str


class Welcome(Message):
    pass


class Start(Message):
    """To a steward: start this worker's peer, in place of any that it has. It sends `Failure` once that has ended."""

    number: int
    worker: int  # one load of the version, through its restarts. Another may begin while this one drains.
    name: str
    version: str
    model_version: str  # the set's
    port: int  # the head's


class Release(Message):
    """To a steward: the worker has been unloaded."""

    worker: int


class Stopping(Message):
    """To a steward: the host drains, and then closes the line."""


class Present(Message):
    """From a peer to its head, once it has read its shard."""

    rank: int
    card: str | None


class _Task(Struct, array_like=True, tag=True):
    pass


class Convene(_Task):
    """Form the process group."""

    port: int  # of the head's store
    nccl: bool


class Search(_Task):
    """Gives a `Part` or a `Failure` for each request."""

    requests: list[Request]


class Examine(_Task):
    """Gives all of the request's candidates, and from the item's shard its explanation as JSON."""

    request: Request
    item_id: str


class Titles(_Task):
    ids: list[str]


class Pause(_Task):
    names: Names
    paused: bool


class Stock(_Task):
    """Some of this shard's edits for the next draft, each with its place among the rows of the call."""

    edits: list[tuple[int, str, Row | None]]


class Draft(_Task):
    """Gives a `Standing`."""

    strict: bool


class Install(_Task):
    pass


class Drop(_Task):
    pass


class Warm(_Task):
    pass


class Report(_Task):
    """Gives a `Holdings`."""


Task = Convene | Search | Examine | Titles | Pause | Stock | Draft | Install | Drop | Warm | Report


class Ask(Message):
    """From a head to a peer, which answers `Done` with MessagePack, or `Failure`."""

    number: int
    task: Task
