"""A published model, in Python."""

import itertools
import operator
import os
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from silvergrace.errors import InputError
from silvergrace.limits import BATCH, WARMED_K
from silvergrace.live.pauses import parse_ids, parse_names
from silvergrace.machine.systems import check_system
from silvergrace.request.parsing import Request, parse_request
from silvergrace.request.response import Response
from silvergrace.request.values import read_id
from silvergrace.text.messages import shown

if TYPE_CHECKING:
    import torch

    from silvergrace.live.engine import LiveEngine
    from silvergrace.runtime.engine import Pending
    from silvergrace.runtime.index import Prepared

Ids = Collection[str | int]
Requests = Iterable[Mapping[str, Any]]

_HALVED_VALUES = 6000  # in half a batch, which take the host about half a millisecond
_AHEAD = 2  # batches that the device has been given while the host finishes an earlier one


class Model:
    """A model that `load` has opened. Threads may share it."""

    def __init__(self, engine: "LiveEngine") -> None:
        self._engine = engine

    @property
    def manifest(self) -> dict[str, Any]:
        return self._engine.manifest

    @property
    def device(self) -> "torch.device":
        return self._engine.device

    @property
    def backend(self) -> str:
        """The back end that runs: "triton", "numba" or "torch"."""
        return self._engine.backend

    def warmup(self, k: int = WARMED_K) -> None:
        """Compiles the kernels and captures the CUDA graphs that requests for up to `k` results would wait for."""
        self._engine.warmup(parse_request({"k": k}).k)

    @overload
    def retrieve(self, requests: Requests, errors: Literal["raise"] = "raise") -> list[Response]: ...
    @overload
    def retrieve(self, requests: Requests, errors: Literal["return"]) -> list[Response | InputError]: ...
    def retrieve(self, requests: Requests, errors: str = "raise") -> list[Any]:
        """One response for each request, in order.

        Raises InputError for the first bad request. With `errors="return"`, each one's error stands in its place.
        """
        if isinstance(requests, Mapping | str | bytes) or not isinstance(requests, Iterable):
            raise InputError('retrieve takes a list of requests, such as [{"history": ["sku-4"], "k": 10}].')
        if errors not in ("raise", "return"):
            raise InputError(f'errors: expected "raise" or "return", not {shown(errors)}.')
        refused: dict[int, InputError] = {}
        responses: list[Response] = []
        pending: deque[Pending] = deque()
        prepared = self._prepare(requests, refused if errors == "return" else None)
        overlaps = self._engine.snapshot.executor.captures  # or the host runs each batch itself
        for batch in _batches(prepared, operator.length_hint(requests) if overlaps else 0):
            pending.append(self._engine.submit(batch))
            if len(pending) > _AHEAD:
                responses += pending.popleft().result()
        while pending:
            responses += pending.popleft().result()
        answered = iter(responses)
        return [refused.get(index) or next(answered) for index in range(len(responses) + len(refused))]

    def explain(self, request: Mapping[str, Any], item_id: str | int) -> dict[str, Any]:
        """Why `retrieve([request])` returns the item or does not: a `reason`, a `detail` in words, and its facts."""
        from silvergrace.explain.reasons import explain

        return explain(self._engine, parse_request(request), read_id(item_id, "item_id"))

    def item(self, item_id: str | int) -> dict[str, Any]:
        """An item's `status`, its row as `item`, and its `edited` columns. Raises InputError for an unknown id."""
        return self._engine.editor.item(read_id(item_id, "item_id"))

    def pause(self, item_ids: Ids = (), *, campaign_ids: Ids = (), advertiser_ids: Ids = ()) -> dict[str, Any]:
        """Keeps these items out of every later response. Pauses and edits change this object, and not the file.

        Returns how many items it `matched`, and the `unmatched` ids, which are remembered for a later upsert.
        """
        return self._engine.editor.pause(parse_names(item_ids, campaign_ids, advertiser_ids))

    def resume(self, item_ids: Ids = (), *, campaign_ids: Ids = (), advertiser_ids: Ids = ()) -> dict[str, Any]:
        """Lifts the pauses that it names, and no others.

        Returns how many it `lifted`, the `unmatched` ids that had none, and how many of its items are `still_paused`.
        """
        return self._engine.editor.resume(parse_names(item_ids, campaign_ids, advertiser_ids))

    def upsert(self, items: Any, *, create: bool = True) -> dict[str, int]:
        """Changes the columns that each row gives, in all the items or in none.

        `items` are dicts, an Arrow table or a DataFrame. A row for an unknown or deleted id makes an item, unless
        `create` is false. Returns how many rows `created` an item, `updated` one, or were `skipped`.
        """
        return self._engine.editor.upsert(items, create)

    def delete(self, item_ids: Ids) -> None:
        self._engine.editor.delete(parse_ids(item_ids))

    def _prepare(self, requests: Requests, refused: dict[int, InputError] | None) -> Iterator["Prepared"]:
        """Yields the good requests. A bad one goes into `refused`, or else raises."""
        for index, request in enumerate(_parsed(requests)):
            try:
                if isinstance(request, str):
                    raise InputError(request)
                yield self._engine.prepare_parsed(request)
            except InputError as error:
                if refused is None:
                    raise InputError(f"requests[{index}], {error}") from None
                refused[index] = InputError(str(error))  # without the traceback, which would keep the request


