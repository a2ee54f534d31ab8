"""An engine whose catalog can be paused and edited."""

from typing import TYPE_CHECKING

from silvergrace.limits import WARMED_K
from silvergrace.request.parsing import parse_request
from silvergrace.runtime.engine import Engine
from silvergrace.runtime.index import IndexSnapshot
from silvergrace.runtime.warmup import warming_batches

if TYPE_CHECKING:  # a model that is never edited imports none of the builders
    from silvergrace.live.catalog import LiveCatalog
    from silvergrace.live.editor import Editor


class LiveEngine(Engine):
    """An `Engine` with a `LiveCatalog` and an `Editor`, which are made at the first use of either."""

    _editor: "Editor | None" = None
    _compiled = False  # whether the kernels that read fresh items have run

    @property
    def editor(self) -> "Editor":
        """The edits that are kept in memory. A host keeps its own, and applies them to `catalog`."""
        if self._editor is None:
            from silvergrace.live.editor import Editor

            with self.lock:
                self._editor = self._editor or Editor(self)
        return self._editor

    @property
    def catalog(self) -> "LiveCatalog":
        return self.editor.catalog

    @property
    def withheld(self) -> dict[str, str]:
        """The catalog's withheld items, without making a catalog."""
        return {} if self._editor is None else self.catalog.withheld

    def warmup(self, k: int = WARMED_K) -> None:
        """Does what the first requests of up to `k` results would wait for, and the first edits if it has a catalog."""
        for batch in warming_batches(self, k):
            self.answer([self.prepare(request) for request in batch])
        if self._editor is not None:
            self.compile(self._editor.warmup())

    def compile(self, snapshot: IndexSnapshot) -> None:
        """Compiles a new pipeline's CPU kernels, which would hold up requests and pauses. A GPU's are built with it."""
        if self.device.type == "cpu" and not self._compiled and snapshot.executor is not self.snapshot.executor:
            for request, *_ in warming_batches(self):
                snapshot.submit([snapshot.encode(parse_request(request))])
            self._compiled = True
