"""Publishes the artifact of the current format and records its answers: `python -m tests.released.make`.

The files of a format that has been released are never made again.
"""

import json
import random
from pathlib import Path

import pyarrow as pa

import silvergrace
from silvergrace.artifact.archive import FORMAT_VERSION

NOON = 1772366400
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


def main():
    rng = random.Random(0)
    events = [
        {"user_id": f"u{user}", "item_id": f"sku-{(user + step) % 4 + 4 * rng.randrange(12)}", "position": step}
        for user in range(200)
        for step in range(5)
    ]
    users = [{"user_id": f"u{user}", "country": ["US", "FR"][user % 2], "age": 18 + user % 40} for user in range(200)]
    path = Path(__file__).with_name(f"format-{FORMAT_VERSION}.pt")
    tables = {"events": pa.Table.from_pylist(events), "users": pa.Table.from_pylist(users)}
    manifest = silvergrace.publish.build(items(), out=path, config=CONFIG, device="cpu", **tables)
    requests = [{"k": 4, "mode": mode, "time": NOON} | request for request in REQUESTS for mode in manifest["modes"]]
    responses = silvergrace.load(path, "cpu").retrieve(requests)
    lines = [json.dumps({"request": one, "response": other.to_dict()}) for one, other in zip(requests, responses)]
    path.with_suffix(".json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
