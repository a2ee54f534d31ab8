"""What the host takes on, and how it says no."""

from http import HTTPStatus

from silvergrace.errors import InputError
from silvergrace.request import Request

BODY_BYTES, UPSERT_BYTES = 8 * 2**20, 64 * 2**20
HISTORY, EXCLUDE, USER_VALUES = 10_000, 100_000, 10_000  # in one request
REQUESTS_IN_CALL = 256  # of the Open Inference Protocol
BATCH = 64

HELD_REQUESTS, HELD_BYTES = 512, 64 * 2**20  # by one front end: for each version, and of bodies in all
QUEUE_SECONDS = 1.0  # a request that has waited longer is not started
PATIENCE_SECONDS = 30.0  # for a body to arrive, for a worker's answer, and for a drain
HUNG_SECONDS = 300  # for one batch, which may have kernels to compile
SWITCH_SECONDS = 0.0002  # that a thread in the background may keep the GIL from one that waits
BUFFERED_USERS, FLUSH_SECONDS = 50_000, 0.5  # of the exposures in one front end


class Refusal(Exception):
    """Becomes an error response."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def kind(self) -> str:
        return HTTPStatus(self.status).phrase.title().replace(" ", "") + "Exception"


def check_sizes(request: Request) -> None:
    values = sum(len(held) or 1 for held in request.user.values())
    for field, count, most in (
        ("history", len(request.history), HISTORY),
        ("exclude", len(request.exclude), EXCLUDE),
        ("user", values, USER_VALUES),
    ):
        if count > most:
            raise InputError(f"field {field}: {count:,} values are more than the host's limit. Send at most {most:,}.")
