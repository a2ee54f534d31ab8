"""Vectors with offsets, dominant coordinates and uneven lengths, against exact search in float64."""

import functools

import numpy as np
import pyarrow as pa
import pytest
import torch

import silvergrace
from silvergrace.artifact import read
from silvergrace.config import Config
from silvergrace.export.graph import trace
from silvergrace.indexing.embedding.items import embed_items
from silvergrace.kernels.runtime.backend import running_on
from silvergrace.layers.codec.batch import Stages
from silvergrace.publish.tables import read_items
from tests.bare import recommend_call, run_bare
from tests.vector_sets import KINDS, exact_scores, recall, table_of, vector_set
from tests.worlds import NOON, TINY, events_for

COUNT, K = 4000, 10
FEW_CANDIDATES = {"retrieval": {"min_candidates": 3 * K}}
COARSE = ["query_huge_on_flag", "query_bias_some_zeros", "two_cones"]  # these need the default number
MIXED = ["several", "cone_narrow", "lengths_and_bias"]  # between them, a basis of each form and margins


@pytest.fixture(scope="module")
def published(publish):
    @functools.cache
    def run(kind, count=COUNT, rescore=True):
        items, queries = vector_set(kind, count)
        candidates = {} if kind in COARSE else FEW_CANDIDATES
        return publish(table_of(items), candidates | {"index": {"rescore": rescore}}), items, queries

    return run


def ask(model, queries, **request):
    return [one.to_dict() for one in model.retrieve([{"vector": query, "k": K} | request for query in queries])]


def assert_exact(answers, items, queries, least=0.97, error=0.02):
    """`error` is in standard deviations of a query's scores, or of its best score's lead, beside float32's rounding."""
    exact = exact_scores(items, queries)
    assert recall([one["ids"] for one in answers], exact, K) >= least
    for one, scores, query in zip(answers, exact, queries, strict=True):
        rows, unit = list(map(int, one["ids"])), max(scores.std(), scores.max() - np.median(scores))
        rounding = 1e-6 * (abs(items[rows]) @ abs(query))
        assert (abs(one["scores"] - scores[rows]) <= error * unit + rounding).all()


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_keeps_its_recall_and_its_scores(kind, published):
    path, items, queries = published(kind)
    assert_exact(ask(silvergrace.load(path, "cpu"), queries), items, queries, 0.95)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MIXED)
def test_without_rescoring_each_back_end_approximates_the_dot_products(kind, published, load, interpreted):
    path, items, queries = published(kind, 600, rescore=False)
    queries = queries[: 2 if interpreted else None]
    assert_exact(ask(load(path), queries), items, queries, 0.9, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MIXED)
def test_bare_torch_finds_the_same(kind, published, device):
    path, items, queries = published(kind)
    calls = [recommend_call({"vector": query, "k": K, "time": NOON}) for query in queries[:8].tolist()]
    assert_exact(run_bare(path, device, calls), items, queries[:8])


@pytest.mark.slow
def test_an_exported_graph_finds_the_same(published):
    path, items, queries = published("lengths_and_bias")
    module = read(path)[1]
    requests = [
        module.codec([], {}, K, "ann", float(NOON), "", [], torch.from_numpy(one), False) for one in queries[:3]
    ]
    batches = [module.tensors(request) for request in requests]
    pair = type(batches[0])(*map(torch.cat, zip(*batches[:2])))
    with running_on("torch"):
        graph = trace(module.pipeline, Stages(K, False, True, False, False), pair).module()
        found = [graph(*batch) for batch in batches]
    answers = [{"ids": module.codec.ids.read(rows[0]), "scores": scores[0].numpy()} for rows, scores, _ in found]
    assert_exact(answers, items, queries[:3])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lengths_lognormal", "lengths_outliers", "item_flag", "scales_inverse"])
def test_a_search_of_a_fifth_of_the_lists_finds_the_best(kind, publish):
    items, queries = vector_set(kind, 20_000)
    path = publish(table_of(items), {"index": {"lists": 256, "scanned": 4000}})
    assert_exact(ask(silvergrace.load(path, "cpu"), queries), items, queries, 0.95)


ODD = {
    "huge": lambda items: items * np.float32(1e12),
    "tiny": lambda items: items * np.float32(1e-20),
    "few": lambda items: items[:20],
    "repeated": lambda items: items[np.maximum(np.arange(len(items)), 700)],
    "mostly zero": lambda items: items * (np.arange(len(items)) < 200)[:, None],
    "one far out": lambda items: np.vstack([items, 1e9 * items[:1]]),
}


@pytest.mark.parametrize("change", ODD)
@pytest.mark.parametrize("kind", ["query_bias", "cone"])
def test_odd_catalogs_of_a_kind(kind, change, publish):
    items, queries = vector_set(kind, 1000)
    items = ODD[change](items)
    assert_exact(ask(silvergrace.load(publish(table_of(items), {}), "cpu"), queries), items, queries)


def test_even_vectors_get_neither_a_basis_nor_margins(publish):
    items = vector_set("even", COUNT, 128)[0] * np.arange(1, 129, dtype=np.float32) ** -0.5
    pipeline = read(publish(table_of(items / np.linalg.norm(items, axis=1, keepdims=True))))[1].pipeline
    assert pipeline.cache.basis is None
    assert len(pipeline.lists.margins) == 0


def test_an_offset_too_large_for_the_scores_still_leaves_their_order(publish):
    items, queries = vector_set("query_bias", COUNT)
    queries[:, 3] = 1e7
    answers = ask(silvergrace.load(publish(table_of(items), {}), "cpu"), queries)
    assert recall([one["ids"] for one in answers], exact_scores(items, queries), K) > 0.99


