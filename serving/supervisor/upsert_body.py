"""Reads the body of an upsert, without holding the GIL against a pause."""

import asyncio
import os
import socket
from typing import NamedTuple

import msgspec
import numpy as np

from silvergrace.catalog.feed import Feed
from silvergrace.catalog.reader.upserts import read_feed_or_rows
from silvergrace.catalog.rows import Row
from silvergrace.catalog.settings import Columns
from silvergrace.errors import InputError
from silvergrace.serving.http.bodies import decode_body
from silvergrace.serving.limits import HttpError
from silvergrace.serving.rpc.channel import DISCONNECTED, Caller, Command, Failure, unwrap
from silvergrace.serving.rpc.child import Child
from silvergrace.serving.rpc.sockets import open_channel
from silvergrace.serving.supervisor.feed_body import parse_feed

THREAD_BYTES = 4 * 2**20  # a larger body is parsed in a process, as decoding it and freeing it hold the GIL for long

# A thread that lets go of the GIL for each small read, and takes it back at once, starves one that waits for it.
_BUFFER = 2**20
_SAMPLE = b'{"items": [{"item_id": "a", "title": "a", "embedding": [1], "end": "2100-01-01", "bid": 1.5}]}'

_rows = msgspec.json.Decoder(Row)


class UpsertBody(NamedTuple):
    """The parsed body of an upsert."""

    rows: Feed | list[Row]
    create: bool


class _Parse(Command[tuple[bool, dict[str, bytes]]]):
    """Replaces the body in a shared file by lines of JSON, which are its rows or the ids of a feed.

    It gives the field `create`, and a feed's numbers.
    """

    file: int
    settings: Columns
    known: list[str]


async def read_body(body: bytes, settings: Columns, known: list[str]) -> UpsertBody:
    """Parses a body off the event loop. `settings` and `known` are as for `read_upserts`."""
    if feed := await asyncio.to_thread(parse_feed, body, settings, known):
        return UpsertBody(*feed)
    if len(body) <= THREAD_BYTES:
        return await asyncio.to_thread(_parse, body, settings, known)
    with open(os.memfd_create("upsert"), "w+b", _BUFFER) as file:
        await asyncio.to_thread(file.write, body)
        file.flush()
        async with await Child.start("supervisor.upsert_body", [file.fileno()]) as child:
            reply = await child.call(_Parse(file.fileno(), settings, known))
        if reply is DISCONNECTED:
            raise HttpError(500, "Nothing has changed, as the process that read the body died. The log may say why.")
        create, numbers = unwrap(reply)
        file.seek(0)
        if numbers:
            ids = await asyncio.to_thread(lambda: [msgspec.json.decode(line) for line in file])
            return UpsertBody(Feed(ids, {name: np.frombuffer(cells) for name, cells in numbers.items()}), create)
        return UpsertBody(await asyncio.to_thread(lambda: [_rows.decode(line) for line in file]), create)


def warm() -> None:
    """Parses a sample, as Arrow loads much at its first use and the first upsert should not wait for that."""
    _parse(_SAMPLE, Columns(), [])
    parse_feed(b'{"items": [{"item_id": "a", "bid": 1.5}]}', Columns(), ["bid"])


def _parse(text: bytes, settings: Columns, known: list[str]) -> UpsertBody:
    body = decode_body(text)
    if body.keys() - {"create"} != {"items"} or not isinstance(create := body.get("create", True), bool):
        raise InputError(
            'expected a body with the field items, such as {"items": [{"item_id": "sku-4"}]}, and no other field but '
            "create, which is true or false."
        )
    return UpsertBody(read_feed_or_rows(body["items"], settings, known), create)


def _parse_file(caller: Caller, command: _Parse) -> None:
    try:
        with open(command.file, "r+b", _BUFFER) as shared:
            shared.seek(0)
            rows, create = _parse(shared.read(), command.settings, command.known)
            shared.truncate(shared.seek(0))
            lines, numbers = rows if isinstance(rows, Feed) else (rows, {})
            shared.writelines(msgspec.json.encode(line) + b"\n" for line in lines)
        caller.send((create, {name: cells.tobytes() for name, cells in numbers.items()}))
    except InputError as error:
        caller.send(Failure.of(error))


async def run(control: socket.socket) -> None:
    """The main function of the process that parses a large body."""
    await (await open_channel(control, _parse_file)).closed
