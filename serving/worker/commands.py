"""The commands that a worker takes. Front ends and the supervisor send them, so this does not import torch.

To add one on the catalog, declare and list it here, and give it a case in `LocalCatalog.execute`. A set of shards
then runs it on every rank, and takes its `merge` of their results.
"""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, TypeVar

import msgspec
import numpy as np

from silvergrace.catalog.settings import TypedColumns
from silvergrace.live.edits import ABSENT, Change, ItemState, PublishedRow
from silvergrace.live.feeds import CELL_STATE, LACKING
from silvergrace.live.item_pages import ItemPage, PageQuery
from silvergrace.live.number_edits import NumberEdits, Numbers, Page
from silvergrace.live.pauses import Coverage, Names
from silvergrace.live.times import VersionTimes
from silvergrace.request.parsing import Request
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.serving.http.catalog_schemas import CatalogStatus
from silvergrace.serving.rpc.channel import Command, Message, Result

Item = TypeVar("Item")

_ITEMS_AT_ONCE, NUMBERS_AT_ONCE = 500, 32_768


def chunks(items: Sequence[Item], size: int = _ITEMS_AT_ONCE) -> Iterator[list[Item]]:
    """Splits items over several commands, so that a large edit holds up no pause and no batch."""
    return (list(items[first : first + size]) for first in range(0, len(items), size))


class Loaded(Message):
    """The facts of a version that is warm."""

    model_version: str
    modes: list[str]
    width: int  # of a request's `vector`
    device: str
    settings: TypedColumns  # the config's
    owners: list[str]  # those of campaign_id and advertiser_id that its table had


class Load(Command[Loaded]):
    """Loads and warms a version, and serves it. It is a worker's first command."""

    name: str
    version: str
    path: str
    times: VersionTimes
    state: bytes | None  # `EditLog.location`
    address: str  # where it listens for the front ends


class InferResult(Message):
    """One request's results as the executor's arrays, so that a worker makes no object for each."""

    mode: str
    scores: bytes  # float32
    sources: bytes  # int8
    ids: bytes | list[str]  # rows of `id_slots`, where the model has them
    are_rows: bool = False  # whether `ids` are int32 rows instead, for the codec that packed the request
    fields: bytes = b""  # by `encode_fields`


def encode_fields(fields: dict[str, list[Any]] | None) -> bytes:
    """A response's `fields` as JSON, or nothing if it has none."""
    return b"" if fields is None else msgspec.json.encode(fields)


class Stale(Message):
    """The reply to a request that was packed before an edit, and came without `request`."""


class Infer(Command[InferResult | Stale]):
    """Answers one request of a front end. The worker encodes `request` if `packed` is absent or stale."""

    packed: PackedRequest | None
    request: Request | None
    cost: int
    sent: float  # by `time.monotonic`, which processes share; the same for all the requests of one HTTP call
    count: int = 1  # of those that this worker gets


class ThreadedCommand(Command[Result]):
    """A command that runs in a thread, beside the batches. Those of one thread run in the order sent."""

    thread: ClassVar[Literal["pause", "edit", "read", "list"]] = "edit"  # so none of these waits for another
    # Whether all ranks take it at the same point between batches, so that a request sees it on all of them or on none.
    # If it fails, only a restart from the state mends the process.
    in_step: ClassVar[bool] = False

    def merge(self, results: list[Result]) -> Result:
        """The result for a set, from each shard's."""
        assert all(result is None for result in results), "a command that has a result says how it is merged"
        return results[0]


class Pause(ThreadedCommand[None]):
    """Pauses or resumes items, campaigns and advertisers."""

    names: Names
    paused: bool
    thread, in_step = "pause", True


class PauseOnly(ThreadedCommand[None]):
    """Pauses these, and resumes all others."""

    names: Names
    thread, in_step = "pause", True


class Cover(ThreadedCommand[Coverage]):
    """Counts the items that some names cover."""

    names: Names
    thread = "pause"

    def merge(self, results: list[Coverage]) -> Coverage:
        return Coverage.of_parts(results)


