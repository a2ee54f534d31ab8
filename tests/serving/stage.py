"""A front end's client and a worker's batcher for one model, in this process."""

import asyncio
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import patch

from silvergrace.serving import limits
from silvergrace.serving.frontend.calls import answer
from silvergrace.serving.frontend.worker_client import WorkerClient
from silvergrace.serving.rpc.channel import Caller, Channel
from silvergrace.serving.rpc.sockets import listen, new_address
from silvergrace.serving.worker.batcher import Batcher
from silvergrace.serving.worker.commands import Infer
from silvergrace.serving.worker.shared_codec import SharedCodec, share_codec


class Stage:
    """`received` has what the worker was sent, and each of `edits` is made just before it takes another request."""

    def __init__(self, model):
        self.model, self.received, self.edits = model, [], []
        self.client = WorkerClient("ads", "9", model.manifest["model_version"])

    def run(self, steps):
        async def both():
            async with self.serving():
                return await steps()

        with patch.multiple(limits, QUEUE_SECONDS=600, PATIENCE_SECONDS=600):
            return asyncio.run(both())

    @asynccontextmanager
    async def serving(self):
        self.batcher, address = Batcher(self.model._engine, "ads", "9"), new_address()
        self.codecs = share_codec(address, self.codec())
        async with await listen(address, lambda: Channel(self.receive)):
            await self.client.connect(address)
            task = asyncio.create_task(self.batcher.run())
            try:
                yield
            finally:
                await self.client.close()
                task.cancel()
                if self.codecs is not None:
                    self.codecs.close()

    def codec(self):
        return SharedCodec(self.model._engine.encoding, self.batcher.attributes.names)

    def upsert(self, row):
        self.model.upsert([row])
        self.codecs.follow(self.codec())

    def receive(self, caller: Caller, command: Infer) -> None:
        if self.edits:
            self.upsert(self.edits.pop(0))
        self.received.append((command.packed is not None, command.request is not None))
        self.batcher.receive(caller, command)

    async def ask(self, *requests):
        bodies = [json.dumps(request).encode() for request in requests]
        results, _ = await answer(SimpleNamespace(find=lambda *_: self.client), None, "ads", "9", bodies)
        return [json.loads(one) if isinstance(one, bytes) else one.status for one in results]

    async def assert_as_retrieve(self, request):
        self.received.clear()
        (found,) = await self.ask(request)
        assert found == self.model.retrieve([request])[0].to_dict()
        return found["ids"]
