"""Who may call which port."""

import hmac
import ipaddress
import os
from collections.abc import Sequence

from aiohttp import web

from silvergrace.errors import InputError
from silvergrace.serving.limits import HttpError

INFERENCE_TOKEN, MANAGEMENT_TOKEN = "SILVERGRACE_INFERENCE_TOKEN", "SILVERGRACE_MANAGEMENT_TOKEN"


def tokens(*variables: str) -> list[bytes]:
    """The tokens in those of the environment variables that are set."""
    return [os.fsencode(token) for name in variables if (token := os.environ.get(name, "").strip())]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_exposure(host: str) -> None:
    missing = [name for name in (INFERENCE_TOKEN, MANAGEMENT_TOKEN) if not tokens(name)]
    if missing and not is_loopback(host):
        raise InputError(f"--host {host} can be reached from other machines. Set {' and '.join(missing)} first.")


def check_token(request: web.Request, accepted: Sequence[bytes]) -> None:
    if not accepted:
        return
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    token = given.strip().encode(errors="surrogateescape")
    if scheme.lower() != "bearer" or not sum(hmac.compare_digest(token, one) for one in accepted):
        raise HttpError(401, "Send this port's token, in the header 'Authorization: Bearer TOKEN'.")


def check_site(request: web.Request, has_token: bool) -> None:
    """Refuses what a browser sends for another site's page, even one whose name has been pointed at loopback."""
    origin, site = request.headers.get("Origin"), request.headers.get("Sec-Fetch-Site")
    # A browser names the site only over HTTPS or on loopback. That holds even where a proxy has changed the Host.
    foreign = site != "same-origin" and origin is not None and origin.partition("://")[2] != request.host
    if foreign or site not in (None, "none", "same-origin"):
        raise HttpError(
            403, "This port does not take requests from other sites' pages. A proxy must pass on the Host header."
        )
    name = request.host[1:].partition("]")[0] if request.host.startswith("[") else request.host.partition(":")[0]
    if not has_token and not is_loopback(name.lower()):
        raise HttpError(403, f"Call this port as localhost or 127.0.0.1, or set {MANAGEMENT_TOKEN}.")