class LookUp(ThreadedCommand[list[PublishedRow]]):
    """Reads the published row of each id."""

    ids: list[str]


class LookUpCells(ThreadedCommand[bytes]):
    """Reads the `CELL_STATE` of each id in each column."""

    ids: list[str]
    names: list[str]

    def merge(self, results: list[bytes]) -> bytes:
        merged, *others = (np.frombuffer(result, CELL_STATE) for result in results)
        for states in others:  # of which only the item's own shard knows anything
            merged = np.where((states["kind"] != LACKING) | (states["table"] != ABSENT), states, merged)
        return merged.tobytes()


class ListFolded(ThreadedCommand[list[str]]):
    """Lists the items whose edits were folded into the file."""

    def merge(self, results: list[list[str]]) -> list[str]:
        return [item_id for ids in results for item_id in ids]


class Find(ThreadedCommand[ItemState]):
    """Reads what the version knows of one item."""

    item_id: str
    thread = "read"


class ListItems(ThreadedCommand[ItemPage]):
    """Finds a page of the items that match, and counts them all."""

    query: PageQuery
    thread = "list"

    def merge(self, results: list[ItemPage]) -> ItemPage:
        return ItemPage.of_parts(results, self.query.limit)


class Stage(ThreadedCommand[None]):
    """Adds changes to the next edit."""

    changes: list[Change]


class StageNumbers(ThreadedCommand[None]):
    """Adds to the next edit some items that have only numbers edited, with a page for each column."""

    pages: dict[str, Page]
    times: VersionTimes

    @classmethod
    def of(cls, numbers: Numbers, times: VersionTimes) -> "StageNumbers":
        return cls({name: edits.page() for name, edits in numbers.items()}, times)

    def numbers(self) -> Numbers:
        return {name: NumberEdits.of([page]) for name, page in self.pages.items()}


class Prepare(ThreadedCommand[CatalogStatus]):
    """Builds the staged edit without showing it. The result's withheld items are those of this edit."""

    times: VersionTimes
    strict: bool  # whether a row that the version cannot serve is refused, and not withheld

    def merge(self, results: list[CatalogStatus]) -> CatalogStatus:
        return CatalogStatus.of_parts(results)


class Commit(ThreadedCommand[CatalogStatus | None]):
    """Shows the prepared edit to requests. A worker gives the version's status, and a single shard nothing."""

    in_step = True


class Abort(ThreadedCommand[None]):
    """Forgets the staged or prepared edit."""


class Warm(ThreadedCommand[None]):
    """Compiles the kernels and captures the graphs that requests will need."""


class ReportStatus(ThreadedCommand[CatalogStatus]):
    """Counts the version's edited and withheld items."""

    def merge(self, results: list[CatalogStatus]) -> CatalogStatus:
        return CatalogStatus.of_parts(results)


class RestorePauses(ThreadedCommand[None]):
    """Applies the pauses in the state."""

    state: bytes | None
    thread = "pause"


class CatchUp(ThreadedCommand[CatalogStatus]):
    """Applies the state's edits that are new to this worker, and warms up again."""

    state: bytes | None


class FollowEdits(ThreadedCommand[CatalogStatus]):
    """Applies the edits that other hosts have written. The worker has all those until `since`."""

    state: bytes | None
    since: int


class Preview(ThreadedCommand[bytes]):
    """Answers a request with the items' titles, as JSON."""

    request: Request
    thread = "read"


class Explain(ThreadedCommand[bytes]):
    """Says why a request returns an item or does not, as JSON."""

    request: Request
    item_id: str
    thread = "read"


# A shard takes a `CatalogCommand` too. Only a whole version takes the rest.
EditCommand = Stage | StageNumbers | Prepare | Commit | Abort
PauseCommand = Pause | PauseOnly | Cover
ReadCommand = LookUp | LookUpCells | ListFolded | Find | ListItems | ReportStatus
CatalogCommand = EditCommand | PauseCommand | ReadCommand | Warm
WorkerCommand = CatalogCommand | RestorePauses | CatchUp | FollowEdits | Preview | Explain
