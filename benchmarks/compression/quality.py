"""What each way of compressing the decoder costs in recall, on held-out events, through the pipeline that serves."""

import dataclasses
import functools
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from benchmarks.report import Rows, require
from benchmarks.workloads.ads import as_items
from silvergrace.catalog.columns import Items
from silvergrace.config import CompressionConfig, Config
from silvergrace.indexing.eligibility import compile_rules
from silvergrace.machine.devices import choose_backend
from silvergrace.publish.clustering.sids import encode_sids, fit_sids
from silvergrace.publish.compare.arms import SERVED, K
from silvergrace.publish.compare.cases import CaseBuilder, choose_users, sample_users
from silvergrace.publish.compression.stage import compress, resident_bytes
from silvergrace.publish.config_file import load_config
from silvergrace.publish.index.retriever import build_retriever
from silvergrace.publish.tables import read_events, read_items
from silvergrace.publish.tables.columns import Events
from silvergrace.publish.training.checkpoint import Checkpoint
from silvergrace.publish.training.distillation import fit_decoder
from silvergrace.publish.training.flow import train
from silvergrace.publish.training.loop import RunOptions
from silvergrace.publish.training.metrics import find_ranks, user_scores
from silvergrace.publish.training.trained import TrainedModel
from silvergrace.request.parsing import parse_request
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.runtime.encoding.requests import RequestEncoding
from silvergrace.runtime.executor import Executor

log = logging.getLogger("silvergrace")

Sections = dict[str, dict[str, Any]]

ARMS = ("generative_unranked", "generative")
SETTINGS: dict[str, Sections] = {  # each is laid over the uncompressed model's config, and counts in `recall_kept`
    "fp8": {"compression": {"weights": "fp8"}},
    "int4": {"compression": {"weights": "int4"}},
    "int4_2_4": {"compression": {"weights": "int4", "sparsity": "2:4"}},
    "int4_adaptive": {"compression": {"weights": "int4", "sparsity": "adaptive"}},
    "plain_2_4": {"compression": {"sparsity": "2:4"}},
}
VERIFIED = 1024  # the most items that parallel verification takes
_COMMON: Sections = {"retrieval": {"precision": "bfloat16"}, "compression": {"max_recall_loss": 1}}
_SMALL: Sections = {
    "sid": {"codes": 10},
    "encoder": {"width": 16, "layers": 1, "heads": 1},
    "decoder": {"width": 16, "layers": 1, "heads": 1, "feed_forward": 32},
    "training": {"learning_rate": 0.02, "input_dropout": 0.1, "dropout": 0.1},
    "retrieval": {"beams": [10]},
}


def measure(data: Path, small: bool, device: torch.device) -> Rows:
    """Trains once, and measures each setting. `data` holds items.parquet and events.parquet, unless `small`."""
    base = [_SMALL, _COMMON] if small else [_COMMON]
    config, options = _merged(*base), RunOptions(2 if small else None, holdout=True, seed=0, device=device)
    tables = _generated() if small else (data / "items.parquet", data / "events.parquet")
    items = read_items(tables[0], config)
    events = read_events(tables[1], items, config)
    trained = train(items, events, None, config, options, Checkpoint())
    replay = _Replay(items, events, config, device)
    plain = replay.figures(trained, config)
    require(min(plain[f"{arm}_recall"] for arm in ARMS) > 10 / len(items.ids), "the decoder beats a blind guess")

    @functools.cache
    def compressed(compression: CompressionConfig) -> TrainedModel:
        settings = dataclasses.replace(config, compression=compression)
        return compress(trained, settings, options)[0] if compression.compresses else trained

    figures = {"uncompressed": plain}
    for name, sections in SETTINGS.items():
        settings = _merged(*base, sections)
        figures[name] = replay.figures(compressed(settings.compression), settings)
    figures["narrowed"] = replay.figures(trained, config, narrowed=True)
    figures["narrowed_tree"] = replay.figures(
        trained, _merged(*base, {"retrieval": {"tree": [VERIFIED, 0]}}), narrowed=True
    )
    pairs = dict.fromkeys(SETTINGS, "uncompressed") | {"narrowed_tree": "narrowed"}
    kept = min(
        figures[one][f"{arm}_recall"] / figures[other][f"{arm}_recall"] for one, other in pairs.items() for arm in ARMS
    )
    require(kept > 0.5, f"every setting keeps most of the recall ({kept:.3f})")
    settings = _merged(*base, {"sid": {"method": "hierarchical"}})
    figures["hierarchical"] = replay.figures(_with_other_sids(trained, settings, options), settings)
    rows = {f"{name}_{row}": value for name, one in figures.items() for row, value in one.items()}
    return {"recall_kept": kept, **rows}


