"""The suite's two models and their requests. They differ only in their ids, so one publish makes both."""

import uuid
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from benchmarks.http.load import SERIAL
from benchmarks.system import catalog
from benchmarks.system.processes import time_publish
from benchmarks.workloads.ads import Request, generate_requests
from silvergrace import artifact
from silvergrace.indexing.strings import string_table, strings_of
from silvergrace.layers.retriever import Retriever

_SCATTER = 0x9E3779B97F4A7C15  # odd, so distinct numbers stay distinct
_UUID_LENGTH = 36


def publish(size: catalog.Size, folder: Path, path: Path, device: torch.device) -> list[Request]:
    """Publishes the `system` suite's model, and returns its requests, whose filters each gain a test of `SERIAL`."""
    seed, items = folder / "seed.pt", folder / "items"
    catalog.publish_seed(size, seed, device)
    torch.manual_seed(0)
    generated = catalog.generate_catalog(size.ads, device)
    catalog.write_parquet(generated, items)
    torch.cuda.empty_cache()
    path.parent.mkdir(parents=True)
    time_publish(items, seed, size.config(), path, device)
    requests = generate_requests(generated.ads, size.requests, size.events, size.k)
    return [one | {"filter": one["filter"] and f"{one['filter']} AND f NOT IN ({SERIAL})"} for one in requests]


def with_uuids(original: Path, path: Path, requests: list[Request]) -> list[Request]:
    """Writes the model again with a UUID for each id, and returns the same requests for it."""
    manifest, module = artifact.read(str(original))
    codec = cast(Retriever, module).codec
    codec.ids = string_table(_uuids(pc.cast(strings_of(codec.ids), pa.uint64()).to_numpy()))
    path.parent.mkdir(parents=True)
    artifact.write(module, manifest, path, lambda _: None)
    return [one | {name: long_ids(one[name]) for name in ("history", "exclude")} for one in requests]


def long_ids(ids: list[str]) -> list[str]:
    """The UUID that stands for each id."""
    return _uuids(np.array(ids, str).astype(np.uint64)).to_pylist()


def _uuids(numbers: np.ndarray) -> pa.Array:
    first = (numbers + np.uint64(1)) * np.uint64(_SCATTER)
    digits = np.frombuffer(np.stack([first, first * np.uint64(_SCATTER)], 1).tobytes().hex().encode(), np.uint8)
    text = np.full((len(numbers), _UUID_LENGTH), ord("-"), np.uint8)
    text[:, [at for at, mark in enumerate(str(uuid.UUID(int=0))) if mark != "-"]] = digits.reshape(-1, 32)
    offsets = np.arange(len(numbers) + 1) * _UUID_LENGTH
    return pa.LargeStringArray.from_buffers(len(numbers), pa.py_buffer(offsets), pa.py_buffer(text))
