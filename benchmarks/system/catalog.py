"""The ads as a user would bring them, in Parquet, and the small artifact whose weights they are published with."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import Tensor

from benchmarks.decoder import shapes
from benchmarks.workloads.ads import ATTRIBUTES, CODES, Ads, generate_ads
from benchmarks.workloads.vectors import generate_vectors
from silvergrace.machine.parallel import in_threads
from silvergrace.publish import build

_PART = 250_000  # ads in a Parquet file
_RULES_AT_ONCE = 50_000
_THREADS = 16


class Size(NamedTuple):
    """The sizes of one run."""

    ads: int
    decoder: shapes.Shape
    events: int
    k: int
    batch: int
    ann_batches: tuple[int, ...]
    turns: int
    precision: str

    @property
    def requests(self) -> int:
        return 4 * max(self.ann_batches)

    def config(self) -> dict[str, Any]:
        decoder = {name: getattr(self.decoder, name) for name in ("width", "heads", "layers", "feed_forward")}
        retrieval = {"beams": list(self.decoder.beams), "precision": self.precision}
        return {"encoder": {"layers": 2, "max_history": self.events}, "decoder": decoder, "retrieval": retrieval}


FULL = Size(10_000_000, shapes.SMALL, 128, 1024, 16, (32, 128, 512), 40, "bfloat16")
SMALL = Size(8000, shapes.TINY, 8, 16, 4, (2, 4), 2, "float32")


class Catalog(NamedTuple):
    """The generated ads, with their content."""

    ads: Ads
    embedding: Tensor  # float16 [N, WIDTH]: the item tower's content


def kept_files(size: Size, keep: Path) -> tuple[Path, Path]:
    """Where the published model and its requests lie in a folder that outlasts a run."""
    return keep / f"ads-{size.ads}.pt", keep / f"requests-{size.ads}.json"


def generate_catalog(count: int, device: torch.device, vector_seed: int = 0) -> Catalog:
    """Generates the ads from torch's seed, and their content from `vector_seed`."""
    return Catalog(generate_ads(count, "".join(ATTRIBUTES), device), generate_vectors(count, device, vector_seed))


def write_parquet(catalog: Catalog, folder: Path, more: pa.Array | None = None) -> None:
    """A folder of parts, as Spark writes one. Every ad has its rule's text, and a float32 embedding.

    `more` has a further test for each ad, or null.
    """
    ads = catalog.ads

    def some_texts(numbers: Tensor) -> pa.Array:
        return ads.rules.take(numbers).texts().cast(pa.large_string())

    numbers = torch.arange(ads.rules.size, device=ads.sids.device).split(_RULES_AT_ONCE)
    texts = pa.concat_arrays(list(in_threads(some_texts, numbers, _THREADS)))

    def write_part(first: int) -> None:
        rows = slice(first, first + _PART)
        rules = texts.take(ads.rule_of[rows])
        if more is not None:
            rules = pc.binary_join_element_wise(rules, more[rows], pa.scalar(" AND ", rules.type), null_handling="skip")
        columns = {
            "item_id": pa.array(np.arange(first, first + len(ads.rule_of[rows]))).cast(pa.string()),
            "embedding": _lists(catalog.embedding[rows].float()),
            "sid": _lists(ads.sids[rows].int()),
            "targeting": rules,
            "start": ads.start[rows].astype("datetime64[s]"),
            "end": ads.end[rows].astype("datetime64[s]"),
            **{name: cells[rows] for name, cells in ads.attributes.items()},
        }
        pq.write_table(pa.table(columns), folder / f"part-{first // _PART}.parquet", use_dictionary=list(ATTRIBUTES))

    folder.mkdir()
    list(in_threads(write_part, range(0, len(ads.rule_of), _PART), _THREADS))


def publish_seed(size: Size, path: Path, device: torch.device, trend: bool = False) -> None:
    """One epoch on random events: enough for weights of the right shapes, which know every code and none of the ads."""
    count, users, events = max(CODES), 256 if trend else 16, 8  # a trend takes more events
    ids = pa.array([f"seed-{index}" for index in range(count)])
    sids = torch.arange(count)[:, None] % torch.tensor(CODES)
    items = pa.table(
        {"item_id": ids, "embedding": _lists(generate_vectors(count, device).float()), "sid": _lists(sids)}
    )
    clicks = {
        "user_id": np.arange(users).repeat(events),
        "item_id": ids.take(np.random.default_rng(0).integers(count, size=users * events)),
        "position": np.arange(users * events),
    }
    config = size.config() | {"retrieval": {"beams": [8]}}
    if trend:
        clicks["timestamp"] = np.datetime64("2026-01-01", "s") + 60 * clicks["position"]
        config["trend"] = {"half_lives": ["20m", "4h"]}
    build(items, events=pa.table(clicks), config=config, epochs=1, out=path, device=device)


def _lists(matrix: Tensor) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(matrix.flatten().cpu().numpy(), matrix.size(1))
