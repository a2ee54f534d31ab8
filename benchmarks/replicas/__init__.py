"""The `replicas` suite: three replicas on a PostgreSQL of its own, beside three hosts that each have a folder.

The model is the `system` suite's smallest, on any device, as a state's cost shows most beside cheap requests.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch

import silvergrace
from benchmarks.http.host import Host, start_host
from benchmarks.http.load import SERIAL, Clients, Load, numbered, start_clients
from benchmarks.http.models import add_to_store, published
from benchmarks.loopback import call
from benchmarks.postgres import Postgres
from benchmarks.replicas.pauses import time_pauses
from benchmarks.report import Rows, WrongAnswerError, gathered, require
from benchmarks.system import catalog
from silvergrace.serving import limits

_REPLICAS = 3
_PRECISION = 0.007  # the standard error of a ratio of rates, at which a difference of 3% is plain
_EXPERIMENT = "/experiments/ads/e"
_OUTCOME = json.dumps({"outcomes": [{"user_id": "nobody", "metric": "clicks"}]}).encode()
_ARMS = json.dumps({"arms": [{"name": name, "weight": 1, "mode": "ann"} for name in "ab"]}).encode()


class Plan(NamedTuple):
    """The number of pauses, and the loads, of one run."""

    pauses: int
    rounds: range  # in each of which every host takes the load. More than the least are run until `_PRECISION` is met.
    load: Load  # whose rate no host reaches


FULL, SMALL = Plan(600, range(6, 25), Load(50_000, 0.2, 1.2)), Plan(6, range(1, 2), Load(50_000, 0, 0.3))


def run(small: bool, device: torch.device) -> Rows:
    with tempfile.TemporaryDirectory(prefix="silvergrace-") as folder, Postgres() as postgres:
        return gathered(_measure(SMALL if small else FULL, Path(folder), postgres.url(), device))


def _measure(plan: Plan, folder: Path, url: str, device: torch.device) -> Iterator[Rows]:
    path, requests = published(catalog.SMALL, folder, device)
    add_to_store(folder / "store", "ads", path)
    requests = [one | {"filter": numbered(one["filter"], serial)} for serial, one in enumerate(requests)]
    states = [url] * _REPLICAS + [str(folder / f"state-{number}") for number in range(_REPLICAS)]
    with ExitStack() as stack, ThreadPoolExecutor(len(states)) as starter:
        # A replica is suspended while the others take their loads, and must not go stale meanwhile.
        starts = [start_host(folder / "store", device, "--state", state, "--max-stale=300") for state in states]
        hosts = [host._replace(route="/predictions/ads") for host in starter.map(stack.enter_context, starts)]
        plain, model = [one | {"mode": "ann"} for one in requests], silvergrace.load(path, device)
        bodies, expected = [json.dumps(one).encode() for one in plain], [model.retrieve([one])[0] for one in plain]
        for host in hosts:
            host.check(bodies, expected)
        ports = [(host.port, host.management_port) for host in hosts]
        yield time_pauses(ports[:_REPLICAS], bodies[0], plan.pauses)
        yield {f"folder_{name}": ms for name, ms in time_pauses(ports[-1:], bodies[0], plan.pauses).items()}

        clients = stack.enter_context(start_clients(1, 32))
        yield _rates(plan, clients, hosts, bodies)
        for host in hosts[_REPLICAS - 1 :]:
            replies = (json.loads(call(host.management_port, _EXPERIMENT, _ARMS, "PUT")[1]) for _ in range(100))
            require(any(reply.get("behind") == [] for reply in replies), "the experiment has started")
        # Every request brings a new user, whose exposure is written to the state.
        bodies = [json.dumps(one | {"user_id": SERIAL}).encode() for one in requests]
        require(all("arm" in host.ask(bodies[0]) for host in hosts), "every host enrols its users")
        yield {f"experiment_{name}": value for name, value in _rates(plan, clients, hosts, bodies).items()}
        for host in hosts[_REPLICAS - 1 :]:
            found = json.loads(call(host.management_port, _EXPERIMENT)[1])["analysis"]
            users, sent = (sum(arm[name] for arm in found["arms"]) for name in ("users", "requests"))
            require(0 <= sent - users < _REPLICAS < users, f"the state has a user for each of {sent:,} requests")


def _rates(plan: Plan, clients: Clients, hosts: Sequence[Host], bodies: list[bytes]) -> Rows:
    """Loads a replica and a folder's host by turns.

    The error is the standard one. It is from the spread of all those pairs, or if that is more, from the spread
    between the three pairs of hosts, as one process may be steadily faster than its twin.
    """
    pairs: list[list[float]] = []
    for rounds in range(1, plan.rounds.stop):
        for first in range(_REPLICAS):
            pair, order = hosts[first::_REPLICAS], 1 if len(pairs) % 2 else -1
            pairs.append([_rate(clients, host, hosts, bodies, plan.load) for host in pair[::order]][::order])
        ratios = [ours / theirs for ours, theirs in pairs]
        if rounds in plan.rounds and rounds % 2 == 0 and _error(ratios) <= _PRECISION:  # each went first as often
            break
    database, folder = map(statistics.mean, zip(*pairs))
    error = max(_error(ratios), _error([statistics.mean(ratios[first::_REPLICAS]) for first in range(_REPLICAS)]))
    rates = {"database_qps": database, "folder_qps": folder}
    return rates | {"rate_ratio": database / folder, "rate_ratio_error": error, "rate_pairs": len(pairs)}


def _error(samples: Sequence[float]) -> float:
    return statistics.stdev(samples) / len(samples) ** 0.5


def _rate(clients: Clients, host: Host, hosts: Sequence[Host], bodies: list[bytes], load: Load) -> float:
    """The other supervisors are suspended, so that a folder's host does not pay for the replicas' check-ins."""
    with ExitStack() as stack:
        for other in [one for one in hosts if one is not host]:
            other.process.suspend()
            stack.callback(other.process.resume)
        outcome = clients.apply(host.port, host.route, bodies, load)
        if SERIAL.encode() in bodies[0]:
            _await_exposures(host)
    require(not outcome.failed, f"no request failed at {outcome.qps:,.0f} a second")
    return outcome.qps


def _await_exposures(host: Host) -> None:
    """Waits until a host has stored its exposures. If it were suspended with the lock, the next would write none.

    An outcome is stored after the batches that are under way, and the last ones follow those within a flush.
    """
    for seconds in (0, 1.2 * limits.FLUSH_SECONDS):
        time.sleep(seconds)
        if (status := call(host.management_port, f"{_EXPERIMENT}/outcomes", _OUTCOME)[0]) != 200:
            raise WrongAnswerError(f"an outcome got {status}")
