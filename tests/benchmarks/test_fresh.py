from datetime import UTC, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from benchmarks import fresh
from benchmarks.fresh import bids
from benchmarks.fresh.by_date import SPLITS
from tests.histories import topic_texts


@pytest.mark.slow
def test_the_suite_on_made_up_data_in_which_items_come_and_go(tmp_path):
    random, count, items = np.random.default_rng(0), 4000, 120
    cut = SPLITS["globo"].cut.replace(tzinfo=UTC)
    tables = {
        "items": {"item_id": range(items), "text": topic_texts(items, 6)},
        "users": {"user_id": range(1000), "region": random.integers(3, size=1000)},
        "events": {
            "user_id": random.integers(1000, size=count),
            "item_id": (np.arange(count) * items // count - random.geometric(0.1, count) + 1).clip(min=0),
            "timestamp": [cut + timedelta(minutes=row - count + 60) for row in range(count)],
            "position": range(count),
        },
    }
    for folder in ("globo", "amazon-beauty"):
        (tmp_path / folder).mkdir()
        for name, columns in tables.items():
            pq.write_table(pa.table(columns), tmp_path / folder / f"{name}.parquet")
    rows = fresh.run(tmp_path, ["globo", "beauty"], [0], 1, torch.device("cpu"))
    assert min(rows[f"globo_{arm}_recall10"] for arm in ("hybrid", "refreshed", "trending", "covisitation")) > 0.25
    assert rows["globo_exact_recall10"] == pytest.approx(rows["globo_ann_unranked_recall10"], abs=0.02)
    assert rows["globo_popularity_recall10"] < 0.1
    assert rows["globo_candidates_recall256"] >= rows["globo_hybrid_recall100"]
    assert rows["beauty_ann_value"] == pytest.approx(1)  # as all so few items are candidates


@pytest.mark.slow
def test_the_small_bids_pass_their_checks_and_give_their_rows():
    rows = bids.run(True, torch.device("cpu"))
    assert min(rows[name] for name in ("boosts_x", "bids_first_s", "bids_s")) > 0