def _parsed(requests: Requests) -> Iterator[Request | str]:
    """Each request, or what is wrong with it.

    A list's are parsed half a batch at a time, as taking turns with the encoder would push both out of the caches.
    A generator's are not, since it may change a request once it is asked for the next.
    """
    step = min(len(requests) + 1, BATCH) // 2 if isinstance(requests, list | tuple) else 1
    given = iter(requests)
    while parsed := list(map(_parse, itertools.islice(given, step))):
        yield from parsed


def _parse(request: Mapping[str, Any]) -> Request | str:
    try:
        return parse_request(request)
    except InputError as error:
        return str(error)


def _batches(requests: Iterator["Prepared"], left: int) -> Iterator[list["Prepared"]]:
    """Cuts a call into batches. `left` is about how many requests it has, or 0 to halve none."""
    while left > BATCH and (batch := list(itertools.islice(requests, BATCH))):
        left -= BATCH
        yield batch
    first = list(itertools.islice(requests, 1 << (left - 1).bit_length() - 1)) if left > 1 else []
    if first and _is_worth_halving(first, left):
        yield first
    else:
        requests = itertools.chain(first, requests)
    while batch := list(itertools.islice(requests, BATCH)):
        yield batch


def _is_worth_halving(first: list["Prepared"], left: int) -> bool:
    """Whether the last batch, of `left` requests, should end after these `first`.

    The host then works on each half while the device runs the other, which must repay the device for one more pass.
    A decoder makes a pass dear, so it takes long lists or fields to do that.
    """
    if left > BATCH * 3 // 4 and not any(one.encoded.decode for one in first):
        return True
    return sum([_extra_values(one.request) for one in first]) >= _HALVED_VALUES


def _extra_values(request: Request) -> int:
    """How many ids and values the host handles for a request, beside its history and its results."""
    lists = request.candidates, request.exclude_campaigns, request.exclude_advertisers
    return sum(map(len, filter(None, lists))) + request.k * len(request.fields or ())


def load(
    path: str | os.PathLike[str],
    device: "str | torch.device | None" = None,
    backend: str = "auto",
    *,
    state: str | os.PathLike[str] | None = None,
    name: str | None = None,
) -> Model:
    """Check and open an artifact. It is code, so open only those you trust.

    `device` defaults to the GPU where there is one. `backend` is "triton", "torch" for the reference operations,
    or "auto" for Triton on a GPU and numba on a CPU.

    With `state`, a host's folder or URL, the model follows the pauses and edits that are stored there under `name`. It
    then takes no change of its own, and raises StaleError while it may be out of date.
    """
    check_system()
    if state is not None or name is not None:
        from silvergrace.serving.following.engine import FollowingEngine

        model = Model(engine := FollowingEngine(path, device, backend, state, name))
        weakref.finalize(model, engine.threads.stop)
        return model
    from silvergrace.live.engine import LiveEngine  # torch takes seconds to import

    return Model(LiveEngine(path, device, backend))
