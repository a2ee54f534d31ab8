"""The routes that change a model's catalog and that look into it, on the management port."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web

from silvergrace.errors import InputError
from silvergrace.live.changes import describe_items
from silvergrace.live.edits import ItemState
from silvergrace.live.item_pages import PARAMETERS, PageQuery
from silvergrace.live.pauses import Names, parse_ids, parse_names
from silvergrace.live.times import VersionTimes
from silvergrace.request.values import read_id
from silvergrace.serving import limits
from silvergrace.serving.http import catalog_schemas as schemas
from silvergrace.serving.http.bodies import read_bytes, read_json
from silvergrace.serving.http.openapi import route
from silvergrace.serving.http.ports import json_reply
from silvergrace.serving.limits import HttpError, uptime
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.rpc.channel import Command, Result, unwrap
from silvergrace.serving.rpc.child import Child
from silvergrace.serving.storage.interface import EDITS, PAUSES
from silvergrace.serving.storage.model_repository import version_order
from silvergrace.serving.storage.pause_log import read_pauses
from silvergrace.serving.supervisor import upsert_body
from silvergrace.serving.supervisor.edit_coordinator import EditCoordinator
from silvergrace.serving.supervisor.pause_coordinator import PauseCoordinator
from silvergrace.serving.supervisor.replicas import Replicas
from silvergrace.serving.supervisor.versions import Versions
from silvergrace.serving.worker import commands
from silvergrace.text.messages import shown

_UPSERTS_AT_ONCE = 4  # which bounds their memory. The bodies of others wait in their sockets.
_LISTINGS_AT_ONCE = 2  # so that they leave threads for pauses


class CatalogRoutes:
    """The handlers that edit, pause and inspect catalogs."""

    def __init__(self, versions: Versions, replicas: Replicas) -> None:
        self._versions, self._replicas = versions, replicas
        self._upserting, self._parsing = asyncio.Semaphore(_UPSERTS_AT_ONCE), asyncio.Lock()
        self._listing = asyncio.Semaphore(_LISTINGS_AT_ONCE)

    @route("GET", "/catalog/{name}", gives=schemas.Overview)
    async def describe_catalog(self, request: web.Request) -> web.Response:
        """What is paused, and each loaded version's upserted and withheld items."""
        name, coordinator = self._find(request)
        paused, counts = await asyncio.to_thread(read_pauses, coordinator.edit_log.storage, name, schemas.MOST_LISTED)
        clients = coordinator.clients
        statuses = {version: clients[version].status for version in sorted(clients, key=version_order)}
        return json_reply(schemas.Overview(paused._asdict(), counts, statuses))

    @route("GET", "/catalog/{name}/items", gives=schemas.Items, query=PARAMETERS)
    async def list_items(self, request: web.Request) -> web.Response:
        """A page of the default version's items that pass a filter and have a status, and the count of them all."""
        name, coordinator = self._find(request)
        query = await asyncio.to_thread(PageQuery.of, request.query, self._versions.find(name).loaded.settings.types())
        async with self._listing:
            default = coordinator.clients[self._versions.default(name)]
            page = await _call(default.child, commands.ListItems(query))
            await asyncio.to_thread(page.check, query)
            items = await asyncio.to_thread(_describe, coordinator, page.items, default.times)
        return json_reply(schemas.Items(items, page.count, page.items[-1][0] if page.more else None))

    @route("GET", "/catalog/{name}/items/{id:[^/]+}", gives=schemas.Item)
    async def describe_item(self, request: web.Request) -> web.Response:
        """An item's status in the default version, its row, and which of its columns are edited."""
        (name, coordinator), item_id = self._find(request), read_id(request.match_info["id"], "item_id")
        default = coordinator.clients[self._versions.default(name)]
        found = await _call(default.child, commands.Find(item_id))
        if not (described := await asyncio.to_thread(_describe, coordinator, [(item_id, found)], default.times)):
            raise HttpError(404, f"The catalog has no item {shown(item_id)}.")
        return json_reply(described[0])

    @route("POST", "/catalog/{name}/pause", takes=schemas.Named, gives=schemas.Paused)
    async def pause(self, request: web.Request) -> web.Response:
        """Stop serving these items, campaigns and advertisers, in every version."""
        reply = await self._change_pauses(request, PauseCoordinator.pause, "paused")
        return json_reply(schemas.Paused("paused", **reply))

    @route("POST", "/catalog/{name}/resume", takes=schemas.Named, gives=schemas.Resumed)
    async def resume(self, request: web.Request) -> web.Response:
        """Lift the pauses that this names, and no others."""
        reply = await self._change_pauses(request, PauseCoordinator.resume, "resumed")
        return json_reply(schemas.Resumed("resumed", **reply))

    @route("POST", "/catalog/{name}/delete", takes=schemas.Deletion, gives=schemas.Changed)
    async def delete(self, request: web.Request) -> web.Response:
        """Remove items, all or none."""
        name, coordinator = self._find(request)
        ids = await asyncio.to_thread(parse_ids, (await read_json(request, schemas.Deletion)).item_ids)
        began = uptime()
        await coordinator.delete(ids)
        log("deleted", model=name, count=len(ids))
        return json_reply(schemas.Changed("deleted", await self._replicas.behind(EDITS, began=began)))

    @route("POST", "/catalog/{name}/upsert", takes=schemas.Upsert, gives=schemas.Upserted)
    async def upsert(self, request: web.Request) -> web.Response:
        """Change the columns that each row gives, or add items: all or none. The default version must take them."""
        name, coordinator = self._find(request)
        async with self._upserting:
            body = await read_bytes(request, limits.UPSERT_BYTES)
            async with self._parsing:
                columns = coordinator.clients[self._versions.default(name)].status.columns
                upsert = await upsert_body.read_body(body, self._versions.find(name).loaded.settings, columns)
            began = uptime()
            done, prepared = await coordinator.upsert(*upsert)
        log("upserted", model=name, count=len(done.changes) + done.in_place, skipped=done.skipped)
        short = {version: one for version, one in prepared.items() if one.withheld_count}
        withheld = {version: one.withheld for version, one in short.items()}
        counts = {version: one.withheld_count for version, one in short.items()}
        behind = await self._replicas.behind(EDITS, began=began)
        return json_reply(
            schemas.Upserted("upserted", behind, **done.counts(), withheld=withheld, withheld_counts=counts)
        )

    @route("POST", "/explain/{name}", takes=schemas.ExplainRequest, gives=schemas.Explanation)
    async def explain(self, request: web.Request) -> web.Response:
        """Why this request returns the item, or does not."""
        self._find(request)
        question = await read_json(request, schemas.ExplainRequest)
        return await self._inspect(request, question, read_id(question.item_id, "item_id"))

    @route("POST", "/preview/{name}", takes=schemas.PreviewRequest, gives=schemas.Preview)
    async def preview(self, request: web.Request) -> web.Response:
        """A response with the items' titles, outside experiments and the traffic's metrics."""
        self._find(request)
        return await self._inspect(request, await read_json(request, schemas.PreviewRequest), None)

    def _find(self, request: web.Request) -> tuple[str, EditCoordinator]:
        self._versions.find(name := request.match_info["name"])
        return name, self._versions.coordinators[name]

    async def _change_pauses(
        self, request: web.Request, change: Callable[[PauseCoordinator, Names], Awaitable[dict[str, Any]]], status: str
    ) -> dict[str, Any]:
        name, coordinator = self._find(request)
        named = await read_json(request, schemas.Named)
        names = await asyncio.to_thread(parse_names, *msgspec.structs.astuple(named))
        began = uptime()
        reply = await change(coordinator.pauses, names)
        if names.columns():  # another version may lack the column
            await self._versions.announce()
        log(status, model=name, count=sum(map(len, names)))
        return reply | {"behind": await self._replicas.behind(PAUSES, began=began)}

    async def _inspect(self, request: web.Request, trial: schemas.PreviewRequest, item_id: str | None) -> web.Response:
        try:
            parsed = await asyncio.to_thread(limits.parse_within, trial.request)
        except InputError as error:
            raise InputError(f"request, {error}") from None
        worker = self._versions.find(request.match_info["name"], None if trial.version is None else str(trial.version))
        command = commands.Preview(parsed) if item_id is None else commands.Explain(parsed, item_id)
        return web.Response(body=await _call(worker.child, command), content_type="application/json")


def _describe(
    coordinator: EditCoordinator, found: list[tuple[str, ItemState]], version: VersionTimes
) -> list[schemas.Item]:
    """Those of the items that the catalog has, under the state's edits and pauses. Call it in a thread."""
    edits = coordinator.edit_log.edits_of([item_id for item_id, _ in found])
    return [schemas.Item(**one) for one in describe_items(found, edits, version, coordinator.pauses.log.paused_among)]


async def _call(child: Child, command: Command[Result]) -> Result:
    """Runs a command that only reads, so a slow one fails the call and leaves the worker be."""
    await asyncio.wait([reply := child.call(command)], timeout=limits.PATIENCE_SECONDS)
    if not reply.done():
        raise HttpError(503, "The model did not answer in time.")
    return unwrap(reply.result())
