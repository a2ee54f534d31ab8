import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from benchmarks.http import read_rows
from benchmarks.http.host import agreement
from benchmarks.http.load import SERIAL, Clients, Load
from benchmarks.http.search import Search
from benchmarks.loopback import HOST
from silvergrace import InputError, Response


@pytest.mark.slow
def test_the_small_suite_passes_its_checks_and_gives_every_row(small_suite):
    rows = small_suite("http")
    assert rows["hybrid_share"] == pytest.approx(rows["hybrid_qps"] / rows["hybrid_retrieve_qps"], 1e-3)
    assert rows["ann_device_share"] == pytest.approx(rows["ann_qps"] / rows["ann_device_qps"], 1e-3)
    assert min(rows["hybrid_share"], rows["ann_qps"], rows["ann_uuid_qps"]) > 0
    assert min(rows["handler_ann_qps"], rows["bare_hybrid_qps"]) > 0
    assert 1 <= rows["hybrid_batch"] <= rows["hybrid_connections"]


def test_rows_are_chosen_by_name_with_a_rate_to_start_from():
    assert read_rows(["hybrid_qps", "ann=15000"]) == {"hybrid": 0, "ann": 15_000}
    for bad in ("anne", "ann=fast", "handler_ann=3000"):
        with pytest.raises(InputError, match="--rows"):
            read_rows([bad])


@contextmanager
def stand_in(status, seconds=0.0):
    """Yields a function that loads a server which gives every request that status, and the bodies that it got."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            time.sleep(seconds)
            self.wfile.write(b"HTTP/1.1 %d Any\r\nContent-Length: 99999\r\n\r\n%b" % (status, bytes(99_999)))

    with ThreadingHTTPServer((HOST, 0), Handler) as server, ThreadPoolExecutor(2) as pool:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield lambda sent, load: Clients(pool, 2, 1).apply(server.server_port, "/", sent, load), bodies
        finally:
            server.shutdown()


def test_a_refusal_counts_as_failed_and_no_filter_comes_twice():
    with stand_in(503) as (apply, bodies):
        outcome = apply([b"1", f"[{SERIAL}]".encode()] * 2, Load(60, 0, 1))
    assert (outcome.qps, outcome.failed, outcome.held) == (0, len(bodies), False)
    numbers = [tuple(json.loads(body)) for body in bodies if body != b"1"]
    assert 2 < len(numbers) == len(set(numbers)) < len(bodies)


def test_a_request_is_timed_from_when_it_was_due_and_a_late_load_ends_early():
    with stand_in(200, 0.02) as (apply, bodies):
        slow = apply([b"1", b"2"], Load(1000, 0, 0.5))
        assert slow.p50_ms > 100  # though each is answered 20 ms after it is sent
        assert not apply([b"1", b"2"], Load(200, 0, 10, 10)).held
    assert len(bodies) < 500


@pytest.mark.parametrize(
    ("short", "whole", "start", "found"),
    [(900, 900, 0, 870), (900, 800, 0, 700), (900, 10, 0, 0), (0, 900, 890, 890), (0, 900, 9000, 700)],
)
def test_the_search_reports_only_a_rate_that_held_for_a_whole_load(short, whole, start, found):
    def apply(load):
        return {"qps": min(load.rate, 1000), "held": load.rate <= (whole if load.seconds == 20 else short)}

    rows = Search(Load(9999, 0, 1), Load(0, 0, 1), Load(0, 0, 20), 5, 4).best(apply, start)
    assert found <= rows["qps"] <= (whole if found else 0)


@pytest.mark.parametrize(
    ("change", "share"),
    [({}, 1), ({"ids": ["a", "c"]}, 0.5), ({"scores": [2, 0.9]}, 0.5), ({"ids": ["a"]}, 0), ({"mode": "hybrid"}, 0)],
)
def test_the_check_sees_a_wrong_answer(change, share):
    expected = Response(["a", "b"], np.array([2.0, 1.0]), np.array(["ann", "ann"]), "ann", "")
    assert agreement(expected.to_dict() | change, expected) == share
