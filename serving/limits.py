"""The host's limits of size and time, and the error by which it refuses a call."""

import math
import time
from http import HTTPStatus
from typing import Any

from silvergrace import limits
from silvergrace.errors import InputError
from silvergrace.layers.codec.fields import field_name
from silvergrace.layers.codec.plan import cap_scale
from silvergrace.request.parsing import Request, parse_request

BODY_BYTES, UPSERT_BYTES = 8 * 2**20, 64 * 2**20
HISTORY, EXCLUDE, USER_VALUES = 10_000, 100_000, 10_000  # in one request; its other lists of ids are as `exclude`
FIELD_VALUES = 2**18  # of `values_of` a request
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
WAITING_EXPOSURES, FLUSH_SECONDS = 1_000_000, 0.5  # in one front end, which enrols no more until they are stored

_COUNTED = {"history": HISTORY, "user": USER_VALUES, "filter": FILTER}
_COUNTED |= dict.fromkeys(["exclude", "candidates", "exclude_campaigns", "exclude_advertisers"], EXCLUDE)
_FIELD_WEIGHTS = {"title": 64, "targeting": 64, "start": 8, "end": 8}  # text is decompressed, and a time is spelt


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
    more = values_of(request) // 4096 if request.fields else 0
    if request.exclude_campaigns or request.exclude_advertisers:
        more, sizes = more + 1, sizes + len(request.exclude_campaigns or ()) + len(request.exclude_advertisers or ())
    if request.candidates:
        sizes += len(request.candidates)
        more += min(len(request.candidates), 2 * results) // 256 * (request.mode == "generative")  # its wider beam
    return 1 + (request.mode != "ann") + 2 * ((results - 1) // 1024) + tests // 8 + sizes // 2048 + more


def values_of(request: Request) -> int:
    """How many values the request's fields may come to, where one that is slow to read counts as several."""
    return request.k * sum([_FIELD_WEIGHTS.get(field_name(name), 1) for name in request.fields or ()])


def prompt_cost(tokens: int) -> int:
    return tokens // 128


def parse_within(raw: dict[str, Any], size: float = math.inf) -> Request:
    """Parses a request once its sizes are checked, as parsing one far over them would hold up others for seconds.

    `size` is the length of its JSON, if that is known.
    """
    if size > min(HISTORY, EXCLUDE, USER_VALUES, FILTER):
        _check_sizes(raw)
    request = parse_request(raw)
    if request.fields and (count := values_of(request)) > FIELD_VALUES:
        raise InputError(
            f"field fields: k times the fields is {count:,} values, which is more than the host's limit of "
            f"{FIELD_VALUES:,}. A title or a rule counts as 64, and a start or an end as 8. Ask for fewer."
        )
    return request


def _check_sizes(raw: dict[str, Any]) -> None:
    for field, most in _COUNTED.items():
        given = raw.get(field)
        count = len(given) if isinstance(given, str if field == "filter" else list | dict) else 0
        if isinstance(given, dict) and count <= most:
            count = sum([len(held) or 1 if type(held) is list else 1 for held in given.values()])
        if count > most:
            unit = "characters" if field == "filter" else "values"
            raise InputError(f"field {field}: {count:,} {unit} are more than the host's limit. Send at most {most:,}.")


def uptime() -> float:
    """Seconds on a clock that a machine's processes share, which nobody sets and which runs while it sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