def test_a_value_that_the_sample_misses_still_counts(publish, monkeypatch):
    monkeypatch.setattr("silvergrace.publish.index.basis.SAMPLE", 200)
    items, queries = vector_set("query_bias", COUNT)
    items[:, 9], items[77, 9], queries[:, 9] = 0, 1, 2
    answers = ask(silvergrace.load(publish(table_of(items), {}), "cpu"), queries)
    assert {one["ids"][0] for one in answers} == {"77"}
    assert_exact(answers, items, queries)


@pytest.mark.slow
@pytest.mark.parametrize("rescore", [True, False])
def test_upserted_and_edited_items_compete_with_the_published(rescore, published, load, interpreted):
    path, items, queries = published("several", 600, rescore)
    model, queries = load(path), queries[: 2 if interpreted else None]
    added = items[300:].copy()
    added[:, 10:] = items[:300, 10:]
    added[::2, 3] = 0.9995  # where all the published items have 1
    items = np.vstack([items, added])
    model.upsert(table_of(items).slice(600))
    model.upsert([{"item_id": str(row), "bid": 1} for row in range(200)])
    answers = ask(model, queries)
    assert interpreted or {int(id) // 200 for one in answers for id in one["ids"]} >= {0, 1, 3}
    assert_exact(answers, items, queries, *(() if rescore else (0.9, 0.05)))


@pytest.mark.parametrize("kind", ["item_constant", "cone_narrow", "scales_inverse"])
def test_upserts_need_not_be_like_the_published_items(kind, published):
    model, (items, queries) = silvergrace.load(published("even", 600)[0], "cpu"), vector_set(kind, 600)
    model.upsert(table_of(items))
    assert_exact(ask(model, queries), items, queries)


def test_the_scores_of_shards_can_be_merged(publish):
    items, queries = vector_set("several", COUNT)
    files = sorted(publish(table_of(items), FEW_CANDIDATES, shards=2).glob("shard-*.pt"))
    answers = []
    for parts in zip(*(ask(silvergrace.load(file, "cpu"), queries) for file in files)):
        best = sorted((pair for part in parts for pair in zip(part["scores"], part["ids"])), reverse=True)[:K]
        answers.append(dict(zip(("scores", "ids"), zip(*best))))
    assert_exact(answers, items, queries)
    first, second = (read(file)[1].pipeline.cache.basis for file in files)
    assert all(map(torch.equal, first.buffers(), second.buffers()))


def test_explain_gives_dot_products(published):
    path, items, queries = published("several")
    model, exact = silvergrace.load(path, "cpu"), exact_scores(items, queries)[0]
    order, request = np.argsort(-exact), {"vector": queries[0], "k": K}
    model.upsert(table_of(items).take([order[-1]]))
    near = functools.partial(pytest.approx, abs=0.05 * exact.std())
    for at, reason in [(0, "returned"), (2 * K, "ranked_out"), (500, "not_retrieved"), (-1, "not_retrieved")]:
        found = model.explain(request, str(order[at]))
        facts = found["retrievers"]["ann"] if reason == "not_retrieved" else found
        assert (found["reason"], facts["score"]) == (reason, near(exact[order[at]]))
    assert facts["cutoff"] == near(exact[order[3 * K - 1]])


@pytest.fixture(scope="module")
def cone_of_one_sid(publish):
    """A trained model, published again with new items whose vectors lie in a narrow cone. Also those vectors, and the
    earlier model."""
    rng = np.random.default_rng(0)

    def table(embeddings, sids):
        return table_of(embeddings.astype(np.float32)).append_column("sid", pa.array(sids.tolist()))

    seen = table(rng.normal(size=(60, 16)), rng.integers(4, size=(60, 2)))
    seen = seen.set_column(0, "item_id", pa.array([f"seen-{row}" for row in range(60)]))
    model = publish(seen, TINY | {"retrieval": {"items_per_sid": K}}, events=events_for(seen))
    new = table(rng.normal(size=16) + 0.01 * rng.normal(size=(500, 16)), np.zeros((500, 2), int))
    module = read(model)[1]
    codes = module.pipeline.generator.decoder.weights.codes
    placed = embed_items(module.item_encoder, codes, read_items(new, Config()), None, torch.device("cpu"))
    return publish(new, {}, from_model=model), placed.vectors.numpy(), module


def test_the_items_of_a_semantic_id_go_by_their_dot_products(cone_of_one_sid, load, interpreted):
    path, vectors, _ = cone_of_one_sid
    queries = vectors[: 2 if interpreted else 20]
    answers = ask(load(path), queries, mode="generative", rank=False)
    assert recall([one["ids"] for one in answers], exact_scores(vectors, queries), K) >= 0.9


def test_the_ranker_and_the_histories_read_the_vectors_themselves(cone_of_one_sid):
    path, vectors, earlier = cone_of_one_sid
    module = read(path)[1]
    rows = torch.tensor(module.codec.ids.find(list(map(str, range(len(vectors))))))
    assert module.pipeline.cache.basis is not None
    assert abs(module.pipeline.cache(rows).numpy() - vectors).max() < 1e-5
    cache, former = module.pipeline.cache, module.codec.former_ids.read(torch.arange(60))
    before = earlier.pipeline.cache(torch.tensor(earlier.codec.ids.find(former)))
    assert (cache(torch.arange(60) + cache.size()) - before).norm(dim=1).max() < 0.05
