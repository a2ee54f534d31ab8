"""One loaded model under batches, large requests, threads and each back end."""

import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pytest
import torch
from numba.extending import is_jitted

import silvergrace
from silvergrace import InputError
from silvergrace.machine import devices
from tests.worlds import MODES, NOON, assert_all_alike, assert_promises, catalog, in_modes, names

LARGE = 11_000


def test_an_answer_does_not_depend_on_its_batch(world, world_file, device):
    model, (requests, _) = silvergrace.load(world_file, device), world.requests(seed=20, count=45)
    alone = [model.retrieve([request])[0] for request in requests]
    for seed, size in enumerate([45, 2, 7, 33]):
        chosen = random.Random(seed).sample(range(45), size)
        together = model.retrieve([requests[index] for index in chosen])
        assert_all_alike(together, [alone[index] for index in chosen])
        assert [sorted(r.sources) for r in together] == [sorted(alone[index].sources) for index in chosen]


def test_errors_stand_in_the_places_of_bad_requests(world, world_file, device):
    model, (good, _) = silvergrace.load(world_file, device), world.requests(seed=21, count=66)
    bad = {0: {"k": 0}, 40: {"filter": "<"}, 64: "text", 65: {"vector": [1]}, 70: {"filtre": ""}}
    mixed = list(good)
    for index, request in bad.items():
        mixed.insert(index, request)
    found = model.retrieve(iter(mixed), errors="return")
    assert [index for index, one in enumerate(found) if isinstance(one, InputError)] == list(bad)
    assert_all_alike([one for index, one in enumerate(found) if index not in bad], model.retrieve(good))
    with pytest.raises(InputError) as raised:
        model.retrieve(mixed[1:])
    assert str(raised.value) == f"requests[39], {found[40]}"
    assert [type(one) for one in model.retrieve(bad.values(), "return")] == [InputError] * len(bad)
    with pytest.raises(InputError, match="errors: expected"):
        model.retrieve([], errors="ignore")


def test_a_response_is_not_overwritten_by_later_requests(world, world_file, device):
    model = silvergrace.load(world_file, device)
    (first,) = model.retrieve([{"history": world.ids[:2], "time": NOON}])
    before = first.to_dict()
    model.retrieve([{"history": world.ids[30:32], "time": NOON}])
    assert first.to_dict() == before


@pytest.fixture(scope="module")
def large_file(train):
    """Item i is for anyone, or for those in segment i % 1000 or with a visit of about that length."""
    rule = "segments IS NULL AND visits IS NULL OR segments = 's{0}' OR visits BETWEEN {0} AND {0}.5"
    targeting = [rule.format(item % 1000) for item in range(LARGE)]
    return train(catalog(LARGE, targeting=targeting, tag=[f"t{item}" for item in range(LARGE)]))


@pytest.mark.parametrize(
    ("fields", "eligible"),
    [
        pytest.param({"k": 10_000}, lambda item: True, id="k of 10,000"),
        pytest.param({"exclude": names(3000), "filter": "n < 3004"}, lambda item: 3000 <= item < 3004, id="exclusions"),
        pytest.param(
            {"user": {"segments": [f"s{i}" for i in range(500)]}, "filter": "n BETWEEN 497 AND 999"},
            lambda item: 497 <= item < 500,
            id="user values",
        ),
        pytest.param(
            {"user": {"visits": list(range(500))}, "filter": "n BETWEEN 497 AND 999"},
            lambda item: 497 <= item < 500,
            id="user numbers",
        ),
        pytest.param(
            {"filter": f"tag IN {[f't{i * 11}' for i in range(1000)]} AND n > 10960"},
            lambda item: item % 11 == 0 and item > 10960,
            id="filter values",
        ),
        pytest.param({"history": names(5000)}, lambda item: True, id="history"),
    ],
)
def test_a_request_beyond_every_bucket_is_not_cut_to_fit(large_file, device, fields, eligible):
    """Beside ordinary requests, which on a GPU are replayed from graphs."""
    model, ordinary = silvergrace.load(large_file, device), in_modes(k=5)
    requests = in_modes(**{"k": 5} | fields)
    responses = model.retrieve(requests + ordinary)
    for request, response in zip(requests, responses):
        assert_promises(request, response, {f"item-{item}" for item in range(LARGE) if eligible(item)})
    assert_all_alike(responses, silvergrace.load(large_file, "cpu", "torch").retrieve(requests + ordinary))


def test_300_requests_at_once_are_answered_in_order(large_file, device):
    requests = [{"filter": f"n = {item}", "mode": MODES[item % 3], "k": 2} for item in range(300)]
    responses = silvergrace.load(large_file, device).retrieve(iter(requests))
    assert [response.ids for response in responses] == [[id] for id in names(300)]


