"""What a worker's engine holds, in the steps by which orders change and inspect it."""

import itertools
from collections.abc import Sequence
from typing import Any

from silvergrace.engine import Engine
from silvergrace.live.catalog import Draft
from silvergrace.live.edits import Names, Row
from silvergrace.request import Request, parse_request
from silvergrace.response import Response
from silvergrace.serving.catalog.forms import MOST_LISTED, Standing
from silvergrace.serving.worker.attributes import KnownAttributes
from silvergrace.serving.worker.warming import warmed, warming_batches
from silvergrace.stand import Stand

Edits = Sequence[tuple[str, Row | None]]  # None for a delete


class Holding:
    def __init__(self, engine: Engine, attributes: KnownAttributes) -> None:
        self._engine, self._catalog, self._attributes = engine, engine.catalog, attributes
        self._draft: Draft | None = None

    def rehearse(self) -> None:
        """In the thread that will pause."""
        self._catalog.rehearse()

    def warm(self) -> None:
        warmed(self._engine)
        if self._engine.device.type == "cuda" and self._engine.stand.segment is None:
            self._catalog.rehearse_upsert()

    def pause(self, names: Names, paused: bool) -> None:
        self._catalog.pause(names, paused)

    def draft(self, edits: Edits, strict: bool, numbers: Sequence[int] = ()) -> Standing:
        """Its withheld items are those of these edits. `strict` and `numbers` are as for the catalog's."""
        rows = [row for _, row in edits if row is not None]
        self._draft = self._catalog.draft(rows, [item_id for item_id, row in edits if row is None], strict, numbers)
        self._compile(self._draft.stand)
        return self._standing(self._draft.withheld)

    def install(self) -> None:
        assert self._draft is not None
        draft, self._draft = self._draft, None
        self._catalog.install(draft)
        self._attributes.follow(draft.stand.segment)

    def drop(self) -> None:
        self._draft = None

    def standing(self) -> Standing:
        return self._standing(self._catalog.withheld)

    def answer(self, request: Request) -> Response:
        return self._engine.answer([self._engine.prepare_parsed(request)])[0]

    def titles(self, ids: list[str]) -> list[str]:
        return self._engine.titles(ids)

    def explain(self, request: Request, item_id: str) -> dict[str, Any]:
        return self._engine.explain(request, item_id)

    def _compile(self, stand: Stand) -> None:
        """A new pipeline's CPU kernels, which would otherwise hold up requests and pauses. A GPU's are in the draft."""
        engine, segment, usher = self._engine, stand.segment, stand.usher
        if engine.device.type == "cpu" and segment and usher and stand.executor is not engine.stand.executor:
            for request, *_ in warming_batches(engine):
                encoded, fresh = segment.encode(parse_request(request))
                usher.admit([fresh])
                stand.executor.run([encoded])

    def _standing(self, withheld: dict[str, str]) -> Standing:
        listed = dict(itertools.islice(withheld.items(), MOST_LISTED))
        return Standing(self._engine.manifest["catalog_as_of"], len(self._catalog.stock.rows), len(withheld), listed)
