import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from benchmarks.http.host import agreement
from benchmarks.http.load import Clients, Load
from benchmarks.loopback import HOST
from silvergrace import Response


def test_the_small_suite_passes_its_checks_and_gives_every_row(small_suite):
    rows = small_suite("http")
    assert rows["hybrid_share"] == pytest.approx(rows["hybrid_qps"] / rows["hybrid_retrieve_qps"], 1e-3)
    assert min(rows["hybrid_share"], rows["ann_qps"]) > 0
    assert 1 <= rows["hybrid_batch"] <= rows["hybrid_connections"]


def test_a_refusal_counts_as_failed_and_not_as_answered():
    refused = []

    class Overloaded(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            refused.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.wfile.write(b"HTTP/1.1 503 Busy\r\nContent-Length: 2\r\n\r\n{}")

    with ThreadingHTTPServer((HOST, 0), Overloaded) as server, ThreadPoolExecutor(2) as pool:
        threading.Thread(target=server.serve_forever).start()
        try:
            outcome = Clients(pool, 2).apply(server.server_port, "/", [b"1", b"22"], Load(3, 0, 1))
        finally:
            server.shutdown()
    assert (outcome.qps, outcome.failed) == (0, len(refused))
    assert set(refused) == {b"1", b"22"}


@pytest.mark.parametrize(
    ("change", "share"),
    [({}, 1), ({"ids": ["a", "c"]}, 0.5), ({"scores": [2, 0.9]}, 0.5), ({"ids": ["a"]}, 0), ({"mode": "hybrid"}, 0)],
)
def test_the_check_sees_a_wrong_answer(change, share):
    expected = Response(["a", "b"], np.array([2.0, 1.0]), np.array(["ann", "ann"]), "ann", "")
    assert agreement(expected.to_dict() | change, expected) == share
