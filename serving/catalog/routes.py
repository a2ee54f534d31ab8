"""The routes that change a model's catalog and that look into it, on the management port."""

import asyncio
import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path

import msgspec
from aiohttp import web

from silvergrace.errors import InputError
from silvergrace.fields import read_id
from silvergrace.live.edits import Names, parse_ids, parse_names
from silvergrace.serving import limits
from silvergrace.serving.catalog import batches, forms, orders
from silvergrace.serving.catalog.leader import Leader
from silvergrace.serving.catalog.record import read_pauses
from silvergrace.serving.limits import Refusal
from silvergrace.serving.logs import log
from silvergrace.serving.store import version_order
from silvergrace.serving.supervisor.versions import Versions
from silvergrace.serving.web.bodies import chunks, read_json
from silvergrace.serving.web.openapi import Forms
from silvergrace.serving.web.ports import json_reply
from silvergrace.serving.wire import Failure

FORMS: Forms = {
    "describe_catalog": (None, forms.Overview),
    "pause": (forms.Named, forms.Changed),
    "resume": (forms.Named, forms.Changed),
    "delete": (forms.Deletion, forms.Changed),
    "upsert": (forms.Upsert, forms.Upserted),
    "explain": (forms.Question, forms.Explanation),
    "preview": (forms.Trial, forms.Preview),
}


class Catalogs:
    def __init__(self, versions: Versions, scratch: Path) -> None:
        self._versions, self._scratch = versions, scratch
        self._parsing = asyncio.Lock()  # bounds the memory, as the other bodies wait on disk

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/catalog/{name}", self.describe_catalog),
            web.post("/catalog/{name}/pause", self.pause),
            web.post("/catalog/{name}/resume", self.resume),
            web.post("/catalog/{name}/delete", self.delete),
            web.post("/catalog/{name}/upsert", self.upsert),
            web.post("/explain/{name}", self.explain),
            web.post("/preview/{name}", self.preview),
        ]

    async def describe_catalog(self, request: web.Request) -> web.Response:
        """What is paused, and each loaded version's upserted and withheld items."""
        name, leader = self._find(request)
        paused, counts = Names([], [], []), dict.fromkeys(Names._fields, 0)
        if folder := leader.record.folder:
            paused, counts = await asyncio.to_thread(read_pauses, Path(folder), name, forms.MOST_LISTED)
        standings = sorted(leader.standings().items(), key=lambda pair: version_order(pair[0]))
        return json_reply(forms.Overview(paused._asdict(), counts, dict(standings)))

    async def pause(self, request: web.Request) -> web.Response:
        """Stop serving these items, campaigns and advertisers, in every version."""
        return await self._switch(request, True, "paused")

    async def resume(self, request: web.Request) -> web.Response:
        """Lift the pauses that this names, and no others."""
        return await self._switch(request, False, "resumed")

    async def delete(self, request: web.Request) -> web.Response:
        """Remove items, all or none."""
        name, leader = self._find(request)
        ids = await asyncio.to_thread(parse_ids, (await read_json(request, forms.Deletion)).item_ids)
        with self._batch() as batch:
            await asyncio.to_thread(batches.write, batch, ((id, None) for id in ids))
            await leader.edit(batch, None)
        log("deleted", model=name, count=len(ids))
        return json_reply(forms.Changed("deleted"))

    async def upsert(self, request: web.Request) -> web.Response:
        """Add items or replace their whole rows, all or none. The default version must be able to serve them."""
        name, leader = self._find(request)
        with self._batch() as batch:
            with batch.open("wb") as file:
                async for chunk in chunks(request, limits.UPSERT_BYTES):
                    file.write(chunk)
            async with self._parsing:
                await batches.convert(batch, self._versions.find(name).loaded.renames)
            drafted = await leader.edit(batch, self._versions.default(name))
        log("upserted", model=name)
        short = {version: one for version, one in drafted.items() if one.withheld_count}
        counts = {version: one.withheld_count for version, one in short.items()}
        return json_reply(forms.Upserted("upserted", {version: one.withheld for version, one in short.items()}, counts))

    async def explain(self, request: web.Request) -> web.Response:
        """Why this request returns the item, or does not."""
        self._find(request)
        question = await read_json(request, forms.Question)
        return await self._inspect(request, question, read_id(question.item_id, "item_id"))

    async def preview(self, request: web.Request) -> web.Response:
        """A response with the items' titles, outside experiments and the traffic's metrics."""
        self._find(request)
        return await self._inspect(request, await read_json(request, forms.Trial), None)

    def _find(self, request: web.Request) -> tuple[str, Leader]:
        self._versions.find(name := request.match_info["name"])
        return name, self._versions.leaders[name]

    async def _switch(self, request: web.Request, paused: bool, status: str) -> web.Response:
        name, leader = self._find(request)
        named = await read_json(request, forms.Named)
        names = await asyncio.to_thread(parse_names, *msgspec.structs.astuple(named))
        await leader.pause(names, paused)
        log(status, model=name, count=sum(map(len, names)))
        return json_reply(forms.Changed(status))

    async def _inspect(self, request: web.Request, trial: forms.Trial, item_id: str | None) -> web.Response:
        try:
            parsed = await asyncio.to_thread(limits.parse_within, trial.request)
        except InputError as error:
            raise InputError(f"request, {error}") from None
        worker = self._versions.find(request.match_info["name"], None if trial.version is None else str(trial.version))
        reply = worker.child.ask(orders.Inspect(parsed, item_id))
        await asyncio.wait([reply], timeout=limits.PATIENCE_SECONDS)
        if not reply.done():
            raise Refusal(503, "The model did not answer in time.")
        if isinstance(outcome := reply.result(), Failure):
            raise outcome.refusal()
        return web.Response(body=outcome.result, content_type="application/json")

    @contextlib.contextmanager
    def _batch(self) -> Iterator[Path]:
        path = self._scratch / f"batch-{secrets.token_hex(8)}"
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)
