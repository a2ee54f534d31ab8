"""The numba forms against the references, where they differ in method: blocks, shared verdicts and heaps."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from silvergrace.config import Config, FilterConfig
from silvergrace.kernels.ann.int8_scan import int8_scan
from silvergrace.kernels.ann.list_choice import Probes
from silvergrace.kernels.eligibility.eligible import eligible_items
from silvergrace.kernels.quant.int8 import quantize
from silvergrace.kernels.runtime.backend import running_on
from silvergrace.kernels.select.top_k import top_k
from silvergrace.layers.eligibility.index import Candidates
from silvergrace.layers.eligibility.targeting import Constraints
from tests.bitmaps import admission_of, random_boosts, random_int8
from tests.catalogs import Catalog, make_items, pad
from tests.random_rules import POOLS, as_keys, random_rule, random_user


def on(backend, operation, *arguments):
    with running_on(backend):
        return operation(*arguments)


def assert_as_reference(operation, *arguments):
    found, expected = on("numba", operation, *arguments), on("torch", operation, *arguments)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    return found


def random_admission(count, batch):
    """Rules, flights, filters, exclusions and candidates. Some requests have no filter, and one passes nothing."""
    rng = random.Random(count)
    rules = rng.choices([random_rule(rng).text for _ in range(40)] + [None] * 40, k=count)
    rows = [dict.fromkeys(POOLS) | random_user(rng) for _ in range(count)]
    flights = [(rng.choice([-math.inf, -math.inf, 1]), rng.choice([3, math.inf])) for _ in range(count)]
    config = Config(filter=FilterConfig(bloom_bits=4, bloom_hashes=2, exact_planes=2))
    layers = Catalog(make_items(rules, rows, flights), config=config).layers
    filters = ["FALSE"] + [random_rule(rng).text if b % 3 else "" for b in range(1, batch)]
    encoded = [layers.encoder.encode(as_keys(random_user(rng)), float(rng.randint(0, 3)), text) for text in filters]
    values, slots, numbers, programs = zip(*encoded)
    constraints = Constraints(pad(values), pad(slots), pad(numbers, torch.float64, 0), pad(programs))
    exclude = pad([rng.choices(range(count), k=rng.randrange(count // 4 + 1)) for _ in filters])
    listed = pad([rng.choices(range(count), k=rng.randrange(count + 1) // rng.choice([1, 500])) for _ in filters])
    only = Candidates((torch.arange(batch) % 4 == 2).int(), listed) if count % 2 else None
    return layers.view.admission(layers.targeting(constraints), constraints, exclude, only)


def random_search(admission, count, lists, least, k):
    """The arguments of `int8_scan`. Lists may be empty, nearness ties, and some requests want few rows or none."""
    batch = len(admission.programs)
    starts = torch.cat([torch.tensor([0, count]), torch.randint(count + 1, (lists - 1,))]).sort()[0].int()
    wanted = torch.tensor([k, k, k // 2, 0], dtype=torch.int32).repeat(batch)[:batch]
    probes = Probes(
        torch.randint(9, (batch, lists)).float(), starts, 2, wanted.clamp(min=least) * (wanted > 0), count, 4, 3
    )
    return random_int8(count, 40, "cpu"), random_int8(batch, 40, "cpu"), admission, probes, wanted, k


@pytest.mark.parametrize("count", [1, 31, 1023, 1024, 1025, 6200])
def test_eligibility_and_the_scan_equal_their_references(threads, count):
    admission = random_admission(count, batch=65)
    assert assert_as_reference(eligible_items, admission).any()
    for lists, least, k in [(1, 0, 1), (7, 0, 10), (40, 300, 20), (3, 2500, count + 1)]:
        rows = assert_as_reference(int8_scan, *random_search(admission, count, lists, least, k)).indices
        assert (rows[0] == -1).all()
    assert (rows >= 0).any()
    hot = torch.stack([torch.randperm(count + 1)[:700] - 1 for _ in range(2)])
    boosts = random_boosts(65, count, "cpu")[0]
    assert_as_reference(int8_scan, *random_search(admission, count, 40, 0, 300), boosts, hot)


def test_an_empty_catalog_gives_nothing():
    items, queries = random_int8(1, 16, "cpu"), random_int8(2, 16, "cpu")
    items, wanted = type(items)(items.codes[:0], items.scales[:0]), torch.tensor([3, 3], dtype=torch.int32)
    probes = Probes(torch.zeros(2, 1), torch.zeros(2, dtype=torch.int32), 1, wanted, 0, 4, 3)
    top = on("numba", int8_scan, items, queries, admission_of(torch.ones(2, 0).bool(), "cpu"), probes, wanted, 3)
    assert top.indices.tolist() == [[-1] * 3] * 2
    assert top.scores.tolist() == [[-math.inf] * 3] * 2


def test_python_threads_may_search_at_once(threads):
    admission = random_admission(5000, batch=16)
    searches = [random_search(admission, 5000, 9, 1000, 50) for _ in range(4)]
    expected = [on("torch", int8_scan, *search) for search in searches]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda search: on("numba", int8_scan, *search), searches * 10))
    torch.testing.assert_close(found, expected * 10, rtol=0, atol=0)


@pytest.mark.parametrize("k", [1, 4, 12])
def test_scores_that_are_not_finite_sort_as_in_torch(k):
    scores = torch.tensor([[1, -math.nan, -math.inf, math.inf, 0.0, math.nan, -0.0, -3e38, 1e-45, -1e-45]])
    assert_as_reference(top_k, scores, torch.tensor([k]), k)


@pytest.mark.parametrize("width", [1, 15, 16, 17, 128])
def test_quantizing_rounds_as_the_reference_does(width):
    assert_as_reference(quantize, torch.randn(width, 500).T * torch.logspace(-36, 36, 500)[:, None])
