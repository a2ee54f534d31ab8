"""The `fresh` suite: quality by date, the share of the best value that is retrieved, and what bids cost.

The data's folder is laid out as docs/contributing.md says. Quality rows are means over the seeds.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.fresh import bids
from benchmarks.fresh.by_date import SPLITS, by_date
from benchmarks.fresh.value import with_bids
from benchmarks.report import Rows, gathered


def run(data: Path, sets: list[str], seeds: list[int], epochs: int | None, device: torch.device) -> Rows:
    runs = []
    for seed in seeds:
        with tempfile.TemporaryDirectory(prefix="silvergrace-") as folder:
            options = {"out": Path(folder, "model.pt"), "seed": seed, "epochs": epochs, "device": device}
            runs.append(
                gathered(
                    {f"{name}_{row}": figure for row, figure in rows.items()}
                    for name in sets
                    if name != "bids"
                    for rows in [by_date(data, SPLITS[name], options) if name in SPLITS else with_bids(data, options)]
                )
            )
    means = {name: float(np.mean([rows[name] for rows in runs])) for name in runs[0]}
    return means | (bids.run(False, device) if "bids" in sets else {})
