"""What real servers cannot show of the handlers: their passes, their settings, and a model that fails."""

import gc
import json
import runpy

import pytest
import torch

from benchmarks.http.handlers import EXAMPLE, Context
from silvergrace import InputError
from silvergrace.serving import limits
from silvergrace.serving.handlers import torchserve
from silvergrace.serving.handlers.responder import Settings, read_settings
from tests.serving.hosts import REQUEST
from tests.worlds import assert_alike


@pytest.fixture(scope="module")
def handlers(files):
    """The package's, on a model whose ids need escapes, and the example, on a file of format 1."""
    made = {"10": torchserve.Handler(), "9": runpy.run_path(str(EXAMPLE))["Handler"]()}
    for version, handler in made.items():
        handler.initialize(Context(files[version], torch.device("cpu")))
    gc.unfreeze()
    return made


def handle(handler, bodies):
    context = Context(EXAMPLE, torch.device("cpu"))
    texts = handler.handle([{"body": body} for body in bodies], context)
    return [json.loads(text) for text in texts], context.statuses


def spy(monkeypatch, version, handler, fails=lambda k: False):
    """Returns the list that the size of each pass joins."""
    owner, name = (handler._responder._engine, "submit") if version == "10" else (handler, "respond")
    real, sizes = getattr(owner, name), []

    def run(requests):
        if any(fails((one.request if version == "10" else one[0]).k) for one in requests):
            raise RuntimeError("private")
        sizes.append(len(requests))
        return real(requests)

    monkeypatch.setattr(owner, name, run)
    return sizes


@pytest.mark.parametrize(
    ("version", "mode", "passes"),
    [("10", "ann", [32, 32, 6]), ("10", "hybrid", [64, 6]), ("9", "hybrid", [16] * 4 + [6])],
)
def test_a_batch_runs_in_few_passes_however_its_bodies_were_decoded(
    handlers, models, monkeypatch, version, mode, passes
):
    requests = [REQUEST | {"mode": mode, "k": 1 + index} for index in range(70)]
    forms = [dict, json.dumps, lambda request: bytearray(json.dumps(request).encode())]
    sizes = spy(monkeypatch, version, handlers[version])
    found, statuses = handle(handlers[version], [forms[index % 3](one) for index, one in enumerate(requests)])
    assert (sizes, statuses) == (passes, {})
    for one, response in zip(found, models[version].retrieve(requests), strict=True):
        assert_alike(one, response.to_dict())


@pytest.mark.parametrize("version", ["10", "9"])
def test_a_request_on_which_the_model_fails_gets_500_alone(handlers, monkeypatch, version):
    spy(monkeypatch, version, handlers[version], lambda k: k == 2)
    found, statuses = handle(handlers[version], [REQUEST | {"k": k} for k in (1, 2, 0, 3)] + [[], None, "\ud800"])
    assert statuses == {1: 500} | dict.fromkeys((2, 4, 5, 6), 400)
    assert (len(found[0]["ids"]), len(found[3]["ids"]), "private" in found[1]["message"]) == (1, 3, False)


def test_an_auctions_request(handlers, files, models):
    bare = runpy.run_path(str(EXAMPLE))["Handler"]()
    bare.initialize(Context(files["10"], torch.device("cpu")))
    auction = REQUEST | {"candidates": [f'né"w-{index}' for index in range(12)], "fields": ["price", "relevance"]}
    requests = [auction, REQUEST, auction | {"mode": "generative", "fields": ["brand"]}]
    for handler in (handlers["10"], bare):
        found, statuses = handle(handler, [*requests, REQUEST | {"exclude_campaigns": [1]}, {"fields": "price"}])
        assert statuses == {3: 400, 4: 400}
        for one, response in zip(found, models["10"].retrieve(requests)):
            assert_alike(one, response.to_dict())
            assert one.keys() == response.to_dict().keys()
            for name, values in (response.fields or {}).items():
                assert one["fields"][name] == pytest.approx(values, abs=1e-4)


def test_the_limits_are_our_hosts(handlers):
    sizes = [{"history": ["a"] * (limits.HISTORY + more)} for more in (0, 1)]
    _, statuses = handle(handlers["10"], [*sizes, *(b"{}".ljust(limits.BODY_BYTES + more) for more in (0, 1))])
    assert statuses == {1: 400, 3: 413}


def test_settings():
    assert read_settings({"warmup_k": "100", "backend": "torch"}) == Settings(warmup_k=100, backend="torch")
    for wrong in ({"warmup": 100}, {"warmup_k": "many"}):
        with pytest.raises(InputError, match=r"warmup.*They are: warmup_k, backend"):
            read_settings(wrong)
