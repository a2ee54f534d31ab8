"""Adds a `sid` column to an items table, from the index.json of TIGER, LETTER, LC-Rec or MiniOneRec.

python examples/data/index_json.py items.parquet index.json items_with_sids.parquet

That file maps each item's id to its tokens: {"0": ["<a_12>", "<b_3>", "<c_7>"], ...}.
"""

import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def read_index(path: Path) -> dict[str, list[str]]:
    try:
        index = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(index, dict):
        raise SystemExit(f"{path} must be one JSON object, which maps each item's id to its tokens.")
    return index


def with_sids(items: pa.Table, index: dict[str, list[str]]) -> pa.Table:
    ids = items["item_id"].cast(pa.string()).to_pylist()
    if lacking := [id for id in ids if id not in index]:
        raise SystemExit(
            f"The index lacks {len(lacking):,} of the items, such as {lacking[0]!r}. Is it keyed by item_id?"
        )
    others = [name for name in items.column_names if name != "sid"]
    return items.select(others).append_column("sid", pa.array([index[id] for id in ids]))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        raise SystemExit(__doc__)
    pq.write_table(with_sids(pq.read_table(sys.argv[1]), read_index(Path(sys.argv[2]))), sys.argv[3])
