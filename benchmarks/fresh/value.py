"""Amazon Beauty with each user's last event held out, and then with bids."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import silvergrace
from benchmarks.report import Rows, require
from silvergrace.publish import build
from silvergrace.publish.compare.flow import compare

USERS, K = 1000, 100


def with_bids(data: Path, options: dict[str, Any]) -> Rows:
    """`options` are those of `build`."""
    items, events = (pq.read_table(data / "amazon-beauty" / f"{name}.parquet") for name in ("items", "events"))
    path, device = options["out"], options["device"]
    build(items, events=events, holdout=True, **options)
    arms = compare(path, events, exclude_seen=True, out=path.parent, device=device)["arms"]
    rows = {f"{arm}_recall{k}": figures[f"recall@{k}"] for arm, figures in arms.items() for k in (10, 100)}
    return rows | value_shares(path, items, events, device)


def value_shares(path: Path, items: pa.Table, events: pa.Table, device: torch.device) -> Rows:
    """In each mode, the value of the top K under `bid * relevance`, over what scoring every item gives."""
    random = np.random.default_rng(0)
    items = items.append_column("bid", [random.lognormal(0, 1.5, len(items))])
    ordered = events.sort_by("position").group_by("user_id", use_threads=False).aggregate([("item_id", "list")])
    histories = ordered["item_id_list"].take(random.permutation(len(ordered))[:USERS]).to_pylist()

    def load(**retrieval: int) -> silvergrace.Model:
        config = {"value": {"formula": "bid * relevance"}, "retrieval": retrieval}
        build(items, from_model=path, config=config, out=(out := path.with_name("bids.pt")), device=device)
        return silvergrace.load(out, device)

    def values(model: silvergrace.Model, mode: str) -> np.ndarray:
        responses = model.retrieve({"history": history[:-1], "k": K, "mode": mode} for history in histories)
        return np.array([response.scores.sum() for response in responses])

    best, model = values(load(min_candidates=len(items)), "ann"), load()
    shares = {f"{mode}_value": values(model, mode) / best for mode in ("hybrid", "ann", "generative")}
    require(all(share.max() < 1.001 for share in shares.values()), "no mode finds more value than scoring every item")
    return {name: float(share.mean()) for name, share in shares.items()}
