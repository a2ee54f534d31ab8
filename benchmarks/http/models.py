"""The suite's two models and their requests. They differ only in their ids, so one publish makes both."""

import json
import tempfile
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


def published(size: catalog.Size, keep: Path, device: torch.device) -> tuple[Path, list[Request]]:
    """The `system` suite's model, which is published unless `keep` has it, and its requests.

    Their filters each gain a test of `SERIAL`.
    """
    path, listed = catalog.kept_files(size, keep)
    if not (path.exists() and listed.exists()):
        with tempfile.TemporaryDirectory(prefix="silvergrace-") as folder:
            seed, items = Path(folder, "seed.pt"), Path(folder, "items")
            catalog.publish_seed(size, seed, device)
            torch.manual_seed(0)
            generated = catalog.generate_catalog(size.ads, device)
            catalog.write_parquet(generated, items)
            torch.cuda.empty_cache()
            time_publish(items, seed, size.config(), path, device)
        listed.write_text(json.dumps(generate_requests(generated.ads, size.requests, size.events, size.k)))
    requests = json.loads(listed.read_text())
    return path, [one | {"filter": one["filter"] and f"{one['filter']} AND f NOT IN ({SERIAL})"} for one in requests]


def write_uuids(original: Path) -> Path:
    """The same model with a UUID for each id, which is written beside it unless that has been done."""
    path = original.with_suffix(".uuids.pt")
    if not path.exists() or path.stat().st_mtime < original.stat().st_mtime:
        manifest, module = artifact.read(str(original))
        codec = cast(Retriever, module).codec
        codec.ids = string_table(_uuids(pc.cast(strings_of(codec.ids), pa.uint64()).to_numpy()))
        artifact.write(module, manifest, path, lambda _: None)
    return path


def add_to_store(store: Path, name: str, path: Path) -> None:
    (store / name).mkdir(parents=True)
    (store / name / "1.pt").hardlink_to(path)


def with_uuids(requests: list[Request]) -> list[Request]:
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
