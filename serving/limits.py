"""The host's limits of size and time, and the error by which it refuses a call."""

import math
import time
from http import HTTPStatus
from typing import Any

from silvergrace import limits
from silvergrace.errors import InputError
from silvergrace.layers.codec.plan import cap_scale
from silvergrace.request.parsing import Request, parse_request

BODY_BYTES, UPSERT_BYTES = 8 * 2**20, 64 * 2**20
HISTORY, EXCLUDE, USER_VALUES = 10_000, 100_000, 10_000  # in one request
FILTER, FILTERS_IN_CALL = 100_000, 500_000  # characters
REQUESTS_IN_CALL = 256  # of the Open Inference Protocol
BATCH = limits.BATCH
LIGHT_COST, SLICE_COST = 4, 128  # the most `cost_of` a request in a whole batch, and of a batch of heavier ones
TURN_COST = 16  # of the requests that a front end handles for one call before it lets others go on

HELD_REQUESTS, HELD_BYTES = 512, 64 * 2**20  # by one front end: for each version, and of bodies in all
QUEUE_SECONDS = 1.0  # a request that has waited longer is not started
PATIENCE_SECONDS = 30.0  # for a body to arrive, for a worker's answer, and for a drain
HUNG_SECONDS = 300  # for one batch, which may have kernels to compile
SILENT_SECONDS = 5  # after which a rank counts as lost
JOIN_SECONDS = 600  # that a rank waits for the others to start
BEHIND_SECONDS = 2.0  # that a change waits for other replicas, beyond twice its own time
SWITCH_SECONDS = 0.0002  # that a thread in the background may keep the GIL from one that waits
BUFFERED_USERS, FLUSH_SECONDS = 50_000, 0.5  # of the exposures in one front end


class HttpError(Exception):
    """An error that becomes a response with this status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def kind(self) -> str:
        return HTTPStatus(self.status).phrase.title().replace(" ", "") + "Exception"


def cost_of(request: Request) -> int:
    """About how much work a request is, where a usual search is 1. A worker adds `prompt_cost`."""
    results, text = request.k * (cap_scale() if request.cap else 1), request.filter.lower()
    tests = text.count("and") + text.count("or")  # too many where a word holds them
    sizes = len(text) + len(request.history) + len(request.exclude) + 8 * sum(map(len, request.user.values()))
    return 1 + (request.mode != "ann") + 2 * ((results - 1) // 1024) + tests // 8 + sizes // 2048


def prompt_cost(tokens: int) -> int:
    return tokens // 128


def parse_within(raw: dict[str, Any], size: float = math.inf) -> Request:
    """Parses a request once its sizes are checked, as parsing one far over them would hold up others for seconds.

    `size` is the length of its JSON, if that is known.
    """
    if size <= min(HISTORY, EXCLUDE, USER_VALUES, FILTER):
        return parse_request(raw)
    for field, most in (("history", HISTORY), ("exclude", EXCLUDE), ("user", USER_VALUES), ("filter", FILTER)):
        given = raw.get(field)
        count = len(given) if isinstance(given, str if field == "filter" else list | dict) else 0
        if isinstance(given, dict) and count <= most:
            count = sum([len(held) or 1 if type(held) is list else 1 for held in given.values()])
        if count > most:
            unit = "characters" if field == "filter" else "values"
            raise InputError(f"field {field}: {count:,} {unit} are more than the host's limit. Send at most {most:,}.")
    return parse_request(raw)


def uptime() -> float:
    """Seconds on a clock that a machine's processes share, which nobody sets and which runs while it sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
