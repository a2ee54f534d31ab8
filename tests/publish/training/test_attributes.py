"""`content.columns`: attributes as content, from the vectors to upserts and later publishes."""

import random

import numpy as np
import pyarrow as pa
import pytest
import torch
from scipy import sparse

import silvergrace
from silvergrace import InputError
from silvergrace.indexing.embedding.content import content_vectors
from silvergrace.indexing.embedding.items import embed_items
from silvergrace.publish.config_file import load_config
from silvergrace.publish.reindex.folding import Edited
from silvergrace.publish.tables import read_items
from silvergrace.publish.training.content import fit_content
from tests.editing import Recorded, Redated
from tests.histories import CPU

KINDS, OLD, NEW = 8, 160, 32
COLUMNS = ["Kind", "tags", "sale", "price"]
SMALL = {
    "encoder": {"width": 16, "layers": 1, "heads": 1, "max_history": 4},
    "decoder": {"width": 8, "layers": 1, "heads": 1, "feed_forward": 8, "epochs": 1},
    "training": {"epochs": 6, "learning_rate": 0.01},
    "ranker": {"epochs": 0},
    "sid": {"codes": 8},
    "index": {"lists": 1},
}
QUERY = np.random.default_rng(0).normal(size=16).tolist()


def ad(number, **changes):
    """Users keep to one kind of ad and one side of a price. The other columns say nothing."""
    rng = random.Random(number)
    price = round(rng.uniform(1, 9) * 100 ** (number // KINDS % 2), 2)
    noise = {"tags": rng.sample("abcdef", rng.randrange(3)), "sale": rng.choice([True, False, None])}
    return {"item_id": f"ad-{number}", "kind": f"k{number % KINDS}", "price": price, **noise} | changes


def ads(count, **changes):
    return [ad(number, **changes) for number in range(count)]


def log_of(users):
    rng = random.Random(users)
    rows = [
        {"user_id": user, "item_id": f"ad-{number}", "position": step}
        for user in range(users)
        for step, number in enumerate(rng.sample(range(user % (2 * KINDS), OLD, 2 * KINDS), 4))
    ]
    return pa.Table.from_pylist(rows)


def table(rows):
    return pa.Table.from_pylist(rows)


def fitted(rows, columns, types=(), **content):
    items, config = read_items(table(rows)), load_config({"content": {"columns": columns, **content}})
    space = fit_content(items, sparse.csr_array(np.ones((len(rows), 1), np.float32)), config.content, 0, dict(types))
    return lambda rows: content_vectors(space, read_items(table(rows)), CPU)


@pytest.mark.parametrize("width", [128, 24], ids=["a dimension each", "shared dimensions"])
def test_each_kind_of_column_brings_like_items_together(width):
    rows = [row | {"embedding": [1, 0], "lot": None} for row in ads(OLD)]
    rows[0] |= {"price": 1e300, "kind": "rare"}
    encode, blank = fitted(rows, COLUMNS, width=width), dict.fromkeys(["kind", "tags", "sale", "price"])

    def vectors(column, *cells):
        return encode([rows[row] | blank | {column: cell} for row, cell in enumerate(cells)])

    for column, cell, near, far in [
        ("kind", "k1", "k1", "k2"),
        ("tags", ["a", "b"], ["b", "b", "unseen"], ["c", "d"]),
        ("sale", False, False, True),
        ("price", 2.0, 2.1, 8.0),  # the long tail and the absurd price leave the cheap ones apart
        ("price", 1e9, 1e300, 200.0),
    ]:
        one, alike, other = vectors(column, cell, near, far)
        assert one @ alike > 0.1 + one @ other, column
    for vector in vectors("kind", None, "unseen", "rare"):  # the embedding is left alone
        assert vector.tolist() == [1] + [0] * (len(vector) - 1)
    with pytest.raises(InputError, match="no column 'kind', but the model was trained on it"):
        encode([{"item_id": "a", "embedding": [1, 0]}])


@pytest.mark.parametrize(
    ("kind", "held", "asked"),
    [
        ("caseless", ["Nike", "NIKE", "Puma", "puma"], ["nike", "nIKE", "PUMA"]),
        ("version", ["4.10", "4.10.0", "4.1", "v4.1"], ["4.10", "v4.10", "4.1"]),
    ],
)
def test_every_spelling_of_a_value_reads_alike(kind, held, asked):
    def rows(cells):
        return [{"item_id": str(at), "embedding": [1, 0], "label": cell} for at, cell in enumerate(cells)]

    one, alike, other = fitted(rows(held), ["label"], {"label": kind})(rows(asked))
    assert one.tolist() == alike.tolist()
    assert one @ other == pytest.approx(0.5)  # as only their embeddings are alike


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["kinds"], "has no column 'kinds'. Did you mean 'kind'"),
        (["kind", "KIND"], "each once"),
        (["title"], "title is not one"),
        (["empty"], "'empty' .* has no value that two items share"),
        (["url"], "'url' .* has no value that two items share"),
        (["shop"], "'shop' .* is the same in every row"),
    ],
)
def test_a_column_that_cannot_help_is_refused(columns, message):
    with pytest.raises(InputError, match=message):
        fitted([row | {"empty": None, "url": f"/{row['item_id']}", "shop": 7} for row in ads(20)], columns)


