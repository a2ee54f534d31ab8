"""No request waits for a compiler once its model is warm."""

import json

import pytest

import silvergrace
from tests.released.models import REQUESTS, artifact_path
from tests.serving.hosts import REQUEST, running


@pytest.mark.gpu
@pytest.mark.parametrize(("options", "k"), [({}, 30), ({"k": 1500}, 64)])
def test_later_batches_capture_nothing(options, k):
    (model := silvergrace.load(artifact_path(1), "cuda")).warmup(**options)
    graphs = set((executor := model._engine.snapshot.executor)._replays)
    for size in (1, 7, 32):
        for mode in model.manifest["modes"]:
            model.retrieve([REQUEST | {"mode": mode, "k": k * size}] * size)
    assert set(executor._replays) == graphs


AFTER_WARMING = """
import json, sys
from numba.core.dispatcher import Dispatcher
import silvergrace
(model := silvergrace.load(sys.argv[1], "cpu")).warmup()
compile = Dispatcher.compile
Dispatcher.compile = lambda self, types: print(self, types) or compile(self, types)
for size in (1, 7, 32):
    for request in json.loads(sys.argv[2]):
        model.retrieve([request] * size)
"""


def test_later_batches_compile_nothing():
    requests = [REQUEST | one | {"mode": mode} for one in REQUESTS for mode in ("hybrid", "ann", "generative")]
    with running("-c", AFTER_WARMING, artifact_path(1), json.dumps(requests)) as (process, log):
        assert (process.stdout.read(), process.wait()) == ("", 0), log()


def test_it_keeps_pauses_and_edits_and_checks_k():
    model = silvergrace.load(artifact_path(1), "cpu")
    first, second, *_ = model.retrieve([REQUEST])[0].ids
    model.pause([first])
    model.delete([second])
    before = model.retrieve([REQUEST])[0].to_dict()
    model.warmup(k=5)
    assert model.retrieve([REQUEST])[0].to_dict() == before
    for k in (0, "many", 2**20):
        with pytest.raises(silvergrace.InputError, match="field k"):
            model.warmup(k)
