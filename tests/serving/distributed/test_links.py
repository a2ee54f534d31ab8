"""Ranks prove their secret to each other. Both ends, and whatever stands between them, are in this process."""

import asyncio
import contextlib
import os
import socket
import ssl

import pytest
import uvloop

from silvergrace import InputError
from silvergrace.serving.distributed import links
from silvergrace.serving.distributed.world import World
from silvergrace.serving.rpc.channel import DISCONNECTED, Caller, Command
from silvergrace.serving.rpc.heartbeat import HeartbeatChannel
from tests.serving.ranks import variables

HERE, SECRET, OTHER = "127.0.0.1", "the secret of these ranks", "the secret of other ranks"


class Say(Command[str]):
    text: str


def ignore(caller: Caller, command: Say) -> None:
    pass


@pytest.fixture(params=[asyncio.run, uvloop.run])
def against_rank_0(request, monkeypatch):
    """Runs a coroutine function with rank 0's port, and returns all that rank 0 took from its connections."""
    monkeypatch.setenv(links.SECRET, SECRET)
    heard = []

    def echo(caller: Caller, command: Say) -> None:
        heard.append(command.text)
        caller.send(command.text)

    async def run(talk):
        listener = links.listen(HERE)
        port, server = links.port_of(listener), await links.serve(listener, lambda: HeartbeatChannel(echo))
        await asyncio.wait_for(talk(port), 60)
        server.close()
        return heard

    return lambda talk: request.param(run(talk))


async def say(port, text):
    channel = await links.connect(HERE, port, ignore)
    reply = await channel.call(Say(text))
    channel.close()
    await channel.closed
    return reply


def test_each_end_refuses_one_without_the_secret(against_rank_0, monkeypatch):
    async def talk(port):
        assert await say(port, "ours") == "ours"
        monkeypatch.setenv(links.SECRET, OTHER)
        with pytest.raises(InputError, match="does not have this rank's SILVERGRACE_RANK_SECRET"):
            await say(port, "another host's")
        # These do not mind who answers, so only rank 0 can refuse them.
        anonymous, other = ssl.create_default_context(), links._tls.__wrapped__(OTHER.encode(), ssl.PROTOCOL_TLS_CLIENT)
        for context in (anonymous, other):
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        for context in (anonymous, other, None):
            _, channel = await asyncio.get_running_loop().create_connection(HeartbeatChannel, HERE, port, ssl=context)
            assert await channel.call(Say("a stranger's")) is DISCONNECTED

    assert against_rank_0(talk) == ["ours"]


def test_a_recording_shows_nothing_and_cannot_be_played_again(against_rank_0):
    sent, answered = bytearray(), bytearray()

    async def copy(reader, writer, record):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(2**16):
                record += data
                writer.write(data)

    async def talk(port):
        async def relay(reader, writer):
            answers, onward = await asyncio.open_connection(HERE, port)
            await asyncio.gather(copy(reader, onward, sent), copy(answers, writer, answered))

        async with await asyncio.start_server(relay, HERE, 0) as proxy:
            assert await say(proxy.sockets[0].getsockname()[1], "a user's request") == "a user's request"
        reader, writer = await asyncio.open_connection(HERE, port)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            writer.write(sent)
            await reader.read()  # until rank 0 hangs up

    assert against_rank_0(talk) == ["a user's request"]
    assert not any(text in sent + answered for text in (SECRET.encode(), b"a user's request"))


def test_without_a_secret_only_the_same_user_of_the_machine_can_connect(against_rank_0, monkeypatch):
    monkeypatch.delenv(links.SECRET)
    with links.listen(HERE) as listener:
        assert listener.family == socket.AF_UNIX

    async def talk(port):
        assert await say(port, "ours") == "ours"
        other = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: other)
        with pytest.raises(PermissionError):
            await say(port, "another user's")

    assert against_rank_0(talk) == ["ours"]


@pytest.mark.parametrize(
    ("given", "refusal"),
    [
        ({"MASTER_ADDR": "localhost"}, None),
        ({"MASTER_ADDR": "192.0.2.1", "LOCAL_WORLD_SIZE": "2"}, None),  # torchrun's, on one machine
        ({"MASTER_ADDR": "192.0.2.1", links.SECRET: SECRET}, None),
        ({"MASTER_ADDR": "192.0.2.1"}, "need a secret in SILVERGRACE_RANK_SECRET"),
        ({"MASTER_ADDR": "0.0.0.0", links.SECRET: " \n"}, "need a secret in SILVERGRACE_RANK_SECRET"),
        ({links.SECRET: "password"}, "could be guessed"),
    ],
)
def test_ranks_need_a_secret_unless_they_meet_on_loopback(given, refusal, monkeypatch):
    for name, value in (variables(1, 2, 29500) | given).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=refusal) if refusal else contextlib.nullcontext():
        assert World.of_environment().rank == 1  # which opens no socket
