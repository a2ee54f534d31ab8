"""What a refreshed model keeps of its log, in its file and in its manifest."""

from typing import Any

import torch
from torch import Tensor

from silvergrace.catalog.columns import Items
from silvergrace.layers.items.log_record import LogRecord
from silvergrace.publish.reindex.new_events import NewEvents
from silvergrace.publish.training.provenance import counted_until, describe_log, horizon
from silvergrace.publish.training.trained import TrainedLayers


def record_after(earlier: TrainedLayers, given: NewEvents, source: Tensor, trains: bool) -> LogRecord | None:
    """What the next refresh needs. One that only counts keeps what the last training left, by today's entries."""
    if given.after is None:
        return None
    if trains or not given.timed:
        return LogRecord(given.after)
    left, trend = earlier.record, earlier.trend
    if left is None or left.trained is None:
        left = LogRecord(given.after, given.before, *(() if trend is None else (trend.counts, trend.end)))
    counts = left.trend_counts if trend is None else torch.where(source > 0, left.trend_counts[:, source], -1)
    return LogRecord(given.after, left.trained, counts, left.trend_end)


def log_after(earlier: dict[str, Any], given: NewEvents, items: Items) -> dict[str, Any]:
    """The description of all that the model has learned from. Its digest is of the new events alone."""
    if not given.uncounted().any():
        return earlier
    described = describe_log(given.events.keep(given.uncounted()), items.ids, holdout=False)
    if earlier["latest"] is None:
        return described | {"events": max(earlier["events"], described["events"])}
    before, until = (counted_until(one) or 0.0 for one in (earlier, described))
    times = {
        "latest": max(earlier["latest"], described["latest"]),
        "until": until if before > horizon() >= until else max(before, until),
    }
    return described | times | {"events": earlier["events"] + described["events"]}
