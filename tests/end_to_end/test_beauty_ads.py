"""Real targeting rules over a real catalog, against the eligible items that come with the data."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import silvergrace
from tests.worlds import MODES, TINY, assert_promises

pytestmark = pytest.mark.slow

# The search is partial, and the beams are the default.
CONFIG = TINY | {"sid": {}, "index": {"probes": 4, "scanned": 0}}


@pytest.fixture(scope="module")
def beauty_file(data, publish, device):
    """A tenth of the log trains it, as who is eligible does not depend on how well it has learned."""
    events = pq.read_table(data / "amazon-beauty" / "events.parquet").slice(0, 20_000)
    return publish(data / "beauty-ads" / "items.parquet", CONFIG, device, events=events, epochs=1)


@pytest.mark.parametrize("mode", MODES)
def test_every_request_gets_its_count_of_eligible_items(data, beauty_file, device, mode):
    lines = (data / "beauty-ads" / "requests.jsonl").read_text(encoding="utf-8").splitlines()
    requests = [json.loads(line) | {"mode": mode} for line in lines]
    eligible = pq.read_table(data / "beauty-ads" / "eligible.parquet")["eligible"].to_pylist()
    assert len(requests) == 500
    backends = ["torch", "triton" if device.type == "cuda" else "auto"]
    answers = [silvergrace.load(beauty_file, device, backend).retrieve(requests) for backend in backends]
    for responses in answers:
        for case in zip(requests, responses, eligible, strict=True):
            assert_promises(*case, narrowest_beam=256)
    for responses in answers[1:]:
        # Rounding may move an item across the edge of a beam or of the candidates, but seldom.
        pairs = [
            (score, dict(zip(reference.ids, reference.scores)).get(id, np.nan))
            for response, reference in zip(responses, answers[0])
            for id, score in zip(response.ids, response.scores)
        ]
        assert np.isclose(*np.array(pairs).T, 1e-3, 1e-3).mean() > 0.995
