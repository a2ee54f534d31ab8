"""Batches that are under way together, and the graphs that they share."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import silvergrace
from silvergrace import InputError
from silvergrace.kernels.runtime.branches import Recorder, recording
from silvergrace.layers.codec.batch import Found, Stages
from silvergrace.live.engine import LiveEngine
from silvergrace.runtime import executor, graphs
from silvergrace.runtime.running import Running
from tests.worlds import MODES, NOON, assert_all_alike, catalog, names

ITEMS = 300


@pytest.fixture(scope="module")
def path(train):
    """Its ids fit in slots on the device."""
    return train(catalog(ITEMS))


@pytest.fixture(params=["imitated graphs", pytest.param("graphs", marks=pytest.mark.gpu)])
def open_engine(request, monkeypatch):
    """An imitated graph is like a real one in reading the same inputs and overwriting the same outputs each time."""
    if request.param == "graphs":
        return lambda path: LiveEngine(path, "cuda")

    def capture(work, pool, small=False):
        with recording(Recorder()):
            found = work()
        return work if small else lambda: Found(*(kept.copy_(new) for kept, new in zip(found, work())))

    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(executor, "_has_graphs", lambda backend, device: backend == "torch")
    return lambda path: LiveEngine(path, "cpu", "torch")


def asking_for(items):
    """Requests of one bucket, each with one right answer."""
    return [{"filter": f"n = {item}", "mode": "ann", "k": 2} for item in items]


def prepared(engine, requests):
    return [engine.prepare(request) for request in requests]


def test_a_replay_equals_the_same_kernels_uncaptured(world, world_file, open_engine):
    replaying, launching = open_engine(world_file), open_engine(world_file)
    launching.snapshot.executor.captures = False
    for seed, count in enumerate([7, 1, 16, 5, 7]):
        requests, _ = world.requests(seed, count)
        assert_all_alike(*(engine.answer(prepared(engine, requests)) for engine in (replaying, launching)))
    assert replaying.snapshot.executor._replays
    assert not launching.snapshot.executor._replays


def test_long_lists_have_graphs_of_their_own(path, open_engine):
    model = silvergrace.Model(engine := open_engine(path))
    model.upsert([{"item_id": f"item-{n}", "campaign_id": f"c{n}"} for n in range(ITEMS - 20)])
    plain = {"filter": "n >= 275", "mode": "ann"}
    spent = plain | {"exclude_campaigns": [f"c{n}" for n in range(ITEMS)]}
    listed = {"candidates": ["item-1", "item-299"], "mode": "ann"}
    requests = [plain, spent, listed, listed | {"mode": "generative"}, spent | listed, listed | {"candidates": []}]
    expected = [range(275, ITEMS), range(280, ITEMS), [1, 299], [1, 299], [299], []]
    model.retrieve([plain])
    (usual,) = engine.snapshot.executor._replays
    for batch in [[0], [1], [2], [4], [5], range(6), [0]]:
        found = model.retrieve([requests[at] | {"fields": ["n"]} for at in batch])
        assert [sorted(one.fields["n"]) for one in found] == [list(expected[at]) for at in batch]
    *others, last = engine.snapshot.executor._replays
    assert last == usual
    assert [widths.candidates for _, _, widths in others] == [executor.WIDE] * 3


def test_batches_under_way_do_not_overwrite_each_other(path, open_engine):
    engine = open_engine(path)
    batches = [prepared(engine, asking_for(range(first, first + 4))) for first in range(0, 48, 4)]
    engine.answer(batches[0])
    if engine.device.type == "cuda":
        torch.cuda._sleep(200_000_000)  # so that no copy has begun when the last batch is written
    pending = []
    for batch in batches:
        pending.append(engine.submit(batch))
        engine.submit(batches[0])  # dropped, so that its memory is free to be lent again
    found = [[response.ids for response in one.result()] for one in reversed(pending)]
    assert [ids for batch in reversed(found) for ids in batch] == [[id] for id in names(48)]


def test_pauses_and_upserts_capture_no_graph_of_the_pipeline_again(path, open_engine):
    engine = open_engine(path)
    model, requests = silvergrace.Model(engine), [{"filter": "n = 1", "mode": mode} for mode in MODES]

    def replays(*ids):
        assert [sorted(response.ids) for response in model.retrieve(requests)] == [list(ids)] * 3
        return [replay.run for replay in engine.snapshot.executor._replays.values()]

    published = replays("item-1")
    engine.catalog.builder.warmup()
    model.pause(["item-1"])
    assert replays() == published
    model.upsert([{"item_id": "item-2", "n": 1}, {"item_id": "item-3", "n": 0.5}])  # in place
    assert replays("item-2") == published
    model.upsert([{"item_id": "item-2", "n": None}])
    model.upsert([{"item_id": "a", "text": "a", "n": 1}])
    joined = [replay.run for replay in engine.snapshot.executor._replays.values()]  # made before any request needs them
    assert replays("a") == joined
    model.upsert([{"item_id": "b", "text": "b", "n": 1, "targeting": "age IS NULL OR age > 3", "end": "2999-01-01"}])
    assert replays("a", "b") == joined
    model.pause(["a"])
    assert replays("b") == joined


def test_threads_capture_submit_and_wait_at_once(path, open_engine):
    models = [silvergrace.Model(open_engine(path)) for _ in range(2)]

    def ask(seed):
        rng = random.Random(seed)
        items = rng.sample(range(ITEMS), rng.choice([1, 2, 5, 70]))
        requests = [request | {"mode": MODES[seed % 3]} for request in asking_for(items)]
        with torch.cuda.stream(torch.cuda.Stream() if models[0].device.type == "cuda" else None):
            found = models[seed % 2].retrieve(requests)
        return [response.ids for response in found] == [[f"item-{item}"] for item in items]

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(ask, range(30)))


@pytest.mark.parametrize(
    ("count", "more", "form", "expected"),
    [
        (200, {}, list, [64, 64, 64, "wait", 8, "wait", "wait", "wait"]),
        (128, {}, list, [64, 32, 32, "wait", "wait", "wait"]),
        (40, {}, list, [40, "wait"]),
        (64, {}, lambda requests: (one for one in requests), [64, "wait"]),
        (50, {"mode": "generative"}, list, [50, "wait"]),
        (16, {"mode": "hybrid", "candidates": names(1000)}, list, [8, 8, "wait", "wait"]),
        (11, {"fields": ["n"], "k": 1000}, list, [8, 3, "wait", "wait"]),
        (16, {"fields": ["n"], "candidates": names(100)}, list, [16, "wait"]),
        (1, {"candidates": names(7000)}, list, [1, "wait"]),
    ],
)
def test_a_large_call_submits_batches_before_it_waits_for_an_earlier(
    path, open_engine, monkeypatch, count, more, form, expected
):
    model = silvergrace.Model(open_engine(path))
    steps, submit, wait = [], executor.Executor.submit, Running.wait
    monkeypatch.setattr(executor.Executor, "submit", lambda *given: steps.append(len(given[1])) or submit(*given))
    monkeypatch.setattr(Running, "wait", lambda *given: steps.append("wait") or wait(*given))
    found = model.retrieve(form([one | more for one in asking_for(range(count))]))
    assert steps == expected
    assert [response.ids for response in found] == [[f"item-{item}"] for item in range(count)]


def test_the_first_bad_request_is_named_whichever_step_refuses_it(path):
    model, (good,) = silvergrace.load(path, "cpu"), asking_for([1])
    requests = [good, {"filter": "zzz = 1"}, {"k": 0}, good]
    with pytest.raises(InputError, match=r"requests\[1\], field filter"):
        model.retrieve(requests)
    found = model.retrieve(requests, errors="return")
    assert [str(one)[:8] if isinstance(one, InputError) else one.ids for one in found] == [
        ["item-1"], "field fi", "field k:", ["item-1"],
    ]  # fmt: skip


def test_a_generator_may_reuse_its_lists(path):
    def requests(only):
        for item in range(3):
            only[:] = [f"item-{item}"]
            yield {"candidates": only, "mode": "ann"}

    assert [one.ids for one in silvergrace.load(path, "cpu").retrieve(requests([]))] == [[one] for one in names(3)]


def test_a_bad_request_after_a_submitted_batch_harms_no_later_call(path, open_engine):
    model = silvergrace.Model(open_engine(path))
    with pytest.raises(InputError, match=r"requests\[70\].*field k"):
        model.retrieve([*asking_for(range(100, 170)), {"k": 0}])
    assert [response.ids for response in model.retrieve(asking_for(range(64)))] == [[id] for id in names(64)]


def test_any_traffic_needs_few_graphs(path, monkeypatch):
    engine, rng = LiveEngine(path, "cpu", "torch"), random.Random(0)
    runner = engine.snapshot.executor
    runner.captures, runner.backend = True, "triton"
    nothing = Found(torch.full((128, 1), -1), torch.zeros(128, 1), torch.zeros(128, 1, dtype=torch.int8))
    monkeypatch.setattr(graphs, "capture", lambda work, pool: lambda: nothing)
    for _ in range(400):
        request = {"k": rng.randint(1, 2 ** rng.randint(6, 12)), "mode": rng.choice(MODES)}
        request |= {"history": names(rng.randrange(9)), "exclude": names(rng.randrange(ITEMS))}
        engine.submit([engine.prepare(request)] * rng.randint(1, 2 ** rng.randint(0, 8)))
    stages = [(True, True), (True, False), (False, True)]
    allowed = {(2**b, Stages(2**k, *one, True, False)) for b in range(8) for k in range(7, 13) for one in stages}
    assert {key[:2] for key in runner._replays} <= {
        (size, one) for size, one in allowed if size * one.k <= executor.MOST_RESULTS
    }
    assert len(runner._replays) > 100


@pytest.mark.gpu
def test_graphs_share_their_memory_and_replays_take_no_more(path):
    def reserved(sizes):
        for size in sizes:
            for mode in MODES:
                model.retrieve([{"mode": mode, "k": 200, "time": NOON}] * size)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    model = silvergrace.load(path, "cuda")
    largest = reserved([64])
    every = reserved([32, 16, 8, 4, 2, 1])
    assert every <= largest + 16 * 2**20  # a pool of its own would take at least 2 MiB for each of 18 graphs
    assert reserved(range(1, 65)) <= every + 2 * 2**20
