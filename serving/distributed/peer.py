"""The process that holds one version's shard on a rank other than 0. It runs its head's commands, and ends with it."""

import asyncio
import gc
import os
import socket
from typing import Any

from silvergrace.machine.interfaces import keep_to_interface
from silvergrace.serving.distributed import links
from silvergrace.serving.distributed.messages import PeerReady, StartPeer
from silvergrace.serving.distributed.shard_worker import FormGroup, ShardCommand, ShardWorker, load_shard
from silvergrace.serving.distributed.world import World
from silvergrace.serving.rpc.channel import Caller
from silvergrace.serving.rpc.sockets import open_channel
from silvergrace.serving.worker.commands import Warm
from silvergrace.serving.worker.process import load_failure
from silvergrace.sharding.group import card_of


async def run(control: socket.socket, path: str, device: str | None, world: World) -> None:
    starts: asyncio.Queue[tuple[Caller, StartPeer]] = asyncio.Queue()

    def from_agent(caller: Caller, start: StartPeer) -> None:
        starts.put_nowait((caller, start))

    def from_head(caller: Caller, command: ShardCommand) -> None:
        if isinstance(command, FormGroup):
            head.beat()
        result: asyncio.Future[Any] = worker.submit(command)
        caller.send_when_done(result)
        if isinstance(command, Warm):  # a full collection over torch's objects would stall every rank
            result.add_done_callback(lambda _: gc.freeze())

    agent = await open_channel(control, from_agent)
    agent.closed.add_done_callback(lambda _: os._exit(0))
    caller, start = await starts.get()
    try:
        shard = load_shard(path, device, start.model_version, world)
        worker = ShardWorker(shard, world, start.name, start.version)
        head = await links.connect(world.host, start.port, from_head, may_be_loading=True)
    except Exception as error:
        caller.send(load_failure(path, error))
        await agent.closed
    else:
        keep_to_interface(head.local_address)
        head.send(PeerReady(world.rank, card_of(shard.device)))
        await head.closed
    os._exit(0)  # a thread may be waiting in a collective
