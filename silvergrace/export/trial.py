"""Checks a compiled package against the eager pipeline before it is put in place."""

import random
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from silvergrace.export.codec import PackageCodec
from silvergrace.layers.codec.batch import Batch, Found, Stages
from silvergrace.layers.codec.requests import Encoded
from silvergrace.layers.pipeline import Pipeline, candidates_of, constraints_of

_FILTER = "(`{}` NOT IN (1, 2) AND `{}` IS NOT NULL) OR (`{}` > 3 AND `{}` != 5)"


def sample_requests(codec: PackageCodec, count: int) -> list[Encoded]:
    """Requests whose users have random values among those that rules name. Some have a filter, or candidates."""
    rng, inner, named = random.Random(0), codec.codec, codec.codec.constraints.values
    rows, values = range(inner.ids.size()), range(named.table.size() - len(named.aliases))
    compiler = inner.constraints.compiler
    columns = [name.replace("`", "``") for name in compiler.names if compiler.kinds.get(name, "number") == "number"]
    mode = "ann" if not codec.decode else "hybrid" if codec.search else "generative"
    requests = []
    for turn in range(count):
        rule = _FILTER.format(*rng.choices(columns, k=4)) if columns and turn % 2 else None
        vector = None if inner.features is not None else [rng.gauss() for _ in range(inner.width)]
        request = codec.encode([], {}, rng.randint(1, codec.k), mode, time.time(), rule, None, vector)
        history, held = rng.choices(rows, k=min(inner.max_history, 5)), rng.sample(values, min(len(values), 20))
        listed = rng.sample(rows, min(len(rows), 50)) if turn % 4 == 2 else []
        requests.append(request._replace(history=history, values=held, has_candidates=bool(listed), candidates=listed))
    return requests


def try_package(model: Callable[..., Sequence[Tensor]], pipeline: Pipeline, stages: Stages, batch: Batch) -> None:
    """Asserts that a package answers as the pipeline does, with each request excluding its best item."""
    batch = batch._replace(exclude=pipeline(batch, stages).rows[:, :1].int())
    found, expected = Found(*model(*batch)), pipeline(batch, stages)
    constraints, held = constraints_of(batch), found.rows.clamp(min=0)
    only = candidates_of(batch, stages.candidates)
    bitmap = pipeline.eligibility(pipeline.targeting(constraints), constraints, batch.exclude, only)
    eligible = (bitmap.gather(1, held >> 5) >> (held & 31)) & 1
    assert not ((found.rows >= 0) & (eligible == 0)).any(), "the package returns an item that is not eligible"
    # Not all: a beam in bfloat16 may round an item over its edge.
    filled = (found.rows >= 0) | (expected.rows >= 0)
    close = torch.isclose(found.scores, expected.scores, 0.02, 0.02) & filled
    assert close.sum() >= 0.9 * filled.sum(), "the package's scores are not the model's"
    shared = sum(int(torch.isin(one[one >= 0], other).sum()) for one, other in zip(found.rows, expected.rows))
    assert shared >= 0.5 * filled.sum(), "the package's items are not the model's"
