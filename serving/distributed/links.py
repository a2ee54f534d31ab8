"""The connections between ranks, whose two ends prove to each other that they belong to one host.

With a secret they are TLS, and each end must hold the private key that the secret gives. Without one the ranks must
share a machine, where they use Unix sockets that refuse other users.
"""

import asyncio
import datetime
import functools
import hashlib
import ipaddress
import os
import secrets
import socket
import ssl
from collections.abc import Callable

from silvergrace.errors import InputError
from silvergrace.serving import limits
from silvergrace.serving.http.access import tokens
from silvergrace.serving.rpc import sockets
from silvergrace.serving.rpc.channel import Handler
from silvergrace.serving.rpc.heartbeat import HeartbeatChannel

SECRET = "SILVERGRACE_RANK_SECRET"
_SHORTEST_SECRET = 16
_HOW = "Give every rank the same one, such as the output of `openssl rand -hex 32`."
_LONGEST_LOAD_SECONDS = 86_400  # a head answers its peers' handshakes only once it has read its own shard


def has_secret() -> bool:
    return bool(tokens(SECRET))


def check_secret(host: str) -> None:
    """Refuses to go without a secret, unless rank 0's address is loopback."""
    if has_secret():
        if len(tokens(SECRET)[0]) < _SHORTEST_SECRET:
            raise InputError(f"{SECRET} has under {_SHORTEST_SECRET} characters, so it could be guessed. {_HOW}")
    elif not _is_loopback(host):
        raise InputError(f"MASTER_ADDR {host} is not loopback, so the ranks need a secret in {SECRET}. {_HOW}")


def listen(host: str, port: int = 0) -> socket.socket:
    """Opens a socket for `serve`, which another process may inherit. Port 0 is any that is free."""
    try:
        if not has_secret():
            return sockets.bind(_unix_address(port or secrets.randbits(62)))
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        raise InputError(
            f"rank 0 cannot listen on {host}, port {port}: {error.strerror}. MASTER_ADDR must be an address "
            "of its machine, and MASTER_PORT a free port."
        ) from None


def port_of(listener: socket.socket) -> int:
    address = listener.getsockname()
    return int(address.rpartition(b"-")[2]) if listener.family == socket.AF_UNIX else address[1]


async def serve(listener: socket.socket, accept: Callable[[], HeartbeatChannel]) -> asyncio.Server:
    """Takes connections. A channel is given none, and no byte, until the other end has proved itself."""
    if listener.family == socket.AF_UNIX:
        return await sockets.serve(listener, accept)
    context = _tls(tokens(SECRET)[0], ssl.PROTOCOL_TLS_SERVER)
    return await asyncio.get_running_loop().create_server(accept, sock=listener, ssl=context)


async def connect(host: str, port: int, handler: Handler, may_be_loading: bool = False) -> HeartbeatChannel:
    """Connects to rank 0. It raises `OSError` if that is not there, and `InputError` if it has another secret."""
    new_channel = functools.partial(HeartbeatChannel, handler)
    if not has_secret():
        return await sockets.connect_as(_unix_address(port), new_channel)
    context, loop = _tls(tokens(SECRET)[0], ssl.PROTOCOL_TLS_CLIENT), asyncio.get_running_loop()
    seconds = _LONGEST_LOAD_SECONDS if may_be_loading else limits.SILENT_SECONDS
    try:
        async with asyncio.timeout(seconds):
            return (await loop.create_connection(new_channel, host, port, ssl=context, ssl_handshake_timeout=seconds))[
                1
            ]
    except ssl.SSLCertVerificationError:
        raise InputError(f"what answers at {host}, port {port}, does not have this rank's {SECRET}. {_HOW}") from None


def _unix_address(port: int) -> str:
    return f"silvergrace-ranks-{port}"


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


@functools.cache
def _tls(secret: bytes, side: ssl._SSLMethod) -> ssl.SSLContext:
    """A context that shows the secret's own certificate, and accepts no other."""
    from cryptography import x509  # which a host of one rank never needs
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    # Whoever connects sees the public key, and can test guesses against it, so each is made costly.
    seed = hashlib.scrypt(secret, salt=b"silvergrace ranks", n=2**14, r=8, p=1, dklen=32)
    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "silvergrace ranks")])
    always = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 1, 1)
    # Ed25519 signs alike each time, so every rank makes the very same certificate.
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *always).sign(key, None)
    context = ssl.SSLContext(side)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_verify_locations(cadata=certificate.public_bytes(Encoding.DER))
    with open(os.memfd_create("key"), "wb", buffering=0) as file:  # `ssl` reads a key only from a path
        file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        file.write(certificate.public_bytes(Encoding.PEM))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