class _Replay:
    """Each user's last events, with seen items excluded, as `compare` replays them, but without writing a file.

    A `narrowed` request is held to a part of the catalog that has its target, and is small enough to be verified.
    """

    def __init__(self, items: Items, events: Events, config: Config, device: torch.device) -> None:
        count = len(items.ids)
        self.parts = np.arange(count, dtype=np.int32) % math.ceil(count / VERIFIED)
        columns = as_items({"part": self.parts}, items.start, items.end).attributes
        self.items = dataclasses.replace(items, attributes=items.attributes | columns)
        self.rules, self.device = compile_rules(items, config), device
        known = np.arange(count + len(events.former_ids)) < count
        users = sample_users(choose_users(np.ones(len(events.user_ids), bool), events, known, False))
        self.cases = CaseBuilder(events, items.ids, None, True, "2026-01-01").last_events(users, known, False)
        self._encoded: dict[
            tuple[str, bool, bytes], list[PackedRequest]
        ] = {}  # by the requests, and the order of the rows

    def figures(self, trained: TrainedModel, config: Config, narrowed: bool = False) -> Rows:
        built = build_retriever(self.items, self.rules, trained, config, 0, self.device)
        executor = Executor(built.module, self.device, choose_backend("auto", self.device))
        generator, order = built.module.pipeline.generator, built.order.numpy()
        assert generator is not None
        rows: Rows = {"decoder_bytes": resident_bytes(generator.decoder)}
        for arm in ARMS:
            if (key := (arm, narrowed, order.tobytes())) not in self._encoded:
                encode, fields = RequestEncoding(built.module.codec).encode, SERVED[arm] | {"k": K}
                parts = (
                    dict(zip(self.cases.owners.tolist(), self.parts[self.cases.targets].tolist())) if narrowed else {}
                )
                self._encoded[key] = [
                    encode(parse_request(request | fields | ({"filter": f"part = {parts[at]}"} if at in parts else {})))
                    for at, request in enumerate(self.cases.requests)
                ]
            found = np.full((len(self.cases), 10), -1)
            for best, hits in zip(found, executor.run(self._encoded[key])):
                best[: len(hits.rows)] = order[hits.rows[:10]]
            ranks = find_ranks(found, self.cases.owners, self.cases.targets)
            rows[f"{arm}_recall"] = float(user_scores(ranks, (10,))["recall@10"].mean())
        log.info("%s, %s: %s", config.compression, config.retrieval, rows)
        return rows


def _with_other_sids(trained: TrainedModel, config: Config, options: RunOptions) -> TrainedModel:
    """The model with other SIDs and a decoder for them. The item encoder's old codebooks are never read."""
    assert trained.distillation is not None
    data, count = trained.distillation.to(options.device), len(trained.vectors)
    vectors, random = data.teacher.vectors, np.random.default_rng(0)
    sids, codes, _ = encode_sids(vectors, config.sid, *fit_sids(vectors[:count], config.sid, 0))
    data, epochs = data._replace(sids=sids.to(options.device)), options.capped(config.decoder.epochs)
    with options.seeded():
        decoder, _ = fit_decoder(data, codes, config, epochs, random, Checkpoint())
    return dataclasses.replace(trained.with_layers(decoder=decoder.cpu().requires_grad_(False)), sids=sids[:count])


def _merged(*layers: Sections) -> Config:
    merged: Sections = {}
    for layer in layers:
        merged |= {name: merged.get(name, {}) | section for name, section in layer.items()}
    return load_config(merged)


def _generated(items: int = 200, topics: int = 10, users: int = 120, length: int = 12) -> tuple[pa.Table, pa.Table]:
    """A small catalog, and a log in which each user keeps to one topic."""
    ids, rows = np.arange(items), np.arange(users * length)
    chosen = rows // length % topics + topics * np.random.default_rng(0).integers(items // topics, size=len(rows))
    catalog = pa.table({"item_id": ids, "text": [f"topic{item % topics} word{item % 7}" for item in ids]})
    return catalog, pa.table({"user_id": rows // length, "item_id": chosen, "position": rows})
