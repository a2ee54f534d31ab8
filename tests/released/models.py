"""What the files of the present format are published from. Between them they hold every kind of layer."""

import functools
import random
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from tests.checkpoints import sid_names, tiny_model, tiny_tokenizer
from tests.custom_modules import Plain

RELEASED_FORMATS = [1, 2]  # a release adds its own, once `make` has recorded the files
RELEASED_SCHEMAS = [1, 2]  # of the state, likewise
NOON, AS_OF = 1772366400, "2026-01-01T00:00:00Z"
CONFIG = {
    "content": {"width": 8},
    "encoder": {"width": 8, "layers": 1, "heads": 1, "max_history": 6},
    "decoder": {"width": 8, "layers": 2, "heads": 1, "feed_forward": 16},
    "training": {"epochs": 3, "learning_rate": 0.01},
    "index": {"lists": 4, "probes": 1, "scanned": 0},
    "retrieval": {"beams": [4, 6, 8], "min_candidates": 8},
}
RULES = ["", "country = 'US'", "age BETWEEN 21 AND 35", "interests = 'café' OR age IS NULL", "NOT country = 'US'"]
REQUESTS = [
    {"history": [], "user": {}},
    {"history": ["sku-4", "unknown", "sku-9"], "user": {"country": ["US"], "age": ["31"]}},
    {"history": ["sku-1"], "user": {"country": ["FR"], "interests": ["café"]}, "time": NOON - 1},
    {"history": ["sku-2"], "user": {"age": ["21"]}, "filter": "price < 20 AND brand != 'b1'", "exclude": ["sku-0"]},
    {"history": ["sku-3"], "user": {"country": ["US"]}, "vector": [float(i % 5 - 2) for i in range(8)]},
    {"history": [], "user": {}, "filter": "price < 0"},
]
PARIS, LYON = [48.8566, 2.3522], [45.764, 4.8357]
AUCTION_RULES = [
    "",
    "DISTANCE(location, 48.86, 2.35) <= 5",
    "DISTANCE(location, 0, 179.99) < 10 OR DISTANCE(location, 45.76, 4.84) > 100",
    "app_version >= '4.10'",
    "city = 'Straße' AND app_version != '5'",
]
AUCTION_REQUESTS = [
    {"k": 100} | request
    for request in [
        {"user": {"location": PARIS, "app_version": "4.9", "city": "STRASSE"}},
        {"user": {"location": LYON, "app_version": "4.10.0"}, "filter": "category = 'SHOES' OR tags = 'golf'"},
        {"user": {"location": [0, -179.99]}, "filter": "DISTANCE(shop, 45.7, 4.8) <= 20", "time": NOON + 60},
        {"user": {"location": PARIS}, "exclude_campaigns": ["0", "3"], "exclude_advertisers": ["acme"]},
        {"candidates": ["sku-0", "sku-1", "sku-15", "unknown"], "filter": "code = '007'"},
        {"fields": ["price", "campaign_id", "category", "code", "tags", "shop", "title", "targeting", "end"]},
    ]
]
UPSERT = {"item_id": "new", "title": "topic1 kind2", "embedding": [1.0, -1.0, 0.5, 0.0] * 2, "price": 1.25}
OWN_SID = "<a_3><b_3><c_3>"  # which an upsert brings to a model with a user's decoder


def artifact_path(version, kind=""):
    return Path(__file__).with_name(f"format-{version}{'-' * bool(kind)}{kind}.pt")


def state_path(version):
    return Path(__file__).with_name(f"state-{version}")


def record_of(path):
    return path.with_suffix(".json")


def files_of(path):
    return sorted(path.glob("shard-*.pt")) if path.is_dir() else [path]


def items():
    rows = [
        {
            "item_id": f"sku-{i}",
            "text": f"topic{i % 4} kind{i % 7} word{i % 11}",
            "targeting": RULES[i % 5],
            "start": "2026-03-01T12:00:00Z" if i % 3 == 0 else None,
            "price": i * 7 % 40 + 0.5,
            "brand": f"b{i % 3}",
        }
        for i in range(48)
    ]
    return pa.Table.from_pylist(rows)


def vector_items():
    vectors = np.random.default_rng(0).normal(size=(len(items()), 8)).round(2)
    return items().append_column("embedding", [vectors.tolist()])


def offset_items():
    """Items whose vectors need a basis, and whose lengths are uneven."""
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(len(items()), 8)) * rng.lognormal(size=(len(items()), 1))
    return items().append_column("embedding", [(vectors + np.eye(8)[0] * 300).round(2).tolist()])


