import shlex
import sys

from benchmarks.loopback import free_ports, serving
from tests.peers.manual import body_of, lines, post
from tests.released.models import NOON, REQUESTS
from tests.worlds import assert_alike


def test_it_refuses_bad_requests_and_answers_as_load_does(clone, model, only_torch):
    requests = [{"k": 4, "mode": "hybrid", "time": NOON} | request for request in REQUESTS]
    expected = model.retrieve(requests)
    (port,) = free_ports(1)
    _, start, curl = lines("With only torch")
    with serving(
        [sys.executable, *shlex.split(start)[1:-1], str(port)], port, "/", body_of(curl), cwd=clone, env=only_torch
    ):
        changes = [{"filter": "price <"}, {"time": NOON * 1000}, {"user": {"age": ["old"]}}]
        for bad in (b"{", [], {}, *(requests[0] | change for change in changes)):
            assert post(port, "/", bad)[0] == 400
        for request, response in zip(requests, expected):
            assert_alike(post(port, "/", request)[1], response.to_dict())