def test_threads_may_share_a_model(world, world_file, device):
    requests, _ = world.requests(seed=21, count=48)
    model = silvergrace.load(world_file, device)
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda request: model.retrieve([request])[0], requests))
    assert_all_alike(found, silvergrace.load(world_file, "cpu").retrieve(requests))


def test_the_callers_torch_settings_change_no_answer(world, world_file, device):
    requests, _ = world.requests(seed=22, count=6)
    expected = silvergrace.load(world_file, device).retrieve(requests)
    with torch.autocast(device.type, torch.bfloat16), torch.enable_grad():
        assert_all_alike(silvergrace.load(world_file, device).retrieve(requests), expected)


def test_the_back_end_that_is_named_is_the_one_that_runs(world_file, load, backend, monkeypatch):
    kernels, launched = pytest.importorskip("triton").runtime.jit.KernelInterface, set()
    launch = kernels.__getitem__

    def counting(kernel, grid):
        launched.add(kernel.fn.__module__.rpartition(".")[2])
        return launch(kernel, grid)

    monkeypatch.setattr(kernels, "__getitem__", counting)
    model = load(world_file)
    model.retrieve([{"user": {"age": 21}, "filter": "country = 'US'", "exclude": ["007"], "k": 3, "time": NOON}])
    assert model.backend == backend
    if backend != "triton":
        assert launched == set()
    else:
        assert launched >= {"targeting_words", "bloom", "list_scan", "beam_attention", "beam_step", "top_k"}


@pytest.mark.parametrize("name", ["auto", "torch"])
def test_a_cpu_runs_every_numba_twin_unless_the_references_are_named(world_file, publish, name, monkeypatch):
    circle = publish(pa.table({"item_id": ["a"], "embedding": [[1.0]], "targeting": ["DISTANCE(home, 5, 5) < 5"]}))
    modules = [module for path, module in sys.modules.items() if re.fullmatch(r"silvergrace.*_numba", path)]
    twins = {}
    for module in modules:
        for attribute, function in list(vars(module).items()):
            if is_jitted(function) and function.targetoptions.get("nogil"):  # one that Python calls
                twins[attribute] = Mock(wraps=function)
                monkeypatch.setattr(module, attribute, twins[attribute])
    silvergrace.load(world_file, "cpu", name).retrieve([{"user": {"age": 21}, "k": 3, "time": NOON}])
    (edited := silvergrace.load(circle, "cpu", name)).upsert([{"item_id": "b", "embedding": [0.5]}])
    edited.retrieve([{"user": {"home": [5, 5]}, "vector": [1]}])
    assert "_int8_scan" in twins
    assert {attribute for attribute, twin in twins.items() if twin.called} == (set(twins) if name == "auto" else set())


@pytest.mark.parametrize(("lacking", "message"), [("HAS_TRITON", "triton package"), ("INTERPRETED", "needs a GPU")])
def test_a_named_back_end_never_falls_back(world_file, monkeypatch, lacking, message):
    monkeypatch.setattr(devices, "HAS_TRITON", True)
    monkeypatch.setattr(devices, lacking, False)
    with pytest.raises(InputError, match=message):
        silvergrace.load(world_file, "cpu", "triton")
    assert silvergrace.load(world_file, "cpu").backend == "numba"


@pytest.mark.gpu
def test_the_defaults_are_the_gpu_and_triton(world_file):
    model = silvergrace.load(world_file)
    assert (model.device.type, model.backend) == ("cuda", "triton")


@pytest.mark.parametrize(
    "options", [{"backend": "cuda"}, *({"device": name} for name in ("gpu", "cuda:99", "cuda:200", "meta"))]
)
def test_a_bad_device_or_back_end_is_refused(world_file, options):
    with pytest.raises(InputError, match=next(iter(options))):
        silvergrace.load(world_file, **options)


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ({"k": 3}, "a list of requests"),
        (None, "a list of requests"),
        ([{}, {"histroy": []}], r"requests\[1\].*history"),
        ([{"filter": "agee < 20"}], r"requests\[0\].*filter.*agee"),
        ([{"filter": "age <"}], r"requests\[0\].*filter"),
        ([{"vector": np.ones(3)}], "field vector.*16"),
        ([{"rank": False}], "field rank"),
    ],
)
def test_a_bad_request_is_named(world_file, requests, message):
    with pytest.raises(InputError, match=message):
        silvergrace.load(world_file, "cpu").retrieve(requests)


def test_no_requests_get_no_responses(world_file, load):
    assert load(world_file).retrieve([]) == []
