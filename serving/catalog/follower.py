"""A worker's side of the catalog. It carries out the supervisor's orders in threads, beside the batcher."""

import contextlib
import itertools
import logging
import os
import sys
import time
from asyncio import Future, wrap_future
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from silvergrace.engine import Engine
from silvergrace.errors import InputError
from silvergrace.live.catalog import Draft
from silvergrace.live.edits import Row
from silvergrace.messages import last_line
from silvergrace.request import parse_request
from silvergrace.serving import limits, metrics
from silvergrace.serving.attributes import KnownAttributes
from silvergrace.serving.catalog import batches, orders
from silvergrace.serving.catalog.forms import MOST_LISTED, Standing
from silvergrace.serving.catalog.record import edits_after, microseconds, read_pauses
from silvergrace.serving.logs import log
from silvergrace.serving.metrics import series
from silvergrace.serving.warming import warmed, warming_batches
from silvergrace.serving.wire import Channel, Done, Failure, Numbered
from silvergrace.stand import Stand


@contextlib.contextmanager
def _sharing_the_gil() -> Iterator[None]:
    """Serving gives up the GIL many times a batch, and would otherwise wait 5 ms to get it back each time."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(limits.SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


class Follower:
    def __init__(self, engine: Engine, name: str, version: str, attributes: KnownAttributes) -> None:
        self._engine, self._catalog, self._name, self._version = engine, engine.catalog, name, version
        self._attributes = attributes
        self._seen = microseconds(engine.manifest["catalog_as_of"])  # of the state's edits, by `catch_up`
        self._warm = False
        self._draft: Draft | None = None
        self._pausing, self._editing, self._inspecting = (ThreadPoolExecutor(1) for _ in range(3))
        self._pausing.submit(self._catalog.rehearse).result()

    def receive(self, channel: Channel, message: Numbered) -> None:
        order = message.order
        pauses = isinstance(order, orders.Pause | orders.Recall)
        thread = self._pausing if pauses else self._inspecting if isinstance(order, orders.Inspect) else self._editing

        def reply(done: Future[Done | Failure]) -> None:
            channel.send(done.result())

        wrap_future(thread.submit(self._attempt, message.number, order)).add_done_callback(reply)

    def catch_up(self, folder: str | None) -> Standing:
        if edits := edits_after(Path(folder), self._name, self._seen) if folder else []:
            self._install(self._draft_of([(edit.item_id, edit.row) for edit in edits], strict=False))
            self._seen = edits[-1].at
        if edits or not self._warm:
            warmed(self._engine)
            if self._engine.device.type == "cuda" and self._engine.stand.segment is None:
                self._catalog.rehearse_upsert()
            self._warm = True
        return self._standing(self._catalog.withheld)

    def _attempt(self, number: int, order: orders.Order) -> Done | Failure:
        try:
            return Done(number, msgspec.json.encode(self._obey(order)))
        except Exception as error:
            if isinstance(order, orders.Pause | orders.Install):  # it is in the state, which a restart will follow
                log("change failed", logging.ERROR, error, model=self._name, version=self._version)
                os._exit(1)
            if isinstance(error, InputError):
                return Failure(number, 400, str(error))
            log("order failed", logging.ERROR, error, model=self._name, version=self._version)
            return Failure(number, 500, f"Version {self._version} failed: {type(error).__name__}: {last_line(error)}.")

    def _obey(self, order: orders.Order) -> Any:
        match order:
            case orders.Pause(names, paused):
                self._catalog.pause(names, paused)
            case orders.Recall(folder) if folder:
                self._catalog.pause(read_pauses(Path(folder), self._name)[0])
            case orders.CatchUp(folder):
                return self.catch_up(folder)
            case orders.Draft(batch, strict):
                try:
                    with _sharing_the_gil():
                        self._draft = self._draft_of(batches.read(Path(batch)), strict)
                        self._compile(self._draft.stand)
                except FileNotFoundError:
                    raise InputError("another version has refused the batch.") from None
                return self._standing(self._draft.withheld)
            case orders.Install():
                assert self._draft is not None
                draft, self._draft = self._draft, None
                with _sharing_the_gil():
                    self._install(draft)
                return self._standing(self._catalog.withheld)
            case orders.Drop():
                self._draft = None
            case orders.Inspect(request, None):
                began = time.monotonic()
                (response,) = self._engine.answer([self._engine.prepare_parsed(request)])
                ms = round(1000 * (time.monotonic() - began), 3)
                return response.to_dict() | {"titles": self._engine.titles(response.ids), "ms": ms}
            case orders.Inspect(request, str(item_id)):
                return self._engine.explain(request, item_id)
        return None

    def _draft_of(self, edits: Sequence[tuple[str, Row | None]], strict: bool) -> Draft:
        rows = [row for _, row in edits if row is not None]
        return self._catalog.draft(rows, [item_id for item_id, row in edits if row is None], strict)

    def _compile(self, stand: Stand) -> None:
        """A new pipeline's CPU kernels, which would otherwise hold up requests and pauses. A GPU's are in the draft."""
        engine, segment, usher = self._engine, stand.segment, stand.usher
        if engine.device.type == "cpu" and segment and usher and stand.executor is not engine.stand.executor:
            for request, *_ in warming_batches(engine):
                encoded, fresh = segment.encode(parse_request(request))
                usher.admit([fresh])
                stand.executor.run([encoded])

    def _install(self, draft: Draft) -> None:
        self._catalog.install(draft)
        self._attributes.follow(draft.stand.segment)
        series(metrics.WITHHELD, self._name, self._version).set(len(self._catalog.withheld))
        if draft.withheld:
            log("items withheld", logging.WARNING, model=self._name, version=self._version, count=len(draft.withheld))

    def _standing(self, withheld: dict[str, str]) -> Standing:
        listed = dict(itertools.islice(withheld.items(), MOST_LISTED))
        return Standing(self._engine.manifest["catalog_as_of"], len(self._catalog.stock.rows), len(withheld), listed)
