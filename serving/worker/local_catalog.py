"""What each command does to the catalog of one engine, which holds a whole version or one shard."""

import itertools
import time
from collections.abc import Callable
from typing import Any, assert_never

import msgspec

from silvergrace.explain.reasons import explain
from silvergrace.live.catalog import PreparedEdit
from silvergrace.live.edits import Change
from silvergrace.live.engine import LiveEngine
from silvergrace.live.listing import list_items
from silvergrace.live.published_numbers import MergedColumn
from silvergrace.request.parsing import Request
from silvergrace.request.response import Response
from silvergrace.serving.http.catalog_schemas import MOST_LISTED, CatalogStatus
from silvergrace.serving.worker import commands
from silvergrace.serving.worker.attributes import KnownAttributes
from silvergrace.serving.worker.shared_codec import CodecServer, SharedCodec


class LocalCatalog:
    """The catalog of one engine, with the edit that is being prepared for it."""

    def __init__(self, engine: LiveEngine, attributes: KnownAttributes, codecs: CodecServer | None = None) -> None:
        self._codecs = codecs
        self._engine, self._catalog, self._attributes = engine, engine.catalog, attributes
        self._staged: list[Change] = []
        self._numbers: list[MergedColumn] = []
        self._prepared: PreparedEdit | None = None

    def execute(self, command: commands.CatalogCommand | commands.Preview | commands.Explain) -> Any:
        engine, catalog = self._engine, self._catalog
        match command:
            case commands.Pause(names, paused):
                catalog.pause(names, paused)
            case commands.PauseOnly(names):
                catalog.pause_only(names)
            case commands.Cover(names):
                return catalog.coverage(names)
            case commands.LookUp(ids):
                return catalog.published.published_rows(ids)
            case commands.LookUpCells(ids, names):
                return catalog.cell_states(ids, names).tobytes()
            case commands.ListFolded():
                return catalog.published.folded_ids()
            case commands.Find(item_id):
                return catalog.find(item_id)
            case commands.ListItems(query):
                return list_items(catalog, query)
            case commands.Stage(changes):
                self._staged += changes
            case commands.StageNumbers(_, times):
                numbers, unfit = catalog.merge_numbers(command.numbers(), times)
                self._numbers += numbers
                self._staged += unfit
            case commands.Prepare(times, strict):
                changes, numbers, self._staged, self._numbers = self._staged, self._numbers, [], []
                self._prepared = catalog.prepare(changes, times, strict, numbers)
                engine.compile(self._prepared.rebuilt.snapshot)
                if self._codecs is not None:
                    renumbered = {} if self._prepared.rewrite is None else self._prepared.rewrite.numbers
                    self._codecs.prepare([*self._prepared.rebuilt.snapshot.encoding.fresh, *renumbered.values()])
                return self._status(self._prepared.rebuilt.faults)
            case commands.Commit():
                assert self._prepared is not None
                prepared, self._prepared = self._prepared, None
                catalog.commit(prepared)
                self._attributes.follow(prepared.rebuilt.snapshot)
                if self._codecs is not None:
                    self._codecs.follow(SharedCodec(engine.encoding, self._attributes.names))
            case commands.Abort():
                self._staged, self._numbers, self._prepared = [], [], None
            case commands.Warm():
                engine.warmup()
            case commands.ReportStatus():
                return self._status(catalog.withheld)
            case commands.Preview(request):
                return preview(request, self._answer, lambda ids: engine.snapshot.titles(ids))
            case commands.Explain(request, item_id):
                return msgspec.json.encode(explain(engine, request, item_id))
            case _:
                assert_never(command)

    def _answer(self, request: Request) -> Response:
        return self._engine.answer([self._engine.prepare_parsed(request)])[0]

    def _status(self, withheld: dict[str, str]) -> CatalogStatus:
        catalog, listed = self._catalog, dict(itertools.islice(withheld.items(), MOST_LISTED))
        counts = catalog.count_fresh(), len(catalog.held), len(catalog.overridden), len(withheld)
        return CatalogStatus(self._engine.manifest["catalog_as_of"], catalog.columns(), *counts, listed)


def preview(request: Request, answer: Callable[[Request], Response], titles: Callable[[list[str]], list[str]]) -> bytes:
    began = time.monotonic()
    response = answer(request)
    ms = round(1000 * (time.monotonic() - began), 3)
    return msgspec.json.encode(response.to_dict() | {"titles": titles(response.ids), "ms": ms})
