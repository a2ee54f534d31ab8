"""The `system` suite's ads as a table, with tokens for content."""

import numpy as np
import pyarrow as pa
import torch

from benchmarks.workloads.ads import Ads
from silvergrace.machine.parallel import in_threads

_RULES_AT_ONCE, _PART = 50_000, 250_000


def ads_table(ads: Ads) -> pa.Table:
    numbers = torch.arange(ads.rules.size, device=ads.sids.device).split(_RULES_AT_ONCE)
    texts = pa.concat_arrays(
        list(in_threads(lambda some: ads.rules.take(some).texts().cast(pa.large_string()), numbers))
    )
    parts = np.split(ads.rule_of, range(_PART, len(ads.rule_of), _PART))
    columns = {
        "item_id": pa.array(np.arange(len(ads.rule_of))).cast(pa.string()),
        "targeting": pa.chunked_array(list(in_threads(texts.take, parts))),
        "start": ads.start.astype("datetime64[s]"),
        "end": ads.end.astype("datetime64[s]"),
    }
    return pa.table(columns | ads.attributes)


def with_sids(table: pa.Table, sids: np.ndarray) -> pa.Table:
    return table.append_column("sid", pa.FixedSizeListArray.from_arrays(sids.ravel(), sids.shape[1]))
