"""The process that holds one version's shard on a rank other than 0. It does its head's tasks, and ends with it."""

import asyncio
import gc
import os
import socket
from typing import Any

from silvergrace.serving.ranks.line import Line
from silvergrace.serving.ranks.member import Member, load_shard
from silvergrace.serving.ranks.messages import Ask, Convene, Present, Warm
from silvergrace.serving.ranks.world import World, keep_to_interface
from silvergrace.serving.wire import Channel, Done, Failure
from silvergrace.serving.worker.process import report_failed_load
from silvergrace.sharding.group import card_of


async def run(
    control: socket.socket,
    world: list[Any],
    name: str,
    version: str,
    model_version: str,
    path: str,
    device: str | None,
    port: int,
) -> None:
    _, steward = await asyncio.get_running_loop().create_unix_connection(lambda: Channel(lambda *_: None), sock=control)
    steward.closed.add_done_callback(lambda _: os._exit(0))
    own = World(*world)

    def receive(head: Line, ask: Ask) -> None:
        def reply(done: asyncio.Future[Done | Failure]) -> None:
            head.send(done.result())
            head.flush()
            if isinstance(ask.task, Warm):
                gc.freeze()  # a full collection over torch's objects would stall every rank

        if isinstance(ask.task, Convene):
            head.keep_watch()
        member.do(ask.number, ask.task).add_done_callback(reply)

    try:
        shard = load_shard(path, model_version, device, own)
        member = Member(shard, own, name, version)
        head = await Line.connect(own.host, port, receive)
    except Exception as error:
        await report_failed_load(steward, path, error)
    else:
        keep_to_interface(head.own_address)
        head.send(Present(own.rank, card_of(shard.device)))
        await head.closed
    os._exit(0)  # a thread may be waiting in a collective
