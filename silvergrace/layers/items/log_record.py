"""What a model keeps of its log, so that a refresh can tell new rows from old. It names no user."""

import torch
from torch import Tensor, nn

from silvergrace.layers.dataclass_layer import dataclass_layer


@dataclass_layer
class Tally(nn.Module):
    """How many rows each cell has had, from the time `since` on. A cell is a hash of an item in a slot of time."""

    since: float  # Unix seconds. All earlier rows pass for old.
    until: float  # the latest row's
    cells: Tensor  # int64, ascending
    counts: Tensor  # int32


@dataclass_layer
class LogRecord(nn.Module):
    """The rows that were counted. Once `--epochs 0` has added to them, the rest is as the last training left it."""

    counted: Tally
    trained: Tally | None = None
    trend_counts: Tensor = torch.zeros(0, 0)  # [half-lives, entries], and -1 for an entry that came later
    trend_end: float = 0.0
