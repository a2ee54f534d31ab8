"""The routes that the supervisor sends to each front end.

They are apart from the router, which needs numba, so that the supervisor starts without it.
"""

import math

from msgspec import Struct

from silvergrace.serving.experiments.schemas import Experiment
from silvergrace.serving.rpc.channel import Command


class ModelRoutes(Struct):
    """One model's loaded versions, and how its requests choose among them."""

    default: str
    workers: dict[str, str]  # each version's socket
    model_versions: dict[str, str]
    experiment: Experiment | None  # only one whose arms can all be served
    unpausable: dict[str, str]  # the versions that lack a column which pauses name, and that column


class Routes(Command[None]):
    """Replaces a front end's routes. It is answered once no request follows the earlier ones."""

    models: dict[str, ModelRoutes]
    starting: bool = False
    ready_until: float = math.inf  # by `uptime`. Later, other replicas may stop an ad without waiting for this one.