def auction():
    """A model with circles, declared types, lists, points, campaigns and advertisers."""
    rows = [
        row
        | {
            "targeting": AUCTION_RULES[i % 5],
            "end": "2026-03-01T12:00:30Z" if i % 4 == 0 else None,
            "campaign_id": i % 7 or None,
            "advertiser_id": ["acme", "zenith"][i % 2],
            "category": ["Shoes", "shoes", "Hats", None][i % 4],
            "code": ["007", "7"][i % 2],
            "tags": [["golf", "art"], [], ["art"], None][i // 2 % 4],
            "shop": [PARIS, LYON, None][i % 3],
        }
        for i, row in enumerate(vector_items().to_pylist())
    ]
    users = {"location": "number", "app_version": "version", "city": "caseless"}
    config = {"user_attributes": users, "item_attributes": {"category": "caseless", "code": "text"}}
    return {"items": pa.Table.from_pylist(rows), "config": config}


def trained(items, **config):
    rng = random.Random(0)
    events = [
        {"user_id": f"u{user}", "item_id": f"sku-{(user + step) % 4 + 4 * rng.randrange(12)}", "position": step}
        | ({"click": (user + step) % 3 == 0} if "ranker" in config else {})
        for user in range(200)
        for step in range(5)
    ]
    users = [{"user_id": f"u{user}", "country": ["US", "FR"][user % 2], "age": 18 + user % 40} for user in range(200)]
    tables = {"items": items, "events": pa.Table.from_pylist(events), "users": pa.Table.from_pylist(users)}
    return tables | {"config": CONFIG | config}


def compressed(weights, sparsity, **retrieval):
    """A compressed model whose beams hold every Semantic ID, as machines round bfloat16 and so prune differently."""
    decoder = {"width": 16, "layers": 1, "heads": 1, "feed_forward": 16}
    compression = {"weights": weights, "sparsity": sparsity, "recovery_epochs": 0, "max_recall_loss": 1}
    return {"decoder": decoder, "compression": compression, "retrieval": {"beams": [64], **retrieval}}


def int4():
    """A model with embeddings as content, the prefix matcher, a task and a value formula."""
    ranking = {"ranker": {"tasks": ["click"]}, "value": {"formula": "score + click * log(price)"}}
    return trained(vector_items(), **compressed("int4", "2:4", matcher="prefix"), **ranking)


def trending():
    """A model with trend, which a value formula steers too, and with attributes as content."""
    arguments = trained(items(), trend={"half_lives": ["10m"]}, value={"formula": "price * relevance"})
    arguments["config"]["content"] = CONFIG["content"] | {"columns": ["brand", "price"]}
    events = arguments["events"]
    times = [NOON - 10**5 + 60 * row for row in range(len(events))]
    return arguments | {"events": events.drop_columns("position").append_column("timestamp", [times])}


def fp8():
    """A model with no content, hierarchical Semantic IDs, parallel verification, and a user's own ranker."""
    config = compressed("fp8", "none", tree=[16, 0]) | {"sid": {"method": "hierarchical"}}
    return trained(items().drop_columns("text"), **config) | {"ranker": Plain(ranks=True, width=8)}


@functools.cache
def checkpoint(kind):
    """A folder that lasts as long as the process."""
    folder = tempfile.TemporaryDirectory()
    for part in (tiny_model(kind), tiny_tokenizer(sid_names(4))):
        part.save_pretrained(folder.name)
    return folder


def pretrained(kind):
    """A model with a user's decoder beside their vectors."""
    sids = [f"<a_{i % 4}><b_{i // 4 % 4}><c_{i // 16}>" for i in range(len(items()))]
    config = {"prompt": {"text": "the user has seen {history} next"}, "retrieval": {"beams": [64]}}
    return {"items": vector_items().append_column("sid", [sids]), "decoder": checkpoint(kind).name, "config": config}


# The arguments of `build`, by what follows the version in the file's name.
KINDS = {
    "": lambda: trained(items()),
    "int4": int4,
    "fp8": fp8,
    "trending": trending,
    "t5": lambda: pretrained("t5"),
    "qwen3": lambda: pretrained("qwen3"),
    "offset": lambda: {"items": offset_items()},
    "auction": auction,
    "shards": lambda: {"items": vector_items(), "shards": 2},  # and without events
}
FIRST_FORMATS = dict.fromkeys(["offset", "trending", "t5", "qwen3", "auction"], 2)  # of the kinds that some lack