def scores(model):
    """Every item's dot product with one query, which stands for its vector."""
    (response,) = model.retrieve([{"vector": QUERY, "mode": "ann", "rank": False, "k": 1000}])
    return dict(zip(response.ids, response.scores.tolist()))


def replayed(recorded, path=None):
    return scores(silvergrace.Model(recorded.engine(path)))


def encoded(recorded, rows):
    """The `scores` that a publish would give those rows."""
    module = recorded._default.module
    codes = module.pipeline.generator.decoder.weights.codes
    vectors = embed_items(module.item_encoder, codes, read_items(table(rows)), None, CPU).vectors
    return dict(zip((row["item_id"] for row in rows), (vectors @ torch.tensor(QUERY)).tolist()))


def recall_of_new(model):
    """How often a new ad is among the two best new ones for the users who keep to its like, of which there are two."""
    groups = range(2 * KINDS)
    old = [f"ad-{number}" for number in range(OLD)]
    responses = model.retrieve({"history": old[group :: 2 * KINDS][:3], "exclude": old, "k": 2} for group in groups)
    return np.mean([int(id[3:]) % (2 * KINDS) == group for group, one in enumerate(responses) for id in one.ids])


@pytest.mark.slow
def test_new_items_are_found_by_their_attributes_and_follow_them_in_a_catalog_without_text(publish):
    rows, events = ads(OLD + NEW), log_of(480)
    plain = silvergrace.load(publish(table(rows), SMALL, events=events), "cpu")
    path = publish(table(rows[:OLD]), SMALL | {"content": {"columns": COLUMNS}}, events=events)
    model, recorded = silvergrace.load(path, "cpu"), Recorded(path)
    before, edits = scores(model), [{"item_id": "ad-1", "kind": "k5"}, {"item_id": "ad-2", "price": 700.5}]
    for one in (model, recorded):
        one.upsert([row | {"kind": "k0"} for row in rows[OLD:]])
        one.upsert([{"item_id": row["item_id"], "kind": row["kind"]} for row in rows[OLD:]])
    assert recall_of_new(model) > 0.5 > 0.15 > recall_of_new(plain)
    for edit in edits:
        model.upsert([edit])
        recorded.upsert([edit])
        assert abs(scores(model)[edit["item_id"]] - before[edit["item_id"]]) > 0.02
    served = pytest.approx(scores(model), abs=5e-3)
    assert replayed(recorded) == served
    folder = publish(Edited(table(rows[:OLD]), recorded.edits()), {}, from_model=path, shards=2)
    shards = [scores(silvergrace.load(file, "cpu")) for file in sorted(folder.glob("*.pt"))]
    assert shards[0] | shards[1] == served
    refreshed = publish(table(rows), {}, from_model=path, events=log_of(64), epochs=1)
    assert recall_of_new(silvergrace.load(refreshed, "cpu")) > 0.5


@pytest.mark.slow
def test_with_text_an_item_is_encoded_with_the_attributes_that_it_has_when_it_is_given_content(publish):
    rows = ads(OLD, title="red shoes")
    path = publish(table(rows), SMALL | {"content": {"columns": COLUMNS}}, events=log_of(64), epochs=1)
    model, recorded = silvergrace.load(path, "cpu"), Recorded(path)
    new, shoes = ad(OLD, title="shoes"), {"title": "red shoes"}
    for edit, expected in [
        (new, new),
        ({"item_id": new["item_id"], "kind": "k3", "price": 400.5}, new),
        ({"item_id": new["item_id"], "title": "shoes"}, new | {"kind": "k3", "price": 400.5}),
        ({"item_id": "ad-1", "kind": "k4"}, rows[1]),
        ({"item_id": "ad-1"} | shoes, rows[1] | {"kind": "k4"}),  # the title that it was published with
        ({"item_id": "ad-1", "kind": "k6"}, rows[1] | {"kind": "k4"}),
        ({"item_id": "ad-2", "kind": None} | shoes, rows[2] | {"kind": None}),
    ]:
        model.upsert([edit])
        recorded.upsert([edit])
        ((item_id, score),) = encoded(recorded, [expected]).items()
        assert scores(model)[item_id] == pytest.approx(score, abs=5e-3), edit
    assert replayed(recorded) == pytest.approx(scores(model), abs=5e-3)
    later = replayed(recorded, Redated(path, recorded.edits().read_at))  # of a table that knows of no edit
    assert all(later[id] == pytest.approx(scores(model)[id], abs=5e-3) for id in ("ad-2", new["item_id"]))
